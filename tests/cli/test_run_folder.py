"""No training is lost in its folder, or goes on from another's."""

import errno
import shutil
from pathlib import Path

import pytest
import soundfile

from congater_audio.training import progress
from tests.backbones.tiny_models import save_classifier
from tests.cli.program import invoke, refusal, succeed


def test_resuming_needs_the_same_audio_and_weights_wherever_the_audio_lies(site, tmp_path, monkeypatch):
    def interrupt(display):
        if list(tmp_path.rglob("*.pt")):
            raise KeyboardInterrupt

    def command(manifest):
        return site.train(tmp_path / "run", "--backbone", tmp_path / "model", manifest=manifest)

    shutil.copytree(site.folder / "model", tmp_path / "model")
    shutil.copytree(site.folder / "audio", tmp_path / "audio")
    moved = shutil.copy(site.manifest, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(progress.Display, "step", interrupt)
        assert invoke(*command(site.manifest)).status == 130
    sound, rate = soundfile.read(tmp_path / "audio/0.wav")
    soundfile.write(tmp_path / "audio/0.wav", sound[::-1], rate)
    assert "differs in: audio." in refusal(*command(moved))
    shutil.copy(site.folder / "audio/0.wav", tmp_path / "audio")
    save_classifier(tmp_path / "model", "wav2vec2", intermediate_size=8)
    assert "differs in: backbone weights." in refusal(*command(moved))
    shutil.copytree(site.folder / "model", tmp_path / "model", dirs_exist_ok=True)
    assert "Resuming" in succeed(*command(moved)).out


def test_a_second_training_into_the_folder_is_refused(site, tmp_path, monkeypatch):
    messages = []

    def start_another(*_):
        monkeypatch.undo()
        messages.append(refusal(*site.train(tmp_path, "--overwrite")))

    monkeypatch.setattr(progress.Display, "epoch", start_another)
    succeed(*site.train(tmp_path))
    assert "Another training" in messages[0] and (tmp_path / "run.json").exists()


@pytest.mark.parametrize("suffix", [".safetensors", ".json"])
def test_overwrite_keeps_the_old_run_until_the_new_one_is_stored(site, run, monkeypatch, suffix):
    def stored():
        return {path: path.read_bytes() for path in (*run.glob("*.*"), *run.glob("sweep-*/*"))}

    def fail_after_training(write):
        def writing(path, *args, **kwargs):
            if path.suffix == suffix and list(run.rglob("*.pt")):
                raise OSError(errno.EFBIG, "File too large")
            return write(path, *args, **kwargs)

        return writing

    (run / "sweep-test").mkdir()
    (run / "sweep-test/sweep.csv").write_text("of the old run")
    before = stored()
    with monkeypatch.context() as patch:
        for name in ("write_bytes", "write_text"):
            patch.setattr(Path, name, fail_after_training(getattr(Path, name)))
        message = refusal(*site.train(run, "--overwrite"))
    assert f"File too large: {run / ('gates.json' if suffix == '.json' else 'model.safetensors')}." in message
    assert stored() == before
    assert "Resuming" in succeed(*site.train(run, "--overwrite")).out
    assert stored()[run / "gates.json"] != before[run / "gates.json"] and not (run / "sweep-test/sweep.csv").exists()
