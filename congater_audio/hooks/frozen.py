"""Keeping each clip's outputs of the frozen blocks, so that later passes over the clips skip them.

A clip is recognised by the bytes that enter the blocks. So this serves any loader, and a clip that was cropped or
augmented anew is simply computed. It is for the CPU only: on a GPU, fetching the bytes costs what the blocks do.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .discovery import discover_blocks, is_batch_first
from .override import Override
from .places import BlockHook

BUDGET_BYTES = 2**31

_keeping: ContextVar[bool] = ContextVar("keeping", default=False)


@dataclass
class _Budget:
    bytes_left: int


class _Stretch:
    """Blocks in a row. The first gives the last one's output, and the others hand it on."""

    def __init__(self, blocks: Sequence[Override], gated: BlockHook, budget: _Budget, *, above_a_gate: bool) -> None:
        self.blocks, self.dial, self.budget, self.above_a_gate = blocks, gated.dial, budget, above_a_gate
        self.forwards = [one.previous or MethodType(type(one.module).forward, one.module) for one in blocks]
        self.outputs: dict[bytes, Tensor] = {}
        self.result: Tensor | None = None

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = [block.previous for block in self.blocks]
        for block, forward in zip(self.blocks, self.forwards, strict=True):
            block.previous = self.first if block is self.blocks[0] else partial(self.later, forward)
        try:
            yield
        finally:
            for block, previous in zip(self.blocks, before, strict=True):
                block.previous = previous
            self.outputs, self.result = {}, None

    def first(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        masks = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor | tuple | list)]
        gates_are_on = bool(self.dial.turned_on())
        if (gates_are_on and self.above_a_gate) or not self._can_tell_clips_apart(x, masks):
            return self.forwards[0](x, *args, **kwargs)
        keys = [_key(rows) for rows in zip(x, *masks, strict=True)]
        found = {key: self.outputs[key] for key in keys if key in self.outputs}
        if new := [row for row, key in enumerate(keys) if key not in found]:
            computed = self._compute(new, x, args, kwargs)
            found |= {keys[row]: output for row, output in zip(new, computed, strict=True)}
            # Every clean clip is run at ω = 0 first, so one that is new with gates on was augmented.
            if not gates_are_on and computed.nbytes <= self.budget.bytes_left:
                self.budget.bytes_left -= computed.nbytes
                self.outputs |= found
        self.result = torch.stack([found[key] for key in keys])
        return self.result

    def later(self, forward: Callable[..., Any], x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return x if x is self.result else forward(x, *args, **kwargs)

    def _can_tell_clips_apart(self, x: Tensor, masks: list[Any]) -> bool:
        """Of the other arguments, only masks, `[batch, heads, queries, keys]`, surely have a row for each clip."""
        if x.device.type != "cpu" or x.is_nested or x.requires_grad or self.blocks[0].module.training:
            return False
        return all(isinstance(mask, Tensor) and mask.ndim == 4 and len(mask) == len(x) for mask in masks)

    @torch.no_grad()
    def _compute(self, rows: list[int], x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        def part(value: Any) -> Any:
            return value[rows] if isinstance(value, Tensor) else value

        x, args, kwargs = x[rows], tuple(map(part, args)), {name: part(value) for name, value in kwargs.items()}
        for forward in self.forwards:
            x = forward(x, *args, **kwargs)
        return x


def _key(rows: Sequence[Tensor]) -> bytes:
    precision = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    digest = hashlib.sha256(repr((precision, [(row.shape, row.dtype) for row in rows])).encode())
    for row in rows:
        digest.update(row.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


class _Ungated(Override):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)


@contextmanager
def _stretches(model: nn.Module, gated: Sequence[BlockHook]) -> Iterator[None]:
    """One up to the first gate, which serves every ω, and one from there to the last gate, which serves ω = 0."""
    blocks, hooks = [model.get_submodule(path) for path in discover_blocks(model)], {one.module: one for one in gated}
    # A gate that reads its block's input needs the real one.
    split, end = blocks.index(gated[0].module) + (gated[0].reads == "output"), blocks.index(gated[-1].module) + 1
    alike = itertools.takewhile(lambda block: type(block) is type(blocks[0]) and is_batch_first(block), blocks[:end])
    overrides: list[Override] = [hooks.get(block) or _Ungated(block) for block in alike]
    budget = _Budget(BUDGET_BYTES)
    with ExitStack() as stack:
        for override in overrides:
            if isinstance(override, _Ungated):
                override.install()
                stack.callback(override.remove)
        for stretch, above_a_gate in ((overrides[:split], False), (overrides[split:], True)):
            if stretch:
                stack.enter_context(_Stretch(stretch, gated[0], budget, above_a_gate=above_a_gate).installed())
        yield


@contextmanager
def frozen_outputs_kept(model: nn.Module, gated: Sequence[BlockHook], trial: Callable[[], Tensor]) -> Iterator[None]:
    """The blocks' weights must not change meanwhile, gates aside.

    `trial` runs the model at ω = 0. Nothing is kept unless it gives the same with the blocks skipped, which it does not
    for a model that works between its blocks, reads each one's output, or has them return more than a tensor.
    """
    with ExitStack() as stack:
        if not _keeping.get():
            stack.callback(_keeping.reset, _keeping.set(True))
            if _blocks_can_be_skipped(model, gated, trial):
                stack.enter_context(_stretches(model, gated))
        yield


@torch.no_grad()
def _blocks_can_be_skipped(model: nn.Module, gated: Sequence[BlockHook], trial: Callable[[], Tensor]) -> bool:
    if any(weight.device.type != "cpu" for weight in model.parameters()):
        return False
    expected = trial()
    try:
        with torch.compiler.set_stance("force_eager"), _stretches(model, gated):
            return torch.allclose(trial(), expected, rtol=1e-4, atol=1e-6)
    except Exception:  # whatever a model of another build raises; it has just run without this
        return False
