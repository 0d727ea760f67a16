"""Reading the embedding that a model's task head sees."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from .attachment import HeadTap, listener
from .attachment import offer_embedding as offer_embedding
from .controls import controller_of, is_wrapped
from .discovery import discover_blocks, find_head, is_batch_first
from .override import installed_override

# Whether True in the mask marks a real frame or padding.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False, "padding_mask": False}


def embed(model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensor]:
    """Call the model and return `(output, embedding)`.

    The embedding `[batch, dim]` is the tensor that enters the task head or, without a head, the mean of the last
    hidden state over the frames that the call's mask keeps. Gradients flow through it.
    """
    outer, heard = listener.heard, list[Tensor]()
    listener.heard = heard
    try:
        with _head_tapped(model):
            output = model(*args, **kwargs)
    finally:
        listener.heard = outer
    states = heard[-1] if heard else _last_hidden_state(output)
    return output, states if states.ndim == 2 else _pooled(model, states, args, kwargs)


def logits_of(output: Any) -> Tensor | None:
    """The logits in a model's output, or None if it has only hidden states."""
    if isinstance(output, Mapping):
        return output.get("logits")
    if isinstance(output, tuple | list):
        output = output[0]
    logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    return logits if isinstance(logits, Tensor) else None


@contextmanager
def _head_tapped(model: nn.Module) -> Iterator[None]:
    """A wrapped model has its tap already, unless its head was replaced since; others get one for this call."""
    head = None
    if is_wrapped(model):
        controller = controller_of(model)
        if controller.tap is not None and controller.head_path is not None:
            head = controller.model.get_submodule(controller.head_path)
            head = None if head is controller.tap.module else head
    elif (path := find_head(model, None)) is not None:
        head = model.get_submodule(path)
    if head is None or isinstance(installed_override(head), HeadTap):
        yield
        return
    tap = HeadTap(head)
    tap.install()
    try:
        yield
    finally:
        tap.remove()


def _last_hidden_state(output: Any) -> Tensor:
    if isinstance(output, Mapping):
        output = output.get("last_hidden_state", output.get("encoder_last_hidden_state"))
    elif isinstance(output, tuple | list):
        output = output[0]
    if not isinstance(output, Tensor) or not 2 <= output.ndim <= 4:
        raise InputError(
            "No task head ran, and the output holds no hidden state to pool. Name the head with "
            "wrap_transformer(..., head=...), or give fit and sweep a forward= that returns (logits, embedding)."
        )
    return output


def _pooled(model: nn.Module, states: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if states.ndim == 4:  # CLAP's [batch, channels, frequency, time]
        return states.mean((2, 3))
    core = controller_of(model).model if is_wrapped(model) else model
    blocks = discover_blocks(core)
    # transformers' models return batch-first states whatever their blocks use.
    if blocks and not hasattr(core, "config") and not is_batch_first(core.get_submodule(blocks[-1])):
        batch_size = _input_batch_size(core, args, kwargs)
        states = states if batch_size == states.shape[0] != states.shape[1] else states.transpose(0, 1)
    given = dict(zip(inspect.signature(core.forward).parameters, args, strict=False)) | kwargs
    name = next((name for name in _MASKS if given.get(name) is not None), None)
    if name is None:
        return states.mean(1)
    keep = _frames_kept(core, (given[name] != 0) == _MASKS[name], states.shape[1])[..., None]
    return states.masked_fill(~keep, 0).sum(1) / keep.sum(1).clamp(min=1)


def _input_batch_size(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """A model around sequence-first blocks often takes and returns batch-first tensors; a bare encoder never does."""
    if isinstance(model, nn.TransformerEncoder):
        return None
    first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return first.shape[0] if first.ndim == 2 else None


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
