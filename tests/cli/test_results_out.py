"""`predict` and `embed` on folders and tables, with bad files among them."""

import errno
import json
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

from congater_audio import AudioClassifier, embed, read_audio
from congater_audio.workflows.reading import Reading, read_for_model
from tests.cli.program import RATE, invoke, refusal, succeed


@pytest.fixture
def folder(site, tmp_path):
    """Eleven clips, and a file that is none among them."""
    (tmp_path / "clips").mkdir()
    for number in range(11):
        shutil.copy(site.folder / f"audio/{number}.wav", tmp_path / "clips")
    (tmp_path / "clips/3-broken.wav").write_text("no audio")
    return tmp_path / "clips"


def test_a_bad_file_is_reported_and_costs_no_other_result(site, folder, tmp_path):
    outcome = invoke("predict", site.run, folder, tmp_path / "gone.wav", "--out", tmp_path / "out.jsonl")
    assert outcome.status == 1 and "3-broken.wav" in outcome.err and "gone.wav" in outcome.err
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    expected = AudioClassifier.from_pretrained(site.run).predict([row["path"] for row in rows])
    assert len(rows) == 11
    for row, prediction in zip(rows, expected, strict=True):
        assert row["scores"] == pytest.approx(prediction.scores, abs=1e-5)
    assert json.loads(invoke("predict", site.run, folder, tmp_path / "gone.wav", "--json").out) == rows
    assert len(invoke("predict", site.run, folder).out.splitlines()) == 11


def test_rows_are_on_disk_before_an_interruption(site, tmp_path, monkeypatch):
    predict = AudioClassifier.predict
    out = tmp_path / "out.csv"
    lines = []

    def interrupted(self, files):
        if out.exists():
            lines.extend(out.read_text().splitlines())
            raise KeyboardInterrupt
        return predict(self, files)

    monkeypatch.setattr(AudioClassifier, "predict", interrupted)
    monkeypatch.setattr("congater_audio.workflows.results._CLIPS_AT_ONCE", 8)
    outcome = invoke("predict", site.run, site.manifest, "--out", out)
    assert outcome.status == 130 and outcome.err.endswith("Interrupted.\n")
    assert lines[0] == "path,label,score[dog],score[rain],score[bell]" and len(lines) == 9


