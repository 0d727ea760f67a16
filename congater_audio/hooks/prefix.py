"""Computing what lies below the first gate once, for many passes over the same batch.

This needs no knowledge of the model: a module that finishes before the first gate runs cannot
depend on ω. Its result goes on a tape, and later passes take it from there.
"""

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

from .depths import BlockWatcher
from .override import Override
from .places import BlockHook, EmbeddingHook, GateHook
from .weights import is_gate_key


@dataclass
class Budget:
    """The bytes that some tapes may still record between them."""

    left: float = math.inf


@dataclass(frozen=True)
class _Result:
    """A module's output, with the counters by which torch notes changes in place."""

    output: Any
    versions: list[int]

    @property
    def is_unchanged(self) -> bool:
        return _versions(self.output) == self.versions


def _tensors(nested: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]


def _versions(output: Any) -> list[int]:
    return [tensor._version for tensor in _tensors(output)]


class Tape:
    """The results of the modules that finished before any gate ran, in the order of their calls."""

    def __init__(self, budget: Budget | None = None) -> None:
        self._results: dict[int, _Result] = {}
        self._budget = budget or Budget()
        self.rewind()

    def rewind(self) -> None:
        """Begin another pass over the same batch."""
        self._position = 0
        self._calls_under_way = 0
        self.past_a_gate = False

    @property
    def is_recording(self) -> bool:
        """Whether the next call belongs on the tape. A call inside another one does not."""
        return not self.past_a_gate and not self._calls_under_way

    def call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return this call's result from the tape, or compute and record it."""
        position = self._position
        self._position += 1
        earlier = self._results.get(position)
        if earlier is not None and earlier.is_unchanged:
            return earlier.output
        output = self._compute(forward, args, kwargs)
        if self._budget.left > 0:
            self._results[position] = _Result(output, _versions(output))
            if earlier is None:
                self._budget.left -= sum(tensor.numel() * tensor.itemsize for tensor in _tensors(output))
        return output

    def call_with_gradients(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Compute a call without recording it, since every backward pass needs a graph of its own."""
        self._position += 1
        return self._compute(forward, args, kwargs)

    def _compute(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls_under_way += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._calls_under_way -= 1


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)


def note_independent_pass() -> None:
    """Say that what runs next starts from the input again, and from no gate's result."""
    tape = _tape.get()
    if tape is not None:
        tape.past_a_gate = False


def _through_tape(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tape = _tape.get()
    if tape is None or not tape.is_recording:
        return forward(*args, **kwargs)
    if torch.is_grad_enabled():
        weights = [weight for key, weight in module.named_parameters() if not is_gate_key(key)]
        if any(tensor.requires_grad for tensor in _tensors((args, kwargs, weights))):
            return tape.call_with_gradients(forward, *args, **kwargs)
    return tape.call(forward, *args, **kwargs)


def _noting_the_gate(gated: Callable[..., Tensor], /, *args: Any) -> Tensor:
    tape = _tape.get()
    if tape is not None:
        tape.past_a_gate = True
    return gated(*args)


class _Replayed(Override):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return _through_tape(self.module, self.original, *args, **kwargs)


def _parts_to_replay(module: nn.Module, must_run: set[nn.Module], blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the largest modules that hold none of `must_run`, and no block other than themselves."""
    for child in module.children():
        if child in must_run:
            continue
        inner = set(child.modules()) - {child}
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_container or inner & must_run or inner & blocks:
            yield from _parts_to_replay(child, must_run, blocks)
        else:
            yield child


def _block_overrides(hooks: Sequence[GateHook]) -> list[Override]:
    """Return the innermost override of each block that has gates or is watched for a gate."""
    overrides: dict[nn.Module, Override] = {}
    for hook in hooks:
        if isinstance(hook, BlockHook):
            overrides[hook.module] = hook
    for hook in hooks:
        for watcher in getattr(hook, "watchers", ()):
            if isinstance(watcher, BlockWatcher):
                overrides.setdefault(watcher.module, watcher)
    return list(overrides.values())


@contextmanager
def shared_prefix(
    model: nn.Module, hooks: Sequence[GateHook], tape: Tape | None = None, blocks: Sequence[nn.Module] = ()
) -> Iterator[Tape]:
    """Let the passes after `tape.rewind()` reuse the first pass's work up to the first gate.

    The model must be in eval mode and outside `torch.inference_mode`. It must get the same inputs
    in every pass, and gates that are not among `hooks` must keep their ω. What needs gradients
    is computed in every pass, so training saves only the work of frozen modules.

    Each of `blocks` is replayed on its own, so that a tap on it still sees its output.
    """
    block_overrides = _block_overrides(hooks)
    must_run: set[nn.Module] = {hook.layer for hook in hooks}
    must_run |= {override.module for override in block_overrides}
    must_run |= {hook.tap.module for hook in hooks if isinstance(hook, EmbeddingHook) and hook.tap}
    parts = dict.fromkeys(_parts_to_replay(model, must_run, set(blocks)))  # a shared module comes twice
    replayed: list[Override] = [_Replayed(part) for part in parts]

    tape = tape or Tape()
    tape.rewind()
    token = _tape.set(tape)
    for override in replayed:
        override.install()
    for override in block_overrides:
        vars(override)["original"] = partial(_through_tape, override.module, override.original)
    for hook in hooks:
        vars(hook)["gated"] = partial(_noting_the_gate, hook.gated)
    try:
        yield tape
    finally:
        _tape.reset(token)
        for override in replayed:
            override.remove()
        for override in block_overrides:
            del vars(override)["original"]
        for hook in hooks:
            del vars(hook)["gated"]
