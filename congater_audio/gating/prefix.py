"""Computing what lies below the first gate once, for many passes over the same batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .attachment import GatedBlock
from .override import Override


@dataclass(frozen=True)
class _Recorded:
    output: Any
    versions: list[int]


def _versions(output: Any) -> list[int]:
    return [leaf._version for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]


class Tape:
    """The results of the modules that finished before any gate ran, which no ω can change, in order of call."""

    def __init__(self) -> None:
        self._calls: list[_Recorded] = []
        self.rewind()

    def rewind(self) -> None:
        """Begin another pass over the same batch."""
        self._position = 0
        self.past_a_gate = False
        self._depth = 0

    def clear(self) -> None:
        """Begin the first pass over a new batch."""
        self._calls = []
        self.rewind()

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.past_a_gate or self._depth:
            return forward(*args, **kwargs)
        position = self._position
        self._position += 1
        # A result that the model went on to change in place is computed again.
        if position < len(self._calls) and _versions(self._calls[position].output) == self._calls[position].versions:
            return self._calls[position].output
        self._depth += 1
        output = forward(*args, **kwargs)
        self._depth -= 1
        self._calls[position : position + 1] = [_Recorded(output, _versions(output))]
        return output


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


def note_independent_pass() -> None:
    """Say that what runs next starts from the input again, and from no gate's result."""
    if (tape := _tape.get()) is not None:
        tape.past_a_gate = False


class _Replayed(Override):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        tape = _tape.get()
        return self.original(*args, **kwargs) if tape is None else tape.call(self.original, *args, **kwargs)


def _up_to_gate(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tape = _tape.get()
    if tape is None:
        return forward(*args, **kwargs)
    output = tape.call(forward, *args, **kwargs)
    tape.past_a_gate = True
    return output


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
def shared_prefix(model: nn.Module, blocks: list[GatedBlock]) -> Iterator[Tape]:
    """Inside this block, passes after `tape.rewind()` reuse the first pass's work up to the first gate.

    The model must be in eval mode, outside `torch.inference_mode`, and get the same inputs until `tape.clear()`.
    """
    parts = dict.fromkeys(_ungated_parts(model, {block.module for block in blocks}))
    overrides = [_Replayed(part) for part in parts]
    tape = Tape()
    token = _tape.set(tape)
    for override in overrides:
        override.install()
    for block in blocks:
        vars(block)["original"] = partial(_up_to_gate, block.original)
    try:
        yield tape
    finally:
        _tape.reset(token)
        for override in overrides:
            override.remove()
        for block in blocks:
            del vars(block)["original"]
