import json
import logging
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.testing import assert_close

from congater_audio.backbones.families import FAMILIES
from congater_audio.backbones.loading import load_backbone
from congater_audio.errors import InputError
from tests.backbones.tiny_models import (
    AST,
    CLAP,
    LABELS,
    WITH_CLASSIFIER,
    noise,
    save_classifier,
    save_pretrained_model,
    tiny_extractor,
)


def extract(model_type, waveforms, **options):
    extractor = tiny_extractor(model_type)
    return extractor(list(waveforms.numpy()), sampling_rate=extractor.sampling_rate, return_tensors="pt", **options)


@pytest.mark.parametrize("model_type", WITH_CLASSIFIER)
@pytest.mark.parametrize("samples", [8000, 8160], ids=["even frames", "odd frames"])
def test_fine_tuned_classifier_keeps_its_logits(tmp_path, model_type, samples):
    original = save_classifier(tmp_path, model_type)
    backbone = load_backbone(str(tmp_path), ["rain", "bell"])
    waveforms = noise(2, samples)
    assert type(backbone.model) is type(original)
    assert (backbone.labels, backbone.head_is_trained, backbone.pretrained) == (LABELS, True, True)
    expected = original(**extract(model_type, waveforms)).logits
    assert_close(backbone.model(backbone.frontend(waveforms)).logits, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_pretrained_model_gives_its_encoder_alone(tmp_path, model_type):
    encoder = save_pretrained_model(tmp_path, model_type)
    backbone = load_backbone(str(tmp_path), None)
    assert isinstance(backbone.model.head, nn.Identity)
    assert (backbone.labels, backbone.head_is_trained) == ([], False)
    assert not any(module.training for module in backbone.model.modules())
    assert not any("decoder" in name or "text" in name for name in backbone.model.state_dict())

    waveforms = noise(2, min(32_000, backbone.frontend.max_samples or 32_000))
    features = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in extract(model_type, waveforms).items()
    }
    output = encoder(**features)
    expected = output.pooler_output if model_type in (AST, CLAP) else output.last_hidden_state.mean(dim=1)
    assert_close(backbone.model(backbone.frontend(waveforms)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_shortest_silent_clip_gives_a_finite_number_from_a_new_head(tmp_path, model_type):
    (save_classifier if model_type in WITH_CLASSIFIER else save_pretrained_model)(tmp_path, model_type)
    backbone = load_backbone(str(tmp_path), ["rain"], regression=True)  # also one of the classifier's classes
    output = backbone.model(backbone.frontend(torch.zeros(1, backbone.frontend.min_samples)))
    assert output.shape == (1, 1) and output.isfinite().all()
    assert (backbone.labels, backbone.head_is_trained) == (["rain"], False)


def test_a_regressor_is_kept_only_for_its_own_columns(tmp_path):
    save_classifier(tmp_path, "wav2vec2", problem_type="regression")
    kept = [load_backbone(str(tmp_path), names, regression=True).head_is_trained for names in (LABELS, LABELS[:1])]
    assert kept == [True, False] and not load_backbone(str(tmp_path), LABELS).head_is_trained


@pytest.mark.parametrize(
    ("symbols", "tokenizer", "refused"),
    [
        ("a b c", "Wav2Vec2PhonemeCTCTokenizer", True),
        ("a ʃ ɹ ʌ", "Wav2Vec2CTCTokenizer", True),
        ("AA1 DH HH IY0 JH UW1", "Wav2Vec2CTCTokenizer", True),
        ("a ɛ ɔ ŋ ɲ", "Wav2Vec2CTCTokenizer", False),  # as Bambara is written
    ],
)
def test_a_recogniser_that_writes_phonemes_is_refused_by_name(tmp_path, symbols, tokenizer, refused):
    save_pretrained_model(tmp_path, "wav2vec2")
    vocabulary = {symbol: number for number, symbol in enumerate(["<pad>", "|", *symbols.split()])}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    options = {"do_phonemize": False} if "Phoneme" in tokenizer else {}
    getattr(transformers, tokenizer)(tmp_path / "vocab.json", **options).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"{tmp_path.name} writes phonemes") if refused else nullcontext():
        assert "ɲ" in load_backbone(str(tmp_path), None, ctc=True).alphabet.symbols


def test_fused_clap_treats_every_clip_alike(tmp_path):
    original = save_pretrained_model(tmp_path, CLAP, enable_fusion=True, fusion_type="aff_2d")
    backbone = load_backbone(str(tmp_path), None)
    features = backbone.frontend(noise(1, 9000).repeat(2, 1))
    first, second = backbone.model(features)
    assert_close(first, second)
    assert_close(first, original(features, is_longer=torch.zeros(2, 1, dtype=torch.bool)).pooler_output[0])


@pytest.mark.parametrize("model_type", ["whisper", "wav2vec2", AST])
def test_other_labels_get_a_new_head_on_the_fine_tuned_encoder(tmp_path, model_type):
    original = save_classifier(tmp_path, model_type)
    backbone = load_backbone(str(tmp_path), ["dog", "cat", "cow"])
    assert (backbone.labels, backbone.head_is_trained) == (["dog", "cat", "cow"], False)
    expected = (original.encoder if model_type == "whisper" else original.base_model).state_dict()
    for name, tensor in backbone.model.encoder.state_dict().items():
        assert torch.equal(tensor, expected[name])


def test_whisper_with_a_new_head_runs_on_the_clips_own_length(tmp_path):
    save_pretrained_model(tmp_path, "whisper")
    assert load_backbone(str(tmp_path), LABELS).frontend(noise(1, 8000)).shape == (1, 80, 50)


@pytest.mark.parametrize("trained_for", ["single", "multi"])
def test_a_head_is_kept_only_for_its_own_kind_of_task(tmp_path, trained_for):
    save_classifier(tmp_path, "wav2vec2", problem_type=f"{trained_for}_label_classification")
    for wanted in ("single", "multi"):
        backbone = load_backbone(str(tmp_path), LABELS, multi_label=wanted == "multi")
        assert backbone.head_is_trained == (wanted == trained_for)


def test_a_head_keeps_its_weights_under_the_datas_spelling_unless_a_new_one_is_asked_for(tmp_path):
    original = save_classifier(tmp_path, "wav2vec2")
    backbone = load_backbone(str(tmp_path), ["Bell", "Dog"])
    assert backbone.labels == ["Dog", "rain", "Bell"]
    assert torch.equal(backbone.model.classifier.weight, original.classifier.weight)
    replaced = load_backbone(str(tmp_path), ["Bell", "Dog"], new_head=True)
    assert (replaced.labels, replaced.head_is_trained) == (["Bell", "Dog"], False)


def test_short_clips_can_be_trained_on(tmp_path):
    save_classifier(tmp_path, "wav2vec2", mask_time_prob=0.5, layerdrop=1.0)
    model = load_backbone(str(tmp_path), LABELS).model.train()
    model(noise(2, 800)).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.wav2vec2.encoder.layers.parameters())


