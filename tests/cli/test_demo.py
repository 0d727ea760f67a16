"""The demo, from nothing to a sweep."""

from functools import partial

import pandas as pd

from congater_audio import AudioClassifier
from congater_audio.cli import demo
from congater_audio.data import synthetic
from tests.cli.program import succeed


def shrink_demo(monkeypatch):
    """Leave 40 training clips, and two test clips for each label and microphone."""
    monkeypatch.setattr(synthetic, "write_demo_corpus", partial(synthetic.write_demo_corpus, clips=60))
    monkeypatch.setitem(synthetic._SHARE_OF_SPLIT, "test", 1)
    monkeypatch.setitem(synthetic.UNSEEN_DEVICES, "test", ("radio", "watch"))
    monkeypatch.setattr(demo, "_OMEGAS", (0, 1))


def test_the_demo_trains_sweeps_and_adapts_on_synthetic_sounds(tmp_path, monkeypatch, quick):
    shrink_demo(monkeypatch)
    shown = succeed("demo", "--epochs", 1, "--out", tmp_path).out.splitlines()
    assert "synthetic" in shown[0]
    table = pd.read_csv(tmp_path / "sweep-test" / "sweep.csv")
    assert table[["accuracy[device seen]", "accuracy[device unseen]", "leakage[device]"]].notna().all(axis=None)
    assert table["omega[device]"].iloc[[0, -1]].tolist() == [0, 1]
    for subject, column in (("unseen microphones", "accuracy[device unseen]"), ("leakage", "leakage[device]")):
        change = f"from {table[column].iloc[0]:.1%} to {table[column].iloc[-1]:.1%}"
        assert any(subject in line and change in line for line in shown[-8:])
    dials = ["device", *synthetic.UNSEEN_DEVICES["test"]]
    assert AudioClassifier.from_pretrained(tmp_path).get_omega() == dict.fromkeys(dials, 1)
    _, _, *suggested = shown[-1].split()
    assert ".wav: " in succeed(*suggested).out
