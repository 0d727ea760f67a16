"""Expected failures end in one message and a non-zero status, and lose nothing."""

import errno
import subprocess
import sys

import pytest
import torch

from congater_audio import InputError
from congater_audio.data import dataset
from congater_audio.runtime import clips
from tests.cli.program import refusal


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--domain", "room"], "no column 'room'"),
        (["--domain", "device"], "Name each domain once"),
        (["--seconds", 9999], "at most 600 seconds"),
        (["--lr", "nan"], "lr must be"),
        (["--epochs", 0], "--epochs"),
        (["--augment", "reverb"], "eq, mixstyle, none"),
        (["--conditional", "place"], "known domains are: device"),
        (["--mode", "joint", "--objective", "robust"], "Joint training is the paper's"),
        (["--no-labels", "--class-weights"], "--class-weights needs task labels"),
        (["--no-labels", "--mode", "joint"], "needs task labels"),
        (["--no-labels", "--backbone", "passt-mini"], "no labels to train it on"),
        (["--group", "place"], "group is in two splits"),
    ],
)
def test_train_refuses_before_it_writes_anything(site, tmp_path, more, message):
    assert message in refusal(*site.train(tmp_path / "run", *more))
    assert not (tmp_path / "run").exists()


def test_limits_are_refused_before_any_audio_is_read(site, tmp_path, monkeypatch):
    manifest = site.variant(site.table.assign(path="missing.wav"), tmp_path)
    assert "2,601 settings" in refusal("sweep", site.run, manifest, "--grid", "--step", 0.01)
    assert "2,601 settings" in refusal("tune", site.run, manifest, "--step", 0.01)
    monkeypatch.setattr(clips, "MAX_CELLS", 20)
    assert "targets need 24 × 3" in refusal(*site.train(tmp_path / "run", "--multi-label", manifest=manifest))


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        ("sweep", ["--split", "fold 3"], "'test', 'train', 'valid'"),
        ("sweep", ["--step", 0], "--step must lie"),
        ("sweep", ["--domain", "room"], "device, place"),
        ("tune", ["--where", "device"], "NAME=VALUE"),
        ("tune", ["--where", "device=m7"], "'phone', 'tablet'"),
        ("tune", ["--where", "patient=p0"], "Only training clips match"),
        ("predict", ["--omega", "device=high"], "not a number"),
        ("predict", ["--omega", "device=nan"], "nan"),
        ("predict", ["--omega", "room=1"], "device, place"),
        ("predict", ["--out", "labels.xlsx"], ".csv or .jsonl"),
        ("embed", ["--out", "vectors.csv"], ".npz or .parquet"),
    ],
)
def test_other_commands_name_the_mistake(site, command, more, message):
    assert message in refusal(command, site.run, site.manifest, *more)


def test_a_folder_that_is_no_run_is_never_written_over(site, tmp_path):
    before = contents(site.folder / "model")
    assert "model.safetensors" in refusal(*site.train(site.folder / "model", "--overwrite"))
    assert contents(site.folder / "model") == before
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus" / "manifest.csv").write_text("mine")
    assert "did not write" in refusal("demo", "--out", tmp_path)
    assert (tmp_path / "corpus" / "manifest.csv").read_text() == "mine"


@pytest.mark.parametrize("command", ["sweep", "compare"])
def test_a_report_never_replaces_the_table_that_it_reads(site, tmp_path, command):
    table = site.variant(site.table, tmp_path).rename(tmp_path / f"{command}.csv")
    before = contents(tmp_path)
    words = {"sweep": [site.run, table], "compare": [table, "--domain", "device", "--backbone", site.folder / "model"]}
    assert "would replace" in refusal(command, *words[command], "--out", tmp_path)
    assert contents(tmp_path) == before


def test_a_companion_file_of_macos_is_not_passed_over_in_silence(site, tmp_path):
    (tmp_path / "._clip.wav").write_bytes(bytes(4096))
    assert "._clip.wav" in refusal("predict", site.run, tmp_path / "._clip.wav")


@pytest.mark.parametrize(
    ("error", "workers", "message"),
    [
        (InputError("The file has gone."), 1, "Error: The file has gone.\n"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left on device"),
        (torch.OutOfMemoryError(), 0, "--batch-size"),
    ],
)
def test_a_failure_while_loading_clips_is_one_message(site, tmp_path, monkeypatch, error, workers, message):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(dataset, "read_crop", fail)
    assert message in refusal(*site.train(tmp_path, "--workers", workers))


def test_a_missing_export_extra_is_named(site, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "congater-audio[export]" in refusal("export", site.run, tmp_path / "model.onnx")


def test_a_missing_train_extra_is_named_by_the_real_program():
    code = "import runpy, sys; sys.modules['typer'] = None; runpy.run_module('congater_audio', run_name='__main__')"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    assert len(ended.stderr.splitlines()) == 1 and "congater-audio[train]" in ended.stderr
