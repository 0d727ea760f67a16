"""Computing what lies below the first gate once, for many passes over the same batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .override import Override
from .places import BlockHook, EmbeddingHook, GateHook
from .weights import is_gate_key


@dataclass(frozen=True)
class _Recorded:
    output: Any
    versions: list[int]


@dataclass
class Budget:
    """The bytes that some tapes may still record between them."""

    left: float = math.inf


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


def _versions(output: Any) -> list[int]:
    return [tensor._version for tensor in _tensors(output)]


class Tape:
    """The results of the modules that finished before any gate ran, which no ω can change, in order of call."""

    def __init__(self, budget: Budget | None = None) -> None:
        self._calls: dict[int, _Recorded] = {}
        self._budget = budget or Budget()
        self.rewind()

    def rewind(self) -> None:
        """Begin another pass over the same batch."""
        self._position = 0
        self.past_a_gate = False
        self._depth = 0

    def clear(self) -> None:
        """Begin the first pass over a new batch."""
        self._calls = {}
        self.rewind()

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_recording:
            return forward(*args, **kwargs)
        position = self._position
        self._position += 1
        # A result that the model went on to change in place is computed again.
        if (recorded := self._calls.get(position)) and _versions(recorded.output) == recorded.versions:
            return recorded.output
        output = self._unrecorded(forward, args, kwargs)
        if self._budget.left > 0:
            self._calls[position] = _Recorded(output, _versions(output))
            self._budget.left -= 0 if recorded else sum(one.numel() * one.itemsize for one in _tensors(output))
        return output

    def call_with_gradients(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Neither replay nor record: every backward pass needs a graph of its own."""
        self._position += 1
        return self._unrecorded(forward, args, kwargs)

    @property
    def is_recording(self) -> bool:
        return not self.past_a_gate and not self._depth

    def _unrecorded(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth -= 1


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


def note_independent_pass() -> None:
    """Say that what runs next starts from the input again, and from no gate's result."""
    if (tape := _tape.get()) is not None:
        tape.past_a_gate = False


def _taped(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tape = _tape.get()
    if tape is None or not tape.is_recording:
        return forward(*args, **kwargs)
    if torch.is_grad_enabled():
        weights = [weight for key, weight in module.named_parameters() if not is_gate_key(key)]
        if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves((args, kwargs, weights))):
            return tape.call_with_gradients(forward, *args, **kwargs)
    return tape.call(forward, *args, **kwargs)


class _Replayed(Override):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return _taped(self.module, self.original, *args, **kwargs)


def _past_a_gate(gated: Callable[..., Tensor], /, *args: Any) -> Tensor:
    if (tape := _tape.get()) is not None:
        tape.past_a_gate = True
    return gated(*args)


def _ungated_parts(module: nn.Module, gated: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules that hold no gate."""
    for child in module.children():
        if child in gated:
            continue
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or not gated.isdisjoint(child.modules()):
            yield from _ungated_parts(child, gated)
        else:
            yield child


@contextmanager
def shared_prefix(model: nn.Module, hooks: Sequence[GateHook], tape: Tape | None = None) -> Iterator[Tape]:
    """Inside this block, passes after `tape.rewind()` reuse the first pass's work up to the first gate.

    The model must be in eval mode, outside `torch.inference_mode`, and get the same inputs until `tape.clear()`.
    Gates that are not among `hooks` must keep their ω as long.
    What needs gradients is computed in every pass, so training saves only the work of frozen modules.
    """
    blocks = [hook for hook in hooks if isinstance(hook, BlockHook)]
    heads = [hook.tap.module for hook in hooks if isinstance(hook, EmbeddingHook) and hook.tap is not None]
    gated = {*heads, *(hook.layer for hook in hooks), *(block.module for block in blocks)}
    overrides = [_Replayed(part) for part in dict.fromkeys(_ungated_parts(model, gated))]
    tape = tape or Tape()
    tape.rewind()
    token = _tape.set(tape)
    for override in overrides:
        override.install()
    for block in blocks:
        vars(block)["original"] = partial(_taped, block.module, block.original)
    for hook in hooks:
        vars(hook)["gated"] = partial(_past_a_gate, hook.gated)
    try:
        yield tape
    finally:
        _tape.reset(token)
        for override in overrides:
            override.remove()
        for block in blocks:
            del vars(block)["original"]
        for hook in hooks:
            del vars(hook)["gated"]
