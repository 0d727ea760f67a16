"""Reading the embedding that a model's task head sees."""

import inspect
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..hooks.discovery import discover_blocks, find_head, is_batch_first
from ..hooks.places import HIDDEN_STATE_KEYS, BlockHook, HeadTap, listener
from .controls import controller_of, is_wrapped

# Whether True in the mask marks a real frame or padding.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False, "padding_mask": False}

# The `embed` calls that are using each temporary tap, so that one thread does not take it from under another.
_tap_users: Counter[HeadTap] = Counter()
_tap_lock = threading.Lock()


def embed(model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """Call the model and return `(output, embedding)`.

    The embedding `[batch, dim]` is the tensor that enters the task head or, without a head, the mean of the last
    hidden state over the frames that the call's mask keeps. Gradients flow through it.
    """
    outer, heard = listener.heard, list[Tensor]()
    listener.heard, listener.states_shape = heard, None
    try:
        with _head_tapped(model):
            output = model(*args, **kwargs)
    finally:
        listener.heard = outer
    states = heard[-1] if heard else _last_hidden_state(output)
    embedding = states if states.ndim == 2 else _pooled(model, states, args, kwargs)
    if listener.centred_frames is not None and states.ndim == 3:
        frames, keep = _real_frames(model, states, args, kwargs)
        centred = frames - embedding[:, None]
        listener.centred_frames.append(centred.flatten(0, 1) if keep is None else centred[keep[..., 0]])
    if listener.deviations and states.ndim > 2:
        squares, mean = (_pooled(model, states.float() ** power, args, kwargs) for power in (2, 1))
        embedding = torch.cat([mean, (squares - mean.square()).clamp(min=0).sqrt()], 1)
    if layers := listener.layers:  # taken out, so that a call around this one does not add them again
        means = [_pooled(model, layers.pop(number), args, kwargs, batch_first=True) for number in sorted(layers)]
        embedding = torch.cat([*means, embedding], 1)
    return output, embedding


@contextmanager
def listening_to_frames() -> Iterator[list[Tensor]]:
    """Each `embed` call that pools frames adds them to the list as `[frames, dim]`, less their clip's mean."""
    frames = listener.centred_frames = []
    try:
        yield frames
    finally:
        listener.centred_frames = None


@contextmanager
def listening_to_layers(model: nn.Module) -> Iterator[dict[int, int]]:
    """Make `embed` put every block's time average before the embedding. Yields their widths, by number from 1."""
    widths: dict[int, int] = {}

    def listen(number: int, block: nn.Module, _: Any, output: Any) -> None:
        frames = output if isinstance(output, Tensor) else output[0]
        frames = frames.to_padded_tensor(0.0) if frames.is_nested else frames
        if listener.layers is not None:
            listener.layers[number] = frames.movedim(0 if is_batch_first(block) else 1, 0).flatten(1, -2)
            widths[number] = frames.shape[-1]

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):  # a compiled model would skip the hooks
        for number, path in enumerate(discover_blocks(model), 1):
            hooks.enter_context(model.get_submodule(path).register_forward_hook(partial(listen, number)))
        listener.layers = {}
        try:
            yield widths
        finally:
            listener.layers = None


@contextmanager
def listening_at(block: BlockHook, *, deviations: bool = False) -> Iterator[list[Tensor]]:
    """Make `embed` pool what leaves this gated block. Frames that no `embed` call takes end up in the list.

    With `deviations`, each channel's standard deviation over time follows the means, which doubles the width.
    """
    outer, heard = (listener.block, listener.heard, listener.deviations), list[Tensor]()
    listener.block, listener.heard, listener.deviations = block, heard, deviations
    try:
        yield heard
    finally:
        listener.block, listener.heard, listener.deviations = outer


def frames_are_heard() -> bool:
    """Whether a block's frames are being listened to, which must then hold no padding."""
    return listener.block is not None or listener.layers is not None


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


def _pooled(
    model: nn.Module, states: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], *, batch_first: bool = False
) -> Tensor:
    if states.ndim == 4:  # CLAP's [batch, channels, frequency, time]
        return states.mean((2, 3))
    states, keep = _real_frames(model, states, args, kwargs, batch_first=batch_first)
    return states.mean(1) if keep is None else states.masked_fill(~keep, 0).sum(1) / keep.sum(1).clamp(min=1)


def _real_frames(
    model: nn.Module, states: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any], *, batch_first: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`[batch, frames, dim]`, and `[batch, frames, 1]` that tells real frames from padding, if the call has a mask."""
    outer = getattr(model, "_orig_mod", model)
    core = controller_of(model).model if is_wrapped(model) else outer
    given = dict(zip(_positional_names(outer, core), args, strict=False)) | kwargs
    name = next((name for name in _MASKS if given.get(name) is not None), None)
    if not batch_first and _is_sequence_first(core, states, None if name is None else given[name]):
        states = states.transpose(0, 1)
    if name is None:
        return states, None
    return states, _frames_kept(core, (given[name] != 0) == _MASKS[name], states.shape[1])[..., None]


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
    in_blocks = listener.states_shape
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
