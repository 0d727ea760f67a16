"""Calling any model on a dict batch: through the user's `forward`, or by matching keys to arguments."""

import inspect
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from torch import Tensor, nn

from ..errors import InputError
from ..hooks.discovery import find_head, speech_encoder
from ..wrapper.controls import controller_of, domains_of, is_wrapped
from ..wrapper.embedding import Frames, core_of, logits_of, output_and_frames
from .batches import GROUP, USUAL_TARGETS, Batch

Forward: TypeAlias = Callable[[Any, Batch], tuple[Tensor | None, Tensor]]
"""`forward(model, batch)` returns `(logits, embedding)`; the logits are None for a model without a head."""


class Caller:
    """Works out from one batch which entries the model takes. `columns` are those that it must not get."""

    def __init__(self, model: nn.Module, example: Batch, columns: Collection[Any], forward: Forward | None) -> None:
        self.model, self.forward, self.has_head = model, forward, has_head(model)
        taken = {*columns, *domains_of(model), GROUP, *USUAL_TARGETS}
        keys = [key for key, value in example.items() if key not in taken and isinstance(value, Tensor)]
        parameters = _parameters(model)
        self.named = [name for name in parameters if name in keys]
        # The signal itself is the only float tensor among masks, lengths and labels.
        floats = [key for key in keys if example[key].is_floating_point() and example[key].shape[1:].numel() > 1]
        self.main_input = next((key for key in (*self.named, *floats) if key in floats), None)
        self.positional = [] if any(key in floats for key in self.named) else floats
        self.needs_prompt = "decoder_input_ids" in parameters and "decoder_input_ids" not in self.named
        if forward is None:
            self._check(keys, parameters)

    def _check(self, keys: list[str], parameters: list[str]) -> None:
        name = type(self.model).__name__
        if type(self.model).forward is nn.Module.forward:
            raise InputError(f"{name} has no forward. Pass forward=lambda model, batch: (logits, embedding).")
        if len(self.positional) > 1 or not (self.positional or self.named):
            raise InputError(
                f"Cannot match the batch's inputs ({', '.join(keys) or 'none'}) to {name}'s arguments "
                f"({', '.join(parameters)}). Rename the keys, or pass forward=lambda model, batch: (logits, embedding)."
            )
        if (masks := [key for key in keys if "mask" in key or "length" in key]) and not {*masks} & {*self.named}:
            warnings.warn(
                f"{name} takes no argument {masks[0]!r}, so padding is not masked. Rename the key or pass forward=.",
                stacklevel=5,
            )

    def __call__(self, batch: Batch) -> tuple[Tensor | None, Tensor | Frames]:
        """The logits, and the embedding or the frames whose mean it is."""
        if self.forward is None:
            named = {key: batch[key] for key in self.named}
            if self.needs_prompt:  # one token is the least that a decoder takes, and its answer is not used
                signal = batch[str(self.main_input)]
                named["decoder_input_ids"] = signal.new_zeros(len(signal), 1).long()
            output, states = output_and_frames(self.model, *(batch[key] for key in self.positional), **named)
            return logits_of(output) if self.has_head else None, states
        result = self.forward(self.model, batch)
        if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[1], "ndim", None) == 2):
            raise InputError("forward= must return (logits, embedding), with an embedding shaped [batch, dim].")
        return result


def has_head(model: nn.Module) -> bool:
    """A model without gates was never told its head, so it counts as having one unless that is an identity."""
    path = controller_of(model).head_path if is_wrapped(model) else find_head(model, None)
    if path is None:
        return not is_wrapped(model) and speech_encoder(model) is None
    return not isinstance((core_of(model) if is_wrapped(model) else model).get_submodule(path), nn.Identity)


def _parameters(model: nn.Module) -> list[str]:
    """The named arguments of `forward`, looking through wrappers that only pass theirs on."""
    for module in (model, core_of(model)):
        parameters = inspect.signature(type(module).forward).parameters.values()
        if names := [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]:
            return names
    return []
