"""Calling any model on a dict batch: through the user's `forward`, or by matching keys to arguments."""

import inspect
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..errors import InputError
from ..hooks.discovery import find_head, speech_encoder
from ..hooks.frames import AST, Frames
from ..wrapper.controls import controller_of, domains_of, is_wrapped
from ..wrapper.embedding import core_of, logits_of, output_and_frames
from .batches import GROUP, USUAL_TARGETS, Batch

Forward: TypeAlias = Callable[[Any, Batch], tuple[Tensor | None, Tensor]]
"""`forward(model, batch)` returns `(logits, embedding)`. Without a head, the logits are None."""

_MODELS_THAT_WANT_FEATURES = ("whisper", AST, "wav2vec2-bert", "clap", "clap_audio_model")


class Caller:
    """Works out from one batch which of its entries the model takes, and calls the model with those.

    `columns` are the entries that the model must not get.
    """

    def __init__(self, model: nn.Module, example: Batch, columns: Collection[Any], forward: Forward | None) -> None:
        self.model = model
        self.forward = forward
        self.has_head = has_head(model)

        annotations = {*columns, *domains_of(model), GROUP, *USUAL_TARGETS}
        inputs = [key for key, value in example.items() if key not in annotations and isinstance(value, Tensor)]
        signals = [key for key in inputs if _is_signal(example[key])]
        arguments = _argument_names(model)
        self.named = [name for name in arguments if name in inputs]
        """The entries that the model gets under their own names."""
        named_signals = [key for key in self.named if key in signals]
        self.positional = [] if named_signals else signals
        """The signal, if it is not called what the model calls it."""
        self.main_input = next(iter(named_signals or signals), None)
        """The key of the waveforms or features."""
        self.needs_prompt = "decoder_input_ids" in arguments and "decoder_input_ids" not in self.named
        """Whether the model has a decoder, for which the batches hold no tokens."""

        if forward is None:
            self._check_match(inputs, arguments)
            self._check_features(example)
            self._warn_of_unused_mask(inputs)

    def _check_match(self, inputs: list[str], arguments: list[str]) -> None:
        name = type(self.model).__name__
        if type(self.model).forward is nn.Module.forward:
            raise InputError(f"{name} has no forward. Pass forward=lambda model, batch: (logits, embedding).")
        if len(self.positional) > 1 or not (self.positional or self.named):
            raise InputError(
                f"Cannot match the batch's inputs ({', '.join(inputs) or 'none'}) to {name}'s arguments "
                f"({', '.join(arguments)}). Rename the keys, or pass forward=lambda model, batch: (logits, embedding)."
            )

    def _check_features(self, example: Batch) -> None:
        if self.main_input is None or not _wants_features(self.model):
            return
        shape = list(example[self.main_input].shape)
        if len(shape) == 2:
            raise InputError(
                f"The batch's {self.main_input!r} has the shape of waveforms, {shape}, but "
                f"{type(self.model).__name__} takes features, such as log-mel spectrograms. Pass the table or "
                "folder itself, or let the loader apply the model's feature extractor, or put the model and its "
                "front end in an AudioClassifier."
            )

    def _warn_of_unused_mask(self, inputs: list[str]) -> None:
        masks = [key for key in inputs if "mask" in key or "length" in key]
        if masks and not any(key in self.named for key in masks):
            warnings.warn(
                f"{type(self.model).__name__} takes no argument {masks[0]!r}, so padding is not masked. "
                "Rename the key or pass forward=.",
                stacklevel=5,
            )

    def __call__(self, batch: Batch) -> tuple[Tensor | None, Tensor | Frames]:
        """Return the logits, and the embedding or the frames whose mean it is."""
        if self.forward is not None:
            return _checked_result(self.forward(self.model, batch))
        args = [batch[key] for key in self.positional]
        kwargs = {key: batch[key] for key in self.named}
        if self.needs_prompt:  # one token is the least that a decoder takes, and its answer is not used
            signal = batch[str(self.main_input)]
            kwargs["decoder_input_ids"] = signal.new_zeros(len(signal), 1).long()
        output, states = output_and_frames(self.model, *args, **kwargs)
        logits = logits_of(output) if self.has_head else None
        return logits, states


def _checked_result(result: Any) -> tuple[Tensor | None, Tensor]:
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not is_pair or getattr(result[1], "ndim", None) != 2:
        raise InputError("forward= must return (logits, embedding), with an embedding shaped [batch, dim].")
    return result


def _is_signal(tensor: Tensor) -> bool:
    """Unlike masks, lengths and weights, waveforms and features have many floats for each clip."""
    return tensor.is_floating_point() and tensor.shape[1:].numel() > 1


def _wants_features(model: nn.Module) -> bool:
    """Go by the type of a transformers model. Our own backbones say so themselves."""
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    is_from_transformers = hasattr(model, "main_input_name")
    if is_from_transformers and model_type in _MODELS_THAT_WANT_FEATURES:
        return True
    return getattr(model, "wants_features", False)


def has_head(model: nn.Module) -> bool:
    """Say whether the model gives logits.

    A model without gates was never told its head. If none is found by name, it still counts as
    having one, unless it has a decoder.
    """
    if is_wrapped(model):
        path = controller_of(model).head_path
        return path is not None and not isinstance(core_of(model).get_submodule(path), nn.Identity)
    path = find_head(model, None)
    if path is None:
        return speech_encoder(model) is None
    return not isinstance(model.get_submodule(path), nn.Identity)


def _argument_names(model: nn.Module) -> list[str]:
    """Return the named arguments of `forward`, looking through wrappers that only pass theirs on."""
    passed_on = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    for module in (model, core_of(model)):
        parameters = inspect.signature(type(module).forward).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.kind not in passed_on]
        if names[1:]:  # the first is `self`
            return names[1:]
    return []
