"""Describing a front end and a model as JSON, and building them again from such a description.

A description is untrusted input. It can only pick among the classes listed here. Every size in it
is checked against a limit or against the stored weights before anything is allocated.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hooks.weights import misfits
from .depth_classifier import DepthClassifier
from .encoder_classifier import EncoderClassifier
from .frontend import Frontend
from .mel import PaSSTMel
from .passt import PaSST

# Both lie far above any published audio model, and keep a model's outline quick to build.
MAX_LAYERS = 256
MAX_SIZE = 1_000_000
# Position tables and the like are computed, so no weights file bounds them.
# A Conformer's hold 10 million values.
MAX_UNSTORED_VALUES = 2**26

_LAYER_COUNTS = ("depth", "depths", "num_hidden_layers", "encoder_layers", "num_adapter_layers")
# The lowest and highest value of each size, under our front ends' names and the feature extractors'.
_FRONTEND_RANGES = {
    **dict.fromkeys(["sample_rate", "sampling_rate"], (1_000, 384_000)),
    **dict.fromkeys(["min_samples", "max_samples"], (1, 5_000_000)),
    **dict.fromkeys(["bands", "num_mel_bins", "feature_size"], (1, 512)),
    **dict.fromkeys(["fft_size", "fft_window_size", "hop", "hop_length"], (16, 8_192)),
    "max_length": (1, 30_000),
    "max_length_s": (1, 60),
    "stride": (1, 16),
}
# These settings of transformers name code or change what a model returns. They shape no weights.
_NOT_ARCHITECTURE = ("architectures", "dtype", "return_dict", "output_hidden_states", "output_attentions")
# transformers renamed AST's modules within its version 5. The order matters, since the names overlap.
_NEW_AST_NAMES = {
    "encoder.layer.": "layers.",
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def describe_frontend(frontend: nn.Module) -> dict[str, Any]:
    """Return the JSON values from which `build_frontend` makes this front end again."""
    kind = type(frontend).__name__
    if not isinstance(frontend, Frontend) or _frontend_class(kind) is not type(frontend):
        raise _not_storable(frontend)
    return {"kind": kind, "options": frontend.options()}


def build_frontend(description: Mapping[str, Any]) -> Frontend:
    """Return the described front end."""
    frontend_class = _frontend_class(description["kind"])
    if frontend_class is None:
        raise InputError(f"The front end {description['kind']!r} is unknown. Upgrade congater-audio.")
    options = description["options"]
    extractor_settings = options.get("settings", {})
    for name, value in [*options.items(), *extractor_settings.items()]:
        if name not in _FRONTEND_RANGES:
            continue
        low, high = _FRONTEND_RANGES[name]
        if not (isinstance(value, int) and low <= value <= high):
            raise InputError(f"The front end's {name} is {value!r}. It must be a whole number from {low} to {high}.")
    return frontend_class(**options)


def _frontend_class(kind: str) -> type[Frontend] | None:
    if kind == PaSSTMel.__name__:
        return PaSSTMel
    # Imported only now, since PaSST runs without transformers.
    from .transformers_frontends import ExtractorFrontend, RawWaveform, WhisperMel

    classes = {known.__name__: known for known in (ExtractorFrontend, RawWaveform, WhisperMel)}
    return classes.get(kind)


def describe_model(model: Any) -> dict[str, Any]:
    """Return the JSON values from which `build_model` makes this model again, given its weights."""
    if type(model) is DepthClassifier:
        options = {"depths": list(model.depths), "width": model.head.in_features, "num_classes": model.num_classes}
        return {"kind": "depths", "trunk": describe_model(model.trunk), "options": options}
    if type(model) is PaSST:
        return {"kind": "passt", "options": model.options()}
    if type(model) is EncoderClassifier:
        return {"kind": "encoder", "num_classes": model.num_classes, **_describe_config(model.encoder.config)}
    if type(model).__module__.startswith("transformers."):
        from .families import family_of

        family = family_of(model.config.model_type)
        if type(model) is family.classifier_class:
            return {"kind": "classifier", **_describe_config(model.config)}
        if type(model) is family.ctc_class:
            return {"kind": "ctc", **_describe_config(model.config)}
    raise _not_storable(model)


def check_model(description: Mapping[str, Any], state: Mapping[str, Tensor]) -> None:
    """Refuse a description that does not give a model with exactly the tensors of `state`.

    The model is only outlined, on the meta device, so its weights take no memory.
    """
    _check_sizes(description)
    with torch.device("meta"):
        outline = _construct(description)
    needed = outline.state_dict()
    unfit = misfits(_with_stable_names(needed), _with_stable_names(state))
    if unfit:
        raise InputError(
            f"The weights do not fit the model's configuration: {len(unfit)} tensors are missing, extra or of "
            f"another shape ({', '.join(unfit[:3])})."
        )
    stored_values = sum(tensor.numel() for tensor in needed.values())
    unstored_values = _count_values(outline) - stored_values
    if unstored_values > MAX_UNSTORED_VALUES:
        raise InputError(
            f"The model's configuration asks for {unstored_values:,} values beyond its weights. "
            f"The limit is {MAX_UNSTORED_VALUES:,}."
        )


def build_model(description: Mapping[str, Any], state: Mapping[str, Tensor]) -> nn.Module:
    """Return the described model with the weights `state`, in float32 and in eval mode."""
    check_model(description, state)
    with torch.random.fork_rng(devices=[]):  # loading should not shift the caller's random numbers
        model = _construct(description)
    weights = _with_stable_names(state)
    model.load_state_dict({name: weights[_stable_name(name)] for name in model.state_dict()})
    return model.eval()


def _construct(description: Mapping[str, Any]) -> Any:
    kind = description["kind"]
    if kind == "depths":
        trunk = description["trunk"]
        if trunk["kind"] not in ("passt", "encoder"):
            raise InputError(f"A head on depths cannot read a model of the kind {trunk['kind']!r}.")
        return DepthClassifier(_construct(trunk), **description["options"])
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
    model_class = family.ctc_class if kind == "ctc" else family.classifier_class
    return ready_to_compile(model_class(config))


def _describe_config(config: Any) -> dict[str, Any]:
    return {"model_type": config.model_type, "config": _architecture(config.to_dict(), type(config))}


def _architecture(settings: Mapping[str, Any], config_class: Any) -> dict[str, Any]:
    """Keep only the family's own settings. Others, such as `attn_implementation`, can fetch code."""
    known = config_class().to_dict().keys() - _NOT_ARCHITECTURE
    return {name: value for name, value in settings.items() if name in known and not name.startswith("_")}