def test_loading_is_quiet_and_restores_the_verbosity(tmp_path, capfd, caplog):
    save_pretrained_model(tmp_path, "whisper")
    capfd.readouterr()
    caplog.clear()
    transformers.logging.add_handler(caplog.handler)
    try:
        load_backbone(str(tmp_path), LABELS)
    finally:
        transformers.logging.remove_handler(caplog.handler)
    assert (*capfd.readouterr(), caplog.text) == ("", "", "")
    assert transformers.logging.get_verbosity() == logging.WARNING


def test_missing_encoder_weights_are_refused(tmp_path):
    save_pretrained_model(tmp_path, "whisper")
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del state["model.encoder.layers.1.fc1.weight"]
    safetensors.torch.save_file(
        {name: tensor.clone() for name, tensor in state.items()}, tmp_path / "model.safetensors"
    )
    with pytest.raises(InputError, match=r"lacks 1 .*layers\.1\.fc1\.weight"):
        load_backbone(str(tmp_path), LABELS)


def test_weights_of_another_shape_are_refused(tmp_path):
    save_pretrained_model(tmp_path, "wav2vec2")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 8}))
    with pytest.raises(InputError, match="intermediate_dense"):
        load_backbone(str(tmp_path), LABELS)


def test_unusable_folders_are_named(tmp_path):
    with pytest.raises(InputError, match="passt, passt-mini"):
        load_backbone(str(tmp_path / "absent"), LABELS)
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"'bert' cannot serve.*whisper"):
        load_backbone(str(tmp_path), LABELS)
    save_classifier(tmp_path, "wav2vec2")
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(InputError, match="could not be loaded"):
        load_backbone(str(tmp_path), LABELS)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(InputError, match="feature extractor"):
        load_backbone(str(tmp_path), LABELS)


@pytest.mark.parametrize(("labels", "outputs"), [(LABELS, 3), (["age"], 1), (None, 96)])
def test_passt_mini(labels, outputs):
    backbone = load_backbone("passt-mini", labels)
    assert (backbone.pretrained, backbone.head_is_trained, backbone.model.training) == (False, False, False)
    assert backbone.model(backbone.frontend(noise(2, 8000))).shape == (2, outputs)


@pytest.mark.parametrize(("labels", "cause"), [("dog", "single string"), (["a", "a"], "twice"), ([0, 1], "text")])
def test_bad_labels_are_refused(labels, cause):
    with pytest.raises(InputError, match=cause):
        load_backbone("passt-mini", labels)
