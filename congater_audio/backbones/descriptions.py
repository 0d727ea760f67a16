"""Describe a front end and a model as JSON, and build them again from such a description.

A description is untrusted input. It picks among classes listed here, and every size in it is checked against a limit
or against the stored weights before anything is allocated.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hooks.weights import misfits
from .encoder_classifier import EncoderClassifier
from .frontend import Frontend
from .mel import PaSSTMel
from .passt import PaSST

MAX_LAYERS = 256
MAX_SIZE = 1_000_000
# Position tables and the like, which a model computes and no weights file accounts for. Conformer's hold 10 million.
MAX_UNSTORED_VALUES = 2**26
_LAYER_COUNTS = ("depth", "depths", "num_hidden_layers", "encoder_layers", "num_adapter_layers")
# Our front ends' names for each size, and those of the feature extractors.
_FRONTEND_RANGES = {
    **dict.fromkeys(["sample_rate", "sampling_rate"], (1_000, 384_000)),
    **dict.fromkeys(["min_samples", "max_samples"], (1, 5_000_000)),
    **dict.fromkeys(["bands", "num_mel_bins", "feature_size"], (1, 512)),
    **dict.fromkeys(["fft_size", "fft_window_size", "hop", "hop_length"], (16, 8_192)),
    "max_length": (1, 30_000),
    "max_length_s": (1, 60),
    "stride": (1, 16),
}
# Settings of transformers that name code or change what a model returns, and play no part in its weights.
_NOT_ARCHITECTURE = ("architectures", "dtype", "return_dict", "output_hidden_states", "output_attentions")


def describe_frontend(frontend: nn.Module) -> dict[str, Any]:
    kind = type(frontend).__name__
    if not isinstance(frontend, Frontend) or _frontend_class(kind) is not type(frontend):
        raise _not_storable(frontend)
    return {"kind": kind, "options": frontend.options()}


def build_frontend(description: Mapping[str, Any]) -> Frontend:
    frontend_class = _frontend_class(description["kind"])
    if frontend_class is None:
        raise InputError(f"The front end {description['kind']!r} is unknown. Upgrade congater-audio.")
    options = description["options"]
    for name, value in [*options.items(), *options.get("settings", {}).items()]:
        if name not in _FRONTEND_RANGES:
            continue
        low, high = _FRONTEND_RANGES[name]
        if not (isinstance(value, int) and low <= value <= high):
            raise InputError(f"The front end's {name} is {value!r}. It must be a whole number from {low} to {high}.")
    return frontend_class(**options)


def describe_model(model: Any) -> dict[str, Any]:
    if type(model) is PaSST:
        return {"kind": "passt", "options": model.options()}
    if type(model) is EncoderClassifier:
        return {"kind": "encoder", "num_classes": model.num_classes, **_describe_config(model.encoder.config)}
    if type(model).__module__.startswith("transformers."):
        from .families import family_of

        family = family_of(model.config.model_type)
        if kind := {family.classifier_class: "classifier", family.ctc_class: "ctc"}.get(type(model)):
            return {"kind": kind, **_describe_config(model.config)}
    raise _not_storable(model)


def check_model(description: Mapping[str, Any], state: Mapping[str, Tensor]) -> None:
    """Refuse a description that does not give a model with exactly the tensors of `state`. Allocates no model."""
    _check_sizes(description)
    with torch.device("meta"):
        outline = _construct(description)
    needed = outline.state_dict()
    if unfit := misfits(*({_stable_name(name): one for name, one in side.items()} for side in (needed, state))):
        raise InputError(
            f"The weights do not fit the model's configuration: {len(unfit)} tensors are missing, extra or of "
            f"another shape ({', '.join(unfit[:3])})."
        )
    unstored = sum(map(Tensor.numel, _all_tensors(outline))) - sum(map(Tensor.numel, needed.values()))
    if unstored > MAX_UNSTORED_VALUES:
        raise InputError(
            f"The model's configuration asks for {unstored:,} values beyond its weights. "
            f"The limit is {MAX_UNSTORED_VALUES:,}."
        )


def build_model(description: Mapping[str, Any], state: Mapping[str, Tensor]) -> nn.Module:
    """The described model with the weights `state`, in float32 and in eval mode."""
    check_model(description, state)
    with torch.random.fork_rng(devices=[]):  # loading should not shift the caller's random numbers
        model = _construct(description)
    given = {_stable_name(name): tensor for name, tensor in state.items()}
    model.load_state_dict({name: given[_stable_name(name)] for name in model.state_dict()})
    return model.eval()


def _frontend_class(kind: str) -> type[Frontend] | None:
    if kind == PaSSTMel.__name__:
        return PaSSTMel
    from .transformers_frontends import ExtractorFrontend, RawWaveform, WhisperMel

    return {known.__name__: known for known in (ExtractorFrontend, RawWaveform, WhisperMel)}.get(kind)


def _construct(description: Mapping[str, Any]) -> nn.Module:
    kind = description["kind"]
    if kind == "passt":
        return PaSST(**description["options"])
    if kind not in ("encoder", "classifier", "ctc"):
        raise InputError(f"The model kind {kind!r} is unknown. Upgrade congater-audio.")
    from .families import family_of, ready_to_compile

    family = family_of(description["model_type"])
    config_class = family.encoder_class.config_class
    config = config_class(**_architecture(description["config"], config_class))
    if kind == "encoder":
        return EncoderClassifier(family.encoder_class(config), description["num_classes"])
    return ready_to_compile((family.ctc_class if kind == "ctc" else family.classifier_class)(config))


def _describe_config(config: Any) -> dict[str, Any]:
    return {"model_type": config.model_type, "config": _architecture(config.to_dict(), type(config))}


def _architecture(settings: Mapping[str, Any], config_class: Any) -> dict[str, Any]:
    """The family's own settings alone. Others, such as `attn_implementation`, can make transformers fetch code."""
    known = config_class().to_dict().keys() - _NOT_ARCHITECTURE
    return {name: value for name, value in settings.items() if name in known and not name.startswith("_")}


def _check_sizes(description: Mapping[str, Any]) -> None:
    """Even on the meta device every layer is an object, and a few tensors of transformers are real."""
    for name, value in {**description, **description.get("options", {}), **description.get("config", {})}.items():
        values = value if isinstance(value, list | tuple) else [value]
        sizes = [abs(size) for size in values if isinstance(size, int | float)]
        layers = sum(sizes) if name in _LAYER_COUNTS else len(sizes)
        if (layers > MAX_LAYERS and not name.endswith("tokens")) or max(sizes, default=0) > MAX_SIZE:
            raise InputError(
                f"The model's {name} is too large. The limits are {MAX_LAYERS} layers and sizes of {MAX_SIZE:,}."
            )


def _all_tensors(model: nn.Module) -> Iterator[Tensor]:
    attributes = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return itertools.chain(model.parameters(), model.buffers(), attributes)


def _stable_name(name: str) -> str:
    """One name for a tensor of AST, whose modules transformers renamed within its version 5."""
    if "encoder.layer." not in name:
        return name
    for old, new in {
        "encoder.layer.": "layers.",
        "attention.attention.query": "attention.q_proj",
        "attention.attention.key": "attention.k_proj",
        "attention.attention.value": "attention.v_proj",
        "attention.output.dense": "attention.o_proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    }.items():
        name = name.replace(old, new)
    return name


def _not_storable(module: nn.Module) -> InputError:
    return InputError(
        f"A run cannot store a {type(module).__name__}, since loading could not rebuild it. Use what load_backbone "
        "gives (merge any LoRA into it first), or store your own model yourself and its gates with save_gates."
    )
