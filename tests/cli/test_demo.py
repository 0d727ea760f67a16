"""The demo, from nothing to a sweep."""

from functools import partial

import pandas as pd

from congater_audio import AudioClassifier
from congater_audio.data.synthetic import write_demo_corpus
from congater_audio.workflows import demo
from tests.cli.program import succeed


def test_the_demo_trains_and_sweeps_synthetic_sounds(tmp_path, monkeypatch, quick):
    monkeypatch.setattr(demo, "write_demo_corpus", partial(write_demo_corpus, clips=100))
    shown = succeed("demo", "--epochs", 1, "--out", tmp_path).out
    assert "synthetic" in shown.splitlines()[0] and "Turning device" in shown
    table = pd.read_csv(tmp_path / "sweep-test" / "sweep.csv")
    assert table[["accuracy[device seen]", "accuracy[device unseen]", "leakage[device]"]].notna().all(axis=None)
    assert table["omega[device]"].iloc[[0, -1]].tolist() == [0, 1]
    assert "radio: accuracy" in shown and "watch" in AudioClassifier.from_pretrained(tmp_path).get_omega()
    assert shown.splitlines()[-1] == f"Next: congater-audio tune {tmp_path} {tmp_path / 'corpus' / 'manifest.csv'}"
