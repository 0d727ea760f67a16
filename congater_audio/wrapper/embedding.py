"""Reading the embedding that a model's task head sees."""

import inspect
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..hooks.discovery import discover_blocks, find_head, is_batch_first, uncompiled
from ..hooks.frames import Frames, mask_among, mask_for_frames
from ..hooks.places import HIDDEN_STATE_KEYS, HeadTap, head_input
from .controls import controller_of, is_wrapped

# How many `embed` calls are using each temporary tap, so that no thread removes it under another.
_tap_users: Counter[HeadTap] = Counter()
_tap_lock = threading.Lock()


def embed(model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """Call the model and return `(output, embedding)`.

    The embedding `[batch, dim]` is the tensor that enters the task head. Without a head, it is the
    mean of the last hidden state over the frames that the call's mask keeps. Gradients flow
    through it.
    """
    output, states = output_and_frames(model, *args, **kwargs)
    if isinstance(states, Frames):
        return output, states.mean()
    return output, states


def output_and_frames(model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor | Frames]:
    """Do what `embed` does, but leave an embedding that has frames unpooled."""
    offers_of_outer_call = head_input.offered
    offers: list[Tensor] = []
    head_input.offered = offers
    head_input.states_shape = None
    try:
        with _head_tapped(model):
            output = model(*args, **kwargs)
    finally:
        head_input.offered = offers_of_outer_call

    states = offers[-1] if offers else _last_hidden_state(output)
    if states.ndim == 2:
        return output, states
    if states.ndim == 4:  # CLAP's [batch, channels, frequency, time]
        return output, states.mean((2, 3))
    return output, frames_of(model, states, args, kwargs)


def core_of(model: nn.Module) -> nn.Module:
    """Return the module that has the gates, or else the model without torch.compile's wrapper."""
    if is_wrapped(model):
        return controller_of(model).model
    return uncompiled(model)


def logits_of(output: Any) -> Tensor | None:
    """Return the logits in a model's output, or None if it has only hidden states."""
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor):
        output = getattr(output, "logits", None)
    return output if isinstance(output, Tensor) else None


def _head_without_tap(model: nn.Module) -> nn.Module | None:
    """Return the model's head if it needs a temporary tap.

    A wrapped model's head has a tap of its own, unless the head was replaced since or belongs to a
    container around the model.
    """
    if is_wrapped(model):
        controller = controller_of(model)
        if controller.tap is not None and controller.head_path is not None:
            head = controller.model.get_submodule(controller.head_path)
            tap_follows_head = controller.tap.hook is not None
            if head is controller.tap.module or tap_follows_head:
                return None
            return head
        if controller.model is model:
            return None
    path = find_head(model, None)
    if path is None:
        return None
    return model.get_submodule(path)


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
    """Return `states` under the mask of the call `model(*args, **kwargs)`, if that has one."""
    core = core_of(model)
    names = _positional_names(uncompiled(model), core)
    mask = mask_among(dict(zip(names, args, strict=False)) | kwargs)
    if not batch_first and _is_sequence_first(core, states, mask):
        states = states.transpose(0, 1)
    if mask is None:
        return Frames(states)
    return Frames(states, mask_for_frames(mask, states.shape[1], core))


def _positional_names(container: nn.Module, core: nn.Module) -> list[str]:
    """A container names its own arguments, unless it passes them all on, as DDP and peft do."""
    parameters = inspect.signature(container.forward).parameters
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values()):
        parameters = inspect.signature(core.forward).parameters
    return list(parameters)


def _is_sequence_first(model: nn.Module, states: Tensor, mask: Tensor | None) -> bool:
    """Say whether `states` is `[frames, batch, dim]`.

    A model around sequence-first blocks often turns their output back, so the batch's size decides.
    """
    if hasattr(model, "config"):  # transformers returns batch-first states whatever its blocks use
        return False
    blocks = discover_blocks(model)
    if not blocks or is_batch_first(model.get_submodule(blocks[-1])):
        return False
    if mask is not None:
        return len(mask) == states.shape[1]
    if head_input.states_shape is not None:
        return head_input.states_shape[1] == states.shape[1]
    return True
