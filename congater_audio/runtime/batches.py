"""Dict batches, which hold the model's inputs, the target, and a code for each domain."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..errors import InputError
from ..hooks.prefix import Budget, Tape
from ..labels import UNKNOWN
from ..tasks.choice import AUTO

Batch: TypeAlias = Mapping[str, Any]
Loader: TypeAlias = Iterable[Batch]
Transform: TypeAlias = Callable[[dict[str, Any]], Batch]

GROUP = "group"
"""The key that tells which clips share a source, and so must stay in one fold."""
USUAL_TARGETS = ("label", "labels", "target", "targets")
MAX_CODE = 100_000
"""Counts and adversaries have an entry for every code up to the highest, so raw ids are refused."""


class TapedBatch(dict[str, Any]):
    """A batch that remembers the frozen model's work below the first gate, so that it is done once.

    The model must stay in eval mode. A changed copy, such as `{**batch, key: augmented}`, is an
    ordinary batch again.
    """

    def __init__(self, batch: Batch, budget: Budget | None = None) -> None:
        super().__init__(batch)
        self._budget = budget
        self._tape = Tape(budget)
        self._conditions = None

    def tape_for(self, conditions: Any) -> Tape:
        """Return the tape. It is blank if it was recorded under other `conditions`."""
        if conditions != self._conditions:
            self._tape = Tape(self._budget)
            self._conditions = conditions
        return self._tape


class Replay(list[TapedBatch]):
    """One process's batches, already on its device. Each epoch takes them in a new order."""


def length_of(loader: Any) -> int | None:
    """Return the length of a loader or dataset, or None for a stream."""
    try:
        return len(loader)
    except TypeError:
        return None


def first_batch(loader: Loader) -> Batch:
    """Return the loader's first batch, having made sure that it is a dict and can be read again."""
    if isinstance(loader, Iterator):
        raise InputError("The loader is an iterator, which can be read only once. Pass a DataLoader or a list.")
    batch = next(iter(loader), None)
    if batch is None:
        raise InputError("The loader gives no batches. Check its dataset, and drop_last.")
    if not isinstance(batch, Mapping):
        raise InputError(
            f"Batches must be dicts, not {type(batch).__name__}s. Have the dataset return the model's inputs, "
            'the target and each domain by name, as in {"input_values": x, "label": 3, "device": 0}.'
        )
    return batch


def find_target(batch: Batch, target: str | None, *, needed: bool) -> str | None:
    """Return the key of the task's target, or None when there is no task.

    If `target` is AUTO, the batch must have one of the usual keys. It may have none unless `needed`.
    """
    if target is None:
        return None
    candidates = USUAL_TARGETS if target == AUTO else (target,)
    present = [key for key in candidates if key in batch]
    if len(present) == 1:
        return present[0]
    if not present and target == AUTO and not needed:
        return None
    raise InputError(
        f"Cannot tell the target among the batch's keys: {', '.join(batch)}. "
        "Name its key with target=, or pass target=None if there are no task labels."
    )


def to_device(batch: Batch, device: torch.device) -> dict[str, Any]:
    """Return the batch with its tensors on `device`.

    "lengths" stays where it is. It steers Python code, which would otherwise wait for the GPU.
    """
    moved = dict(batch)
    for key, value in batch.items():
        if isinstance(value, Tensor) and key != "lengths":
            needs_copy = value.is_inference()  # autograd refuses inference tensors
            moved[key] = value.to(device, non_blocking=device.type == "cuda", copy=needs_copy)
    return moved


def column(batch: Batch, key: str) -> Tensor:
    """Return the batch's entry `key`, having made sure that it is a tensor with a row for each clip."""
    if key not in batch:
        raise InputError(
            f"A batch has no entry {key!r}; its keys are: {', '.join(batch)}. Add it, with -1 where it is unknown."
        )
    cells = batch[key]
    if not isinstance(cells, Tensor):
        raise InputError(f"The batch's {key!r} is not a tensor. Number its values from 0, with -1 for unknown.")
    if cells.ndim == 0:
        raise InputError(f"The batch's {key!r} is a single number. Batch the clips, as DataLoader(batch_size=32) does.")
    return cells


def holds_codes(batch: Batch, key: str) -> bool:
    """Say whether the batch has an entry `key` with one whole number for each clip."""
    cells = batch.get(key)
    return isinstance(cells, Tensor) and cells.ndim == 1 and not cells.is_floating_point()


def domain_codes(batch: Batch, domain: str) -> Tensor:
    """Return a copy of the domain's codes on the CPU, having checked their range."""
    codes = column(batch, domain).cpu().to(torch.long, copy=True)
    if not holds_codes(batch, domain) or codes.min() < UNKNOWN or codes.max() >= MAX_CODE:
        raise InputError(
            f"The batch's {domain!r} must hold one whole number a clip, from 0 to {MAX_CODE - 1}, or -1 for unknown."
        )
    return codes


def group_codes(batch: Batch, clips: int) -> Tensor:
    """Return a code for each clip's group, which the batch gives as a number or a name.

    If the batch has no such entry, all groups are unknown.
    """
    cells = batch.get(GROUP)
    if isinstance(cells, Tensor) and cells.shape == (clips,):
        return cells.cpu().long().clone()
    if isinstance(cells, list | tuple) and len(cells) == clips:
        # Unlike `hash`, a checksum is the same in every process.
        return torch.tensor([zlib.crc32(str(name).encode(errors="replace")) for name in cells])
    return torch.full((clips,), UNKNOWN)