def _check_sizes(description: Mapping[str, Any]) -> None:
    """Even on the meta device every layer is an object, and a few tensors of transformers are real."""
    settings = {**description, **description.get("options", {}), **description.get("config", {})}
    if description["kind"] == "depths":
        _check_sizes(description["trunk"])
        del settings["depths"]  # these are positions, and no counts of layers
    for name, value in settings.items():
        values = value if isinstance(value, list | tuple) else [value]
        sizes = [abs(size) for size in values if isinstance(size, int | float)]
        # A list such as `conv_dim` has an entry for each layer. Whisper's lists of tokens do not.
        layers = sum(sizes) if name in _LAYER_COUNTS else len(sizes)
        has_too_many_layers = layers > MAX_LAYERS and not name.endswith("tokens")
        if has_too_many_layers or max(sizes, default=0) > MAX_SIZE:
            raise InputError(
                f"The model's {name} is too large. The limits are {MAX_LAYERS} layers and sizes of {MAX_SIZE:,}."
            )


def _count_values(model: nn.Module) -> int:
    """Count the numbers in all of a model's tensors, including those that are plain attributes."""
    tensors = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        tensors += [value for value in vars(module).values() if isinstance(value, Tensor)]
    return sum(tensor.numel() for tensor in tensors)


def _with_stable_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_stable_name(name): tensor for name, tensor in state.items()}


def _stable_name(name: str) -> str:
    """Return a tensor's name as the newest transformers has it."""
    if "encoder.layer." in name:
        for old, new in _NEW_AST_NAMES.items():
            name = name.replace(old, new)
    return name


def _not_storable(module: nn.Module) -> InputError:
    return InputError(
        f"A run cannot store a {type(module).__name__}, since loading could not rebuild it. Use what load_backbone "
        "gives (merge any LoRA into it first), or store your own model yourself and its gates with save_gates."
    )
