"""The processor, mixed precision, and several processes."""

import functools
import inspect
import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from accelerate.state import AcceleratorState, PartialState, is_initialized
from accelerate.utils import broadcast, gather, gather_object, reduce, set_seed
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ..errors import InputError
from .batches import Batch, Loader, Replay, Transform, to_device

Precision: TypeAlias = Literal["no", "bf16", "fp16"]
P = ParamSpec("P")
Result = TypeVar("Result")
_HALF_TYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_REPLICATING = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU, DistributedType.MULTI_XPU)


def make_accelerator(**options: Any) -> Accelerator:
    """An Accelerator that also joins CPU processes started by torchrun, which accelerate does only when told."""
    if not is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available():
        options = {"cpu": True, **options}
    return Accelerator(**options)


@contextmanager
def _borrowed(accelerator: Accelerator | None) -> Iterator[Accelerator]:
    """accelerate's settings are global, and ours must not bind the user's next Accelerator. A process group stays."""
    had_state, had_processes = is_initialized(), bool(PartialState._shared_state)
    accelerator = accelerator or make_accelerator()
    alone = accelerator.num_processes == 1
    try:
        yield accelerator
    finally:
        if not had_state:
            AcceleratorState._reset_state(reset_partial_state=alone and not had_processes)


class Hardware:
    """Where a model runs and in what precision, and what its processes exchange."""

    def __init__(self, accelerator: Accelerator | None = None, mixed_precision: Precision | None = None) -> None:
        self.log: Callable[..., None] = accelerator.log if accelerator else lambda *_, **__: None
        with _borrowed(accelerator) as accelerator:
            if accelerator.distributed_type not in _REPLICATING:
                raise InputError(f"{accelerator.distributed_type.value} is not supported. Launch with plain DDP.")
            precision = mixed_precision or accelerator.mixed_precision
            self.device = torch.empty(0, device=accelerator.device).device
            self.processes: int = accelerator.num_processes
            self.rank: int = accelerator.process_index
        if precision not in _HALF_TYPES:
            raise InputError(f"mixed_precision must be one of {', '.join(_HALF_TYPES)}; got {precision!r}.")
        self.half_type, self.is_main = _HALF_TYPES[precision], self.rank == 0

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.half_type is None else torch.autocast(self.device.type, self.half_type)

    def total(self, tensor: Tensor) -> Tensor:
        return tensor if self.processes == 1 else reduce(tensor, "sum")

    def joined(self, tensor: Tensor) -> Tensor:
        """Every process's rows; each must give the same number."""
        return tensor if self.processes == 1 else gather(tensor.contiguous())

    def from_all(self, value: Any) -> list[Any]:
        return [value] if self.processes == 1 else gather_object([value])

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.processes > 1:
            for tensor in tensors:
                tensor.data.copy_(broadcast(tensor.data.contiguous()))

    def share_of(self, loader: Loader, *, equal: bool) -> Loader:
        """This process's batches. With `equal`, a few clips repeat so that all processes get as many."""
        if self.processes == 1 or isinstance(loader, Replay):
            return loader
        if isinstance(loader, DataLoaderShard) or isinstance(getattr(loader, "sampler", None), DistributedSampler):
            raise InputError("This loader is already split between processes. Pass the plain DataLoader.")
        if (rows := _batch_rows(loader)) is None:
            raise InputError("Several processes need a DataLoader over a dataset with a length and an index.")
        return with_batches(loader, BatchSamplerShard(rows, self.processes, self.rank, even_batches=equal))

    def spread(self, loader: Loader, most_clips: int) -> Loader:
        """Batches from all parts of the loader, about `most_clips` over all processes, and the same in every call."""
        _seed(loader, 0)
        if (sampler := _batch_rows(loader)) is not None:
            rows = list(sampler)
            stride = math.ceil(sum(map(len, rows)) / most_clips)
            return with_batches(loader, rows[::stride]) if stride > 1 else loader
        clips = sum(max(len(one) for one in batch.values() if getattr(one, "ndim", 0)) for batch in loader)
        return _Strided(loader, math.ceil(clips / most_clips)) if clips > most_clips else loader

    def batches(self, loader: Loader, seed: int, *, equal: bool, transform: Transform | None = None) -> Iterator[Batch]:
        """One pass whose order and random numbers follow from `seed` alone, which is what makes resuming exact."""
        seed %= 2**31
        _seed(loader, seed)
        if isinstance(loader, Replay):
            yield from random.sample(loader, len(loader))
            return
        for position, batch in enumerate(self.share_of(loader, equal=equal)):
            if position == 0 and self.processes > 1:  # the order is drawn, the same everywhere; the rest may differ
                set_seed(seed + 1 + self.rank)
            moved = to_device(batch, self.device)
            yield moved if transform is None else transform(moved)


@dataclass(frozen=True)
class _Strided:
    loader: Loader
    stride: int

    def __iter__(self) -> Iterator[Batch]:
        return itertools.islice(self.loader, 0, None, self.stride)


def _batch_rows(loader: Loader) -> Any:
    """A stream's batch sampler claims a length, and never ends."""
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    sampler = getattr(loader, "batch_sampler", None)
    return sampler if is_indexed and isinstance(sampler, Sized) else None


def with_batches(loader: Any, batch_sampler: Any) -> Loader:
    """A DataLoader like `loader` in all else."""
    replaced = {"self", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
    options = inspect.signature(DataLoader.__init__).parameters.keys() - replaced
    return DataLoader(batch_sampler=batch_sampler, **{name: getattr(loader, name) for name in options})


def _seed(loader: Loader, seed: int) -> None:
    set_seed(seed)
    for owner in (loader, getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        if (generator := getattr(owner, "generator", None)) is not None:
            generator.manual_seed(seed)


def measuring(function: Callable[P, Result]) -> Callable[P, Result]:
    """For work that only measures a `model`: it goes back to its processor, and inference mode does not bind probes."""

    @functools.wraps(function)
    def measure(*args: P.args, **kwargs: P.kwargs) -> Result:
        model: Any = args[0] if args else kwargs["model"]
        homes = {weight.device for weight in model.parameters()}
        with torch.inference_mode(False):
            try:
                return function(*args, **kwargs)
            finally:
                if len(homes) == 1:
                    model.to(*homes)

    return measure


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Give the caller's random streams back after a pass that seeds them."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
