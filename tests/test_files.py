"""Paths under `~`, failed writes, and the hub's errors."""

import errno
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import soundfile
import torch
import transformers

import congater_audio as ca
from congater_audio import files
from congater_audio.cli import run_folder
from tests.backbones.tiny_models import noise, tiny_classifier
from tests.gating.zoo import bare, gated
from tests.training.small_training import gated_net, shuffled, train


@pytest.mark.filterwarnings("ignore:from_pretrained will restore")
def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    home, here = tmp_path / "home", tmp_path / "here"
    here.mkdir()
    monkeypatch.chdir(here)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    tiny_classifier(tmp_path, "passt-mini").save_pretrained("~/run")
    classifier = ca.AudioClassifier.from_pretrained("~/run")
    soundfile.write(home / "clip.wav", noise(8000).numpy(), 16_000)
    assert classifier.predict("~/clip.wav") == classifier.predict(home / "clip.wav")
    gated("ast").save_pretrained("~/ast")
    ca.load_gates(bare("ast"), "~/ast")
    train("task", gated_net(), shuffled(), checkpoint="~/checkpoint", epochs=1)
    with pytest.raises(ca.InputError, match="differs in: epochs"):
        train("task", gated_net(), shuffled(), checkpoint="~/checkpoint", epochs=2)
    ca.export_onnx(gated_net(blocks=[-1]), torch.ones(2, 5, 4), "~/net.onnx")
    with pytest.raises(ca.InputError, match="is a folder"):
        ca.export_classifier(classifier, "~/ast")
    assert (home / "net.onnx").exists() and (home / "ast/config.json").exists() and not list(here.iterdir())


def test_a_failed_save_names_its_file_and_leaves_the_older_one_whole(tmp_path, monkeypatch):
    def too_large(*_, **__):
        raise OSError(errno.EFBIG, "File too large")

    classifier = tiny_classifier(tmp_path, "passt-mini")
    classifier.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for weight in classifier.parameters():
        weight.data += 1
    monkeypatch.setattr(Path, "write_text", too_large)
    for save in (classifier.save_pretrained, classifier.backbone.save_gates):
        with pytest.raises(OSError, match="File too large") as caught:
            save(tmp_path)
        assert caught.value.filename == str(tmp_path / "gates.json")
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "load", [ca.AudioClassifier.from_pretrained, ca.load_passt, lambda id: ca.load_backbone(id, None)]
)
def test_the_hubs_explanation_reaches_the_user(load, monkeypatch):
    def gated_repository(*_, **__):
        raise OSError("403 Client Error.\n\nAccess to this model is restricted.\nAsk for access on its page.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", gated_repository)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", gated_repository)
    monkeypatch.setattr(transformers.utils, "cached_file", gated_repository)
    with pytest.raises(ca.InputError, match=r"403 Client Error\. Access to this model is restricted\. Ask for"):
        load("owner/model")


FILE_SET = files.FileSet("run.json", signature="ours", members=("*.csv",))
OLD = {"run.json": "ours, old", "a.bin": "old", "stale.csv": "old"}
NEW = {"run.json": "ours, new", "a.bin": "new", "b.bin": "new"}


def save_new(folder, monkeypatch, step, stop):
    """Replace OLD by NEW, which takes six moves, and call `stop` in place of the one numbered `step`."""
    steps, replace = itertools.count(), Path.replace
    for name, text in OLD.items():
        (folder / name).write_text(text)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *paths: stop() if next(steps) == step else replace(*paths))
        with FILE_SET.writing(folder) as scratch:
            for name, text in NEW.items():
                (scratch / name).write_text(text)


def texts(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("error", [PermissionError(errno.EACCES, "In use"), KeyboardInterrupt()])
@pytest.mark.parametrize("step", range(6))
def test_a_save_that_fails_at_any_move_leaves_the_old_files(tmp_path, monkeypatch, step, error):
    with pytest.raises(type(error)):
        save_new(tmp_path, monkeypatch, step, mock.Mock(side_effect=error))
    assert texts(tmp_path) == OLD


@pytest.mark.parametrize("step", range(1, 6))
def test_a_save_that_is_killed_among_its_moves_is_finished_by_the_next_reader(tmp_path, monkeypatch, step):
    monkeypatch.setattr(files.time, "sleep", lambda seconds: None)
    (tmp_path / "run").mkdir()

    def note_what_a_kill_leaves():
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save_new(tmp_path / "run", monkeypatch, step, note_what_a_kill_leaves)
    assert texts(files.locate_folder(tmp_path / "killed", ["run.json"])).items() >= NEW.items()


def test_a_killed_saves_folder_goes_when_it_is_old_or_the_run_is_locked(tmp_path):
    old, recent = tmp_path / ".partial-0123abcd", tmp_path / ".partial-4567abcd"
    for folder in (old, recent):
        folder.mkdir()
        (folder / "a.bin").write_text("half")
    os.utime(old, (0, 0))
    with FILE_SET.writing(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == [recent]
    with run_folder.locked(tmp_path):
        assert not recent.exists() and not (tmp_path / "a.bin").exists()


@pytest.mark.parametrize(
    "present", [{"a.bin": "theirs"}, {"table.csv": "theirs"}, {"run.json": "theirs"}, {"run.json": "?", "a.bin": "?"}]
)
def test_a_set_replaces_and_removes_nothing_of_another_program(tmp_path, present):
    for name, text in present.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ca.InputError, match="no earlier output"), FILE_SET.writing(tmp_path) as scratch:
        for name, text in NEW.items():
            (scratch / name).write_text(text)
    assert texts(tmp_path) == present


def test_a_set_never_replaces_an_input_under_any_of_its_names(tmp_path):
    for name, text in OLD.items():
        (tmp_path / name).write_text(text)
    os.link(tmp_path / "stale.csv", tmp_path / "alias")
    assert FILE_SET.check(tmp_path, inputs=[None, "owner/model", tmp_path]) == tmp_path
    with pytest.raises(ca.InputError, match=r"stale\.csv is an input"):
        FILE_SET.check(tmp_path, inputs=[tmp_path / "alias"])


def test_one_output_replaces_only_an_earlier_output_or_an_empty_file(tmp_path):
    def check(path):
        return files.check_output(path, is_ours=lambda path: files.has_signature(path, "ours"))

    for name, text in {"earlier": "ours", "empty": "", "table": "theirs"}.items():
        (tmp_path / name).write_text(text)
    for name in ("earlier", "empty", "new/folder/file"):
        assert check(tmp_path / name) == tmp_path / name
    for name, cause in {"table": "no earlier output", ".": "is a folder", "table/file": "is a file"}.items():
        with pytest.raises(ca.InputError, match=cause):
            check(tmp_path / name)


def test_a_run_is_not_saved_over_its_backbone(tmp_path):
    classifier = tiny_classifier(tmp_path, "wav2vec2")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ca.InputError, match=r"model\.safetensors"):
        classifier.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_tensors_that_were_read_do_not_lean_on_their_file(tmp_path):
    files.write_tensors(tmp_path / "a", {"ones": torch.ones(4096)})
    read = files.read_tensors(tmp_path / "a")
    with (tmp_path / "a").open("rb+") as file:
        file.write(bytes(8192))
    assert read["ones"].all()
