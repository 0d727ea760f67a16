"""`train --regression`, `--bins` and `--keep`."""

import json

import numpy as np
import pandas as pd
import pytest

from congater_audio import AudioClassifier
from tests.cli.program import refusal, succeed

pytestmark = pytest.mark.usefixtures("quick")
HERTZ = {"dog": 400.5, "rain": 800.5, "bell": 1600.5}


def test_a_number_is_predicted_in_its_own_units(site, tmp_path):
    table = site.table.assign(
        label=site.table["label"].map(HERTZ) + np.arange(48), age=np.linspace(20.5, 70, 48)[np.arange(48) * 7 % 48]
    )
    table.loc[3, "label"] = None
    manifest = site.variant(table, tmp_path)
    run = tmp_path / "run"
    train = site.train(run, "--objective", "linear", "--task-epochs", 150, manifest=manifest, domain="age")
    assert "--regression" in refusal(*train, "--bins", "age=2") and "--bins age=" in refusal(*train, "--regression")
    succeed(*train, "--regression", "--bins", "age=2", "--keep", "place")
    values = [row["value"] for row in json.loads(succeed("predict", run, manifest, "--json", "--omega", "age=0").out)][
        36:
    ]
    errors = table["label"][36:] - values
    explained = 1 - (errors**2).mean() / table["label"][36:].var(ddof=0)
    succeed("sweep", run, manifest, "--step", 1, "--probe", "linear", "--out", tmp_path)
    swept = pd.read_csv(tmp_path / "sweep.csv")
    assert 0.5 < explained == pytest.approx(swept["r_squared"][0], abs=1e-3) and swept["chance[age]"][0] == 0.5
    assert succeed("predict", run, site.folder / "audio/36.wav", "--omega", "age=0").out.endswith(
        f": {values[0]:.4g}\n"
    )
    assert AudioClassifier.from_pretrained(run).task == "regression"


def test_a_label_can_be_kept_beside_a_task_with_classes_that_only_held_out_clips_have(site, tmp_path):
    table = site.table.assign(sentence=site.table["place"].mask(site.table.index >= 42, "new"))
    manifest = site.variant(table, tmp_path)
    run = tmp_path / "run"
    options = ["--label", "sentence", "--keep", "label", "--objective", "linear", "--task-epochs", 1]
    assert "'new'" in succeed(*site.train(run, *options, manifest=manifest)).err
    assert "count as unlabelled" in succeed("sweep", run, manifest, "--step", 1, "--out", tmp_path).err
    guesses = [
        row["label"] for row in json.loads(succeed("predict", run, manifest, "--json", "--omega", "device=0").out)
    ]
    swept = pd.read_csv(tmp_path / "sweep.csv")
    assert swept["accuracy"][0] == pytest.approx((table["sentence"] == guesses)[36:42].mean(), abs=1e-5)
    assert swept["readable[label]"].notna().all()
