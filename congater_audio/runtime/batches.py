"""Dict batches: the model's inputs, the target, and a code for each domain."""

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
USUAL_TARGETS = ("label", "labels", "target", "targets")
MAX_CODE = 100_000


class TapedBatch(dict[str, Any]):
    """A batch that remembers the frozen model's work below the first gate, so that a runner does it once.

    The model must stay in eval mode. A changed copy, such as `{**batch, key: augmented}`, is an ordinary batch.
    """

    def __init__(self, batch: Batch, budget: Budget | None = None) -> None:
        super().__init__(batch)
        self._budget, self._tape, self._conditions = budget, Tape(budget), None

    def tape_for(self, conditions: Any) -> Tape:
        """`conditions` are whatever else decides that work."""
        if conditions != self._conditions:
            self._tape, self._conditions = Tape(self._budget), conditions
        return self._tape


class Replay(list[TapedBatch]):
    """One process's batches, already on its device, as a loader. Training takes them in a new order each epoch."""


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a stream
        return None


def first_batch(loader: Loader) -> Batch:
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
    """The key of the task's target, or None when there is no task."""
    if target is None:
        return None
    found = [key for key in (USUAL_TARGETS if target == AUTO else [target]) if key in batch]
    if len(found) == 1:
        return found[0]
    if not found and target == AUTO and not needed:
        return None
    raise InputError(
        f"Cannot tell the target among the batch's keys: {', '.join(batch)}. "
        "Name its key with target=, or pass target=None if there are no task labels."
    )


def to_device(batch: Batch, device: torch.device) -> dict[str, Any]:
    # Lengths steer Python code, which would have to wait for them on a GPU. Autograd refuses inference tensors.
    return {
        key: value.to(device, non_blocking=device.type == "cuda", copy=value.is_inference())
        if isinstance(value, Tensor) and key != "lengths"
        else value
        for key, value in batch.items()
    }


def column(batch: Batch, key: str) -> Tensor:
    if key not in batch:
        raise InputError(
            f"A batch has no entry {key!r}; its keys are: {', '.join(batch)}. Add it, with -1 where it is unknown."
        )
    if not isinstance(batch[key], Tensor):
        raise InputError(f"The batch's {key!r} is not a tensor. Number its values from 0, with -1 for unknown.")
    if batch[key].ndim == 0:
        raise InputError(f"The batch's {key!r} is a single number. Batch the clips, as DataLoader(batch_size=32) does.")
    return batch[key]


def holds_codes(batch: Batch, key: str) -> bool:
    return isinstance(cells := batch.get(key), Tensor) and cells.ndim == 1 and not cells.is_floating_point()


def group_codes(batch: Batch, clips: int) -> Tensor:
    """From a number or a name for each clip. All are unknown if the batch has anything else, or nothing."""
    cells = batch.get(GROUP)
    if isinstance(cells, Tensor) and cells.shape == (clips,):
        return cells.cpu().long().clone()
    if isinstance(cells, list | tuple) and len(cells) == clips:
        return torch.tensor([zlib.crc32(str(name).encode(errors="replace")) for name in cells])
    return torch.full((clips,), UNKNOWN)


def domain_codes(batch: Batch, domain: str) -> Tensor:
    codes = column(batch, domain).cpu()
    if codes.ndim != 1 or codes.is_floating_point() or codes.long().min() < UNKNOWN or codes.long().max() >= MAX_CODE:
        raise InputError(
            f"The batch's {domain!r} must hold one whole number a clip, from 0 to {MAX_CODE - 1}, or -1 for unknown."
        )
    return codes.to(torch.long, copy=True)
