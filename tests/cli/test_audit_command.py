"""`audit` and `compare` from the command line, and a sweep of a further column."""

import json

import pandas as pd
import pytest

from congater_audio import audit
from congater_audio.evaluation.report import Report
from tests.cli.program import DIALS_OFF, refusal, succeed


def test_a_backbone_is_audited_with_its_own_head(site, tmp_path):
    command = ["audit", site.manifest, "--domain", "device", "--backbone", site.folder / "model", "--out", tmp_path]
    shown = succeed(*command).out
    assert all(part in shown for part in ("block 2", "Accuracy by device", "Ties to the label", "on 48 clips"))
    assert "Accuracy by device" in (tmp_path / "audit.html").read_text("utf-8")
    rows = json.loads(succeed(*command, "--domain", "place", "--json").out)
    assert [(row["domain"], row["layer"]) for row in rows] == [(d, n) for d in ("device", "place") for n in (1, 2, 3)]
    from_python = audit(site.model, site.manifest, ["device"], feature_extractor=site.folder / "model").table
    assert [row["leakage"] for row in rows[:3]] == pytest.approx(from_python["leakage"].tolist())


def test_a_new_head_is_not_scored_and_labels_are_not_needed(site, tmp_path):
    options = ["--domain", "device", "--backbone", site.folder / "model", "--out", tmp_path]
    shown = succeed("audit", site.variant(site.table.assign(label=site.table["place"]), tmp_path), *options).out
    assert "Accuracy by device" not in shown and "Ties to the label" in shown
    shown = succeed("audit", site.variant(site.table[["path", "device"]], tmp_path), *options).out
    assert "Leakage of device" in shown and "Ties" not in shown


def test_a_run_is_audited_on_its_test_clips_at_the_given_omega(site, tmp_path):
    command = ["audit", site.manifest, "--domain", "device", "--out", tmp_path]
    shown = succeed(*command, "--run", site.run, "--omega", "device=0.5").out
    assert "on 12 clips" in shown and "ω: device=0.5 place=1" in shown
    assert "Name one model" in refusal(*command)
    assert "End --out in .html" in refusal(*command, "--run", site.run, "--out", site.manifest)


def test_numbers_are_labels_and_binned_domains(site, tmp_path):
    table = site.variant(site.table.assign(label=site.table.index / 7, age=site.table.index * 1.5 + 0.1), tmp_path)
    command = ["audit", table, "--domain", "age", "--backbone", site.folder / "model", "--out", tmp_path]
    assert "--bins age=5" in refusal(*command, "--regression")
    assert "Ties to the label" in succeed(*command, "--regression", "--bins", "age=3").out


def test_a_sweep_reads_a_further_column(site, tmp_path):
    options = ["--domain", "device", "--keep", "place", "--step", 1, "--probe", "none", "--split", "train"]
    succeed("sweep", site.run, site.manifest, *options, "--out", tmp_path)
    assert {"readable[place]", "kept[place]"} <= set(pd.read_csv(tmp_path / "sweep.csv"))


def test_comparing_clips_equals_comparing_their_embeddings(site, tmp_path, monkeypatch):
    monkeypatch.setattr(Report, "_images", lambda report, *_: {f"{stem}.png": b"" for stem in report.figures})
    options = ["--domain", "device", "--group", "patient", "--folds", 2, "--step", 1, "--probe", "linear", "--out"]
    succeed("compare", site.manifest, "--backbone", site.folder / "model", *options, tmp_path / "clips")
    succeed("embed", site.run, site.manifest, "--out", tmp_path / "e.parquet", *DIALS_OFF)
    assert "LEACE" in succeed("compare", tmp_path / "e.parquet", *options, tmp_path / "table").out
    clips, table = (pd.read_csv(tmp_path / name / "compare.csv") for name in ("clips", "table"))
    pd.testing.assert_frame_equal(clips[:1], table[:1])
    assert "--backbone" in refusal("compare", site.manifest, *options, tmp_path)
