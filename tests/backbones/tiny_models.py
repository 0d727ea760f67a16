"""Tiny random models of every supported transformers family, and gates that do something."""

import torch
import transformers

from congater_audio.backbones.families import FAMILIES
from congater_audio.backbones.loading import load_backbone
from congater_audio.classifier import AudioClassifier
from congater_audio.wrapper.controls import gate_parameters
from congater_audio.wrapper.wrapping import wrap_transformer

LABELS = ["dog", "rain", "bell"]
AST, CLAP = "audio-spectrogram-transformer", "clap_audio_model"
WITH_CLASSIFIER = [model_type for model_type, family in FAMILIES.items() if family.classifier]

_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
_CONVOLUTIONS = {
    "conv_dim": (8, 8, 8),
    "conv_kernel": (10, 8, 8),
    "conv_stride": (5, 8, 8),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}


def tiny_config(model_type, **changes):
    if model_type == AST:
        settings = _SIZES | {"max_length": 100, "num_mel_bins": 32}
    elif model_type == "whisper":
        settings = {"d_model": 16, "max_source_positions": 100, "classifier_proj_size": 8, "vocab_size": 8}
        settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
        for side in ("encoder", "decoder"):
            settings |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    elif model_type == CLAP:
        settings = {"spec_size": 64, "num_mel_bins": 16, "window_size": 4, "patch_embeds_hidden_size": 8}
        settings |= {"depths": [1, 1], "num_attention_heads": [2, 2], "hidden_size": 16, "projection_dim": 8}
    elif model_type == "wav2vec2-bert":
        settings = _SIZES | {"classifier_proj_size": 8, "conv_depthwise_kernel_size": 3}
    else:
        settings = _SIZES | _CONVOLUTIONS | {"classifier_proj_size": 8}
    # Weights of the default size are so small that wrong preprocessing would hardly move the logits.
    spread = {"init_std" if model_type == "whisper" else "initializer_range": 0.2}
    return transformers.AutoConfig.for_model(model_type, **settings | spread | changes)


def tiny_extractor(model_type, **changes):
    settings = {
        AST: {"max_length": 100, "num_mel_bins": 32},
        "whisper": {"chunk_length": 2},
        CLAP: {"feature_size": 16, "max_length_s": 2, "truncation": "rand_trunc"},
    }.get(model_type, {})
    return FAMILIES[model_type].extractor_class(**settings | changes)


def save_classifier(folder, model_type, **changes):
    """Write a classifier for LABELS as fine-tuning would leave it, and return it."""
    torch.manual_seed(0)
    config = tiny_config(model_type, id2label=dict(enumerate(LABELS)), **changes)
    model = FAMILIES[model_type].classifier_class(config).eval()
    model.save_pretrained(folder)
    tiny_extractor(model_type).save_pretrained(folder)
    return model


def save_pretrained_model(folder, model_type, **changes):
    """Write the whole model as it is published, decoder or text tower included, and return its audio encoder."""
    torch.manual_seed(0)
    config = tiny_config(model_type, **changes)
    if model_type == "whisper":
        model = transformers.WhisperForConditionalGeneration(config)
        encoder = model.model.encoder
    elif model_type == CLAP:
        text = _SIZES | {"vocab_size": 8, "max_position_embeddings": 8}
        model = transformers.ClapModel(transformers.ClapConfig(text_config=text, audio_config=config.to_dict()))
        encoder = model.audio_model
    elif model_type == AST:
        model = encoder = transformers.ASTModel(config)
    else:
        model = transformers.AutoModelForCTC.from_config(tiny_config(model_type, vocab_size=8, **changes))
        encoder = model.base_model
    model.save_pretrained(folder)
    fusion = {"truncation": "fusion"} if changes.get("enable_fusion") else {}
    tiny_extractor(model_type, **fusion).save_pretrained(folder)
    return encoder.eval()


def noise(*shape, seed=0):
    return 0.1 * torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def with_random_gates(model, **options):
    """Wrap `model` with gates for device and place that change its output visibly."""
    wrap_transformer(model, ["device", "place"], **options)
    generator = torch.Generator().manual_seed(1)
    for parameter in gate_parameters(model):
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=generator) + (parameter.ndim == 1)
    return model


def tiny_classifier(folder, kind, labels=LABELS, config=None, **options):
    """A gated AudioClassifier on "passt-mini", a model type with a new head, or "fine-tuned <model type>"."""
    if kind.startswith("fine-tuned "):
        save_classifier(folder, kind.removeprefix("fine-tuned "))
    elif kind != "passt-mini":
        save_pretrained_model(folder, kind, **config or {})
    torch.manual_seed(0)
    backbone = load_backbone(kind if kind == "passt-mini" else str(folder), labels)
    return AudioClassifier(backbone.frontend, with_random_gates(backbone.model), backbone.labels, **options)