def test_names_are_no_formulas_and_the_table_is_not_written_over(site, tmp_path):
    classifier = AudioClassifier.from_pretrained(site.run)
    classifier.labels = ["=1+1", "@a", "+b"]
    classifier.save_pretrained(tmp_path / "run")
    shutil.copy(site.folder / "audio/0.wav", tmp_path / "=cmd, x.wav")
    (table := tmp_path / "clips.csv").write_text('file_name,note\n"=cmd, x.wav",a\n,b\n')
    outcome = invoke("predict", tmp_path / "run", table, "--out", tmp_path / "out.csv")
    assert outcome.status == 1 and "The path is empty" in outcome.err
    (row,) = pd.read_csv(tmp_path / "out.csv").to_dict("records")
    assert row["path"] == "'=cmd, x.wav" and row["label"][0] == "'" and "score[=1+1]" in row
    assert "would replace" in refusal("predict", site.run, table, "--out", table)
    assert "would replace" in refusal("predict", site.run, site.manifest, "--out", table)
    earlier_results = (tmp_path / "out.csv").read_text()
    assert "None has a result" in refusal("predict", site.run, tmp_path / "gone.wav", "--out", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == earlier_results
    assert table.read_text().startswith("file_name")


def test_embeddings_are_the_gated_ones_in_the_tables_order(site, tmp_path):
    for name in ("e.npz", "e.parquet"):
        succeed("embed", site.run, site.manifest, "--out", tmp_path / name)
    archive = np.load(tmp_path / "e.npz")
    table = pd.read_parquet(tmp_path / "e.parquet")
    classifier = AudioClassifier.from_pretrained(site.run)
    clip = read_audio(site.folder / "audio/13.wav", RATE)[None]
    with torch.no_grad():
        gated = embed(classifier, clip)[1][0].numpy()
        classifier.set_omega(device=0, place=0)
        plain = embed(classifier, clip)[1][0].numpy()
    assert np.allclose(archive["embeddings"][13], gated, atol=1e-4) and not np.allclose(gated, plain, atol=1e-3)
    assert archive["path"].tolist() == site.table["path"].tolist()
    assert table.drop(columns="embeddings").to_dict("list") == site.table.to_dict("list")
    assert np.array_equal(np.stack(table["embeddings"]), archive["embeddings"])


def test_embed_leaves_out_a_bad_file_and_takes_columns_from_names(site, folder, tmp_path):
    outcome = invoke("embed", site.run, folder, "--out", tmp_path / "e.parquet", "--pattern", "{take}.wav")
    table = pd.read_parquet(tmp_path / "e.parquet")
    assert outcome.status == 1 and "3-broken.wav" in outcome.err
    assert table["path"].tolist() == [str(folder / f"{take}.wav") for take in table["take"]] and len(table) == 11


def test_results_of_segments_are_their_own_and_carry_their_times(site, tmp_path):
    clips = [site.folder / f"audio/{number}.wav" for number in range(3)]  # 0.1 s each
    soundfile.write(tmp_path / "long.wav", torch.cat([read_audio(clip, RATE) for clip in clips]).numpy(), RATE)
    (table := tmp_path / "t.csv").write_text(
        "path,offset,duration\n" + "".join(f"long.wav,0.{n},0.1\n" for n in range(4))
    )
    for command, name in (("embed", "e.npz"), ("embed", "e.parquet"), ("predict", "p.csv")):
        outcome = invoke(command, site.run, clips[0], table, "--out", tmp_path / name)
        assert outcome.status == 1 and all(part in outcome.err for part in ("t.csv", "row 5", "past the end"))
    archive = np.load(tmp_path / "e.npz")
    assert np.allclose(archive["embeddings"][1:], AudioClassifier.from_pretrained(site.run).embed(clips), atol=1e-4)
    for results in (archive, pd.read_parquet(tmp_path / "e.parquet"), pd.read_csv(tmp_path / "p.csv")):
        np.testing.assert_equal(
            [list(results["start"]), list(results["end"])], [[0, 0, 0.1, 0.2], [np.nan, 0.1, 0.2, 0.3]]
        )
    assert "long.wav from 0.1 s to 0.2 s: " in invoke("predict", site.run, table).out


def test_a_run_reads_other_tables_with_its_own_bins_and_kept_columns(site, tmp_path):
    table = site.table.assign(age=np.arange(48) + 0.5, mood=site.table["label"], score=np.arange(48) / 8, note="a")
    options = "--bins", "age=2", "--keep", "mood", "--label", "score", "--regression", "--objective", "linear"
    options += "--task-epochs", 1
    manifest = site.variant(table[:24], tmp_path)
    succeed(
        "train", manifest, "--domain", "age", "--backbone", site.folder / "model", "--out", tmp_path / "run", *options
    )
    classifier = AudioClassifier.from_pretrained(tmp_path / "run")
    other = read_for_model(classifier, site.variant(table[24:], tmp_path), ["age"], Reading({"keep": ["note"]}))
    assert (set(other.table["age"]), other.keep, other.regression) == ({"2: from 12.5"}, ("mood", "note"), True)
    lacking = site.variant(table[24:].drop(columns=["mood", "score"]), tmp_path)
    assert read_for_model(classifier, lacking, [], Reading(), optional=["label"]).keep == ()
    succeed("predict", tmp_path / "run", lacking, "--out", tmp_path / "p.csv")
    written = pd.read_csv(tmp_path / "p.csv")
    assert written["value"].tolist() == pytest.approx(
        [one.value for one in classifier.predict(written["path"].tolist())]
    )


def test_results_neither_replace_nor_become_data(site, run, tmp_path):
    (hub := tmp_path / "hub").mkdir()
    site.table[:3].assign(path=f"{site.folder}/" + site.table["path"]).to_parquet(hub / "train.parquet")
    for _ in range(2):
        assert "Wrote 3 embeddings" in succeed("embed", run, hub, "--out", hub / "e.parquet").out
    assert "would replace" in refusal("embed", run, hub, "--out", hub / "train.parquet")
    assert "table of its folder" in refusal("predict", run, hub, "--out", hub / "metadata.csv")
    assert "part of a run" in refusal("predict", run, hub, "--out", run / "split.csv")
    for name in ("model.safetensors", "gates.json"):
        assert "would replace" in refusal("export", run, run / name)
        assert (run / name).read_bytes() == (site.run / name).read_bytes()


def test_a_file_that_cannot_be_written_is_named(site, tmp_path, monkeypatch):
    monkeypatch.setattr("csv.writer", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    out = tmp_path / "out.csv"
    assert f"No space left on device: {out}." in refusal("predict", site.run, site.folder / "audio/0.wav", "--out", out)
