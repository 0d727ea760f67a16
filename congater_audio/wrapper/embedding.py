"""Reading the embedding that a model's task head sees."""

import inspect
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hooks.discovery import discover_blocks, find_head, is_batch_first
from ..hooks.places import HIDDEN_STATE_KEYS, HeadTap, head_input
from .controls import controller_of, is_wrapped

# Whether True in the mask marks a real frame or padding.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False, "padding_mask": False}

# The `embed` calls that are using each temporary tap, so that one thread does not take it from under another.
_tap_users: Counter[HeadTap] = Counter()
_tap_lock = threading.Lock()


@dataclass(frozen=True)
class Frames:
    states: Tensor
    """`[batch, frames, dim]`"""
    real: Tensor | None = None
    """`[batch, frames]`, False for padding."""

    def mean(self) -> Tensor:
        if self.real is None:
            return self.states.mean(1)
        return self.states.masked_fill(~self.real[..., None], 0).sum(1) / self.real.sum(1, keepdim=True).clamp(min=1)

    def deviations(self) -> Tensor:
        return Frames((self.states.float() - self.mean()[:, None]).square(), self.real).mean().sqrt()

    def centred(self) -> Tensor:
        """All clips' real frames, `[frames, dim]`, each less its clip's mean."""
        centred = self.states - self.mean()[:, None]
        return centred.flatten(0, 1) if self.real is None else centred[self.real]


def embed(model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """Call the model and return `(output, embedding)`.

    The embedding `[batch, dim]` is the tensor that enters the task head or, without a head, the mean of the last
    hidden state over the frames that the call's mask keeps. Gradients flow through it.
    """
    output, states = output_and_frames(model, *args, **kwargs)
    return output, states.mean() if isinstance(states, Frames) else states


def output_and_frames(model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor | Frames]:
    """`embed`, before any frames are pooled."""
    outer, offered = head_input.offered, list[Tensor]()
    head_input.offered, head_input.states_shape = offered, None
    try:
        with _head_tapped(model):
            output = model(*args, **kwargs)
    finally:
        head_input.offered = outer
    states = offered[-1] if offered else _last_hidden_state(output)
    if states.ndim == 4:  # CLAP's [batch, channels, frequency, time]
        return output, states.mean((2, 3))
    return output, states if states.ndim == 2 else frames_of(model, states, args, kwargs)


def core_of(model: nn.Module) -> nn.Module:
    """The module that has the gates, or the model itself without torch.compile's wrapper."""
    return controller_of(model).model if is_wrapped(model) else getattr(model, "_orig_mod", model)


def logits_of(output: Any) -> Tensor | None:
    """The logits in a model's output, or None if it has only hidden states."""
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple | list):
        output = output[0]
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) else None


def _head_without_tap(model: nn.Module) -> nn.Module | None:
    """A wrapped model's head has its tap, unless it was replaced since or belongs to a container around the model."""
    if is_wrapped(model):
        controller = controller_of(model)
        if controller.tap is not None and controller.head_path is not None:
            head = controller.model.get_submodule(controller.head_path)
            return None if head is controller.tap.module or controller.tap.hook is not None else head
        if controller.model is model:
            return None
    path = find_head(model, None)
    return None if path is None else model.get_submodule(path)


@contextmanager
def _head_tapped(model: nn.Module) -> Iterator[None]:
    head = _head_without_tap(model)
    if head is None:
        yield
        return
    with _tap_lock:
        tap = next((tap for tap in _tap_users if tap.module is head), None)
        if tap is None:
            tap = HeadTap(head)
            tap.install()
        _tap_users[tap] += 1
    try:
        yield
    finally:
        with _tap_lock:
            _tap_users[tap] -= 1
            if not _tap_users[tap]:
                del _tap_users[tap]
                tap.remove()


def _last_hidden_state(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = next((output[key] for key in HIDDEN_STATE_KEYS if key in output), None)
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor) or not 2 <= output.ndim <= 4:
        raise InputError(
            "No task head ran, and the output holds no hidden state to pool. Name the head with "
            "wrap_transformer(..., head=...), or give fit and sweep a forward= that returns (logits, embedding)."
        )
    return output


def frames_of(
    model: nn.Module, states: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], *, batch_first: bool = False
) -> Frames:
    """`states` under the mask of the call `model(*args, **kwargs)`, if it has one."""
    core = core_of(model)
    given = dict(zip(_positional_names(getattr(model, "_orig_mod", model), core), args, strict=False)) | kwargs
    name = next((name for name in _MASKS if given.get(name) is not None), None)
    if not batch_first and _is_sequence_first(core, states, None if name is None else given[name]):
        states = states.transpose(0, 1)
    if name is None:
        return Frames(states)
    return Frames(states, _frames_kept(core, (given[name] != 0) == _MASKS[name], states.shape[1]))


def _positional_names(outer: nn.Module, core: nn.Module) -> list[str]:
    """A container names its own arguments, unless it passes them all on, as DDP and peft do."""
    parameters = inspect.signature(outer.forward).parameters
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
        parameters = inspect.signature(core.forward).parameters
    return list(parameters)


def _is_sequence_first(model: nn.Module, states: Tensor, mask: Tensor | None) -> bool:
    """Whether `states` is `[frames, batch, dim]`. A model around sequence-first blocks often turns it back."""
    blocks = discover_blocks(model)
    # transformers' models return batch-first states whatever their blocks use.
    if not blocks or hasattr(model, "config") or is_batch_first(model.get_submodule(blocks[-1])):
        return False
    in_blocks = head_input.states_shape
    batch_size = len(mask) if mask is not None else in_blocks[1] if in_blocks is not None else states.shape[1]
    return batch_size == states.shape[1]


def _frames_kept(model: Any, keep: Tensor, frames: int) -> Tensor:
    """Carry a mask over input samples on to the fewer frames that the encoder makes of them."""
    if keep.shape[1] == frames:
        return keep
    lengths = keep.sum(1)
    if hasattr(model, "_get_feat_extract_output_lengths"):
        lengths = model._get_feat_extract_output_lengths(lengths)
    else:
        lengths = torch.ceil(lengths * frames / keep.shape[1])
    return torch.arange(frames, device=keep.device) < lengths[:, None]
