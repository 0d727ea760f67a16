"""The demo, from nothing to a sweep."""

from functools import partial

import pandas as pd

from congater_audio import AudioClassifier
from congater_audio.data import synthetic
from tests.cli.program import succeed


def test_the_demo_trains_sweeps_and_adapts_on_synthetic_sounds(tmp_path, monkeypatch, quick):
    monkeypatch.setattr(synthetic, "write_demo_corpus", partial(synthetic.write_demo_corpus, clips=100))
    shown = succeed("demo", "--epochs", 1, "--out", tmp_path).out.splitlines()
    assert "synthetic" in shown[0]
    table = pd.read_csv(tmp_path / "sweep-test" / "sweep.csv")
    assert table[["accuracy[device seen]", "accuracy[device unseen]", "leakage[device]"]].notna().all(axis=None)
    assert table["omega[device]"].iloc[[0, -1]].tolist() == [0, 1]
    assert AudioClassifier.from_pretrained(tmp_path).get_omega() == {"device": 1, "radio": 1, "watch": 1}
    _, _, *suggested = shown[-1].split()
    assert ".wav: " in succeed(*suggested).out
