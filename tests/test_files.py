"""Paths under `~`, failed writes, and the hub's errors."""

import errno
from pathlib import Path

import huggingface_hub
import pytest
import soundfile
import torch
import transformers

import congater_audio as ca
from congater_audio.workflows.export import export_run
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
        export_run("~/run", "~/ast")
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
