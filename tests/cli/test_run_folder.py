"""No training is lost in its folder, or goes on from another's."""

import errno
import shutil
from pathlib import Path

import pytest
import soundfile

from congater_audio.training import loop
from tests.backbones.tiny_models import save_classifier
from tests.cli.program import invoke, refusal, saved, succeed


@pytest.fixture
def command(site, tmp_path):
    """Trains copies of the site's model and audio. There are no valid clips, so no time goes into measuring."""
    for name in ("model", "audio"):
        shutil.copytree(site.folder / name, tmp_path / name)
    manifest = saved(site.table[:24], tmp_path / "manifest.csv")
    return lambda run, *more: site.train(run, "--backbone", tmp_path / "model", *more, manifest=manifest)


def after_a_checkpoint(patch, action):
    write_state = loop.write_state
    patch.setattr(loop, "write_state", lambda *arguments: (write_state(*arguments), action()))


def fill_the_disk(patch, run, suffix):
    """Once there is a checkpoint, files with this suffix break off."""

    def until_full(write):
        def writing(path, data, **options):
            if path.suffix != suffix or not list(run.rglob("*.pt")):
                return write(path, data, **options)
            write(path, data[:100], **options)
            raise OSError(errno.ENOSPC, "No space left on device")

        return writing

    for name in ("write_bytes", "write_text"):
        patch.setattr(Path, name, until_full(getattr(Path, name)))


def test_a_broken_off_training_resumes_exactly_and_only_with_the_same_inputs(site, command, tmp_path, monkeypatch):
    def interrupt():
        assert "Another command" in refusal(*command(run, "--overwrite"))
        raise KeyboardInterrupt

    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        after_a_checkpoint(patch, interrupt)
        outcome = invoke(*command(run))
    assert outcome.status == 130 and outcome.err.count("Interrupted. A training goes on") == 1
    with monkeypatch.context() as patch:
        fill_the_disk(patch, run, ".pt")
        message = refusal(*command(run))
    assert f"No space left on device: {run}" in message and ".pt. Free some space" in message

    assert "differs in: seed" in refusal(*command(run, "--seed", 1))
    sound, rate = soundfile.read(tmp_path / "audio/0.wav")
    soundfile.write(tmp_path / "audio/0.wav", sound[::-1], rate)
    assert "differs in: audio." in refusal(*command(run))
    moved = site.variant(site.table[:24], tmp_path)  # the same audio in another place
    resume = site.train(run, "--backbone", tmp_path / "model", manifest=moved)
    save_classifier(tmp_path / "model", "wav2vec2", intermediate_size=8)
    assert "differs in: backbone weights." in refusal(*resume)
    shutil.copytree(site.folder / "model", tmp_path / "model", dirs_exist_ok=True)

    outcome = succeed(*resume)
    assert "Resuming" in outcome.err and "epoch 1/2" not in outcome.err
    assert not (run / "unfinished-training").exists() and not list(run.glob(".partial*"))
    succeed(*site.train(tmp_path / "unbroken", manifest=moved))
    assert (run / "gates.safetensors").read_bytes() == (tmp_path / "unbroken/gates.safetensors").read_bytes()


def test_a_finished_run_goes_only_when_asked_and_once_the_new_one_is_stored(command, run, monkeypatch):
    def stored():
        return {path: path.read_bytes() for path in (*run.glob("[!.]*.*"), *run.glob("sweep-*/*"))}

    (run / "sweep-test").mkdir()
    (run / "sweep-test/sweep.csv").write_text("of the old run")
    before = stored()
    assert "--overwrite" in refusal(*command(run))
    assert "--overwrite" in refusal("demo", "--out", run)
    for suffix, name in ((".safetensors", "model.safetensors"), (".json", "gates.json")):
        with monkeypatch.context() as patch:
            fill_the_disk(patch, run, suffix)
            assert f"No space left on device: {run / name}." in refusal(*command(run, "--overwrite"))
        assert stored() == before
    assert "Resuming" in succeed(*command(run, "--overwrite")).err
    assert stored().keys() == before.keys() - {run / "sweep-test/sweep.csv"}
    assert stored()[run / "gates.json"] != before[run / "gates.json"]
