"""The processor, mixed precision, and several processes."""

import functools
import inspect
import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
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
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Key = TypeVar("Key")

_HALF_TYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# The ways to launch in which every process holds the whole model.
_REPLICATING = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU, DistributedType.MULTI_XPU)
_SEED_LIMIT = 2**31  # NumPy takes seeds below 2**32, and each process adds its rank


def make_accelerator(**options: Any) -> Accelerator:
    """Return an Accelerator that also joins CPU processes started by torchrun.

    accelerate itself does that only when it is told to use the CPU.
    """
    has_several_processes = int(os.environ.get("WORLD_SIZE", "1")) > 1
    if has_several_processes and not is_initialized() and not torch.accelerator.is_available():
        options.setdefault("cpu", True)
    return Accelerator(**options)


@contextmanager
def _borrowed(accelerator: Accelerator | None) -> Iterator[Accelerator]:
    """Yield the user's Accelerator, or a new one whose global settings are undone afterwards.

    Ours would otherwise bind the user's next Accelerator. A group of processes stays.
    """
    had_settings = is_initialized()
    had_processes = bool(PartialState._shared_state)
    accelerator = accelerator or make_accelerator()
    is_alone = accelerator.num_processes == 1
    try:
        yield accelerator
    finally:
        if not had_settings:
            AcceleratorState._reset_state(reset_partial_state=is_alone and not had_processes)


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class Hardware:
    """Where a model runs and in what precision, and what its processes exchange."""

    def __init__(self, accelerator: Accelerator | None = None, mixed_precision: Precision | None = None) -> None:
        self.log: Callable[..., None] = accelerator.log if accelerator else _log_nothing
        """Sends figures to the trackers of the user's Accelerator."""
        with _borrowed(accelerator) as accelerator:
            if accelerator.distributed_type not in _REPLICATING:
                raise InputError(f"{accelerator.distributed_type.value} is not supported. Launch with plain DDP.")
            precision = mixed_precision or accelerator.mixed_precision
            self.device = torch.empty(0, device=accelerator.device).device  # "cuda" gains its index
            self.processes: int = accelerator.num_processes
            self.rank: int = accelerator.process_index
        if precision not in _HALF_TYPES:
            raise InputError(f"mixed_precision must be one of {', '.join(_HALF_TYPES)}; got {precision!r}.")
        self.half_type = _HALF_TYPES[precision]
        self.is_main = self.rank == 0

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context in which a model runs in the chosen precision."""
        if self.half_type is None:
            return nullcontext()
        return torch.autocast(self.device.type, self.half_type)

    def total(self, tensor: Tensor) -> Tensor:
        """Add up a tensor that every process has on its device."""
        if self.processes == 1:
            return tensor
        return reduce(tensor, "sum")

    def summed(self, sums: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
        """Add up the processes' CPU tensors, key by key. A process that had no clips may lack keys."""
        totals: dict[Key, Tensor] = {}
        for share in self.from_all(dict(sums)):
            for key, tensor in share.items():
                totals[key] = totals.get(key, 0) + tensor
        return totals

    def joined(self, tensor: Tensor) -> Tensor:
        """Return the rows of all processes. Each must give the same number of rows."""
        if self.processes == 1:
            return tensor
        return gather(tensor.contiguous())

    def from_all(self, value: Any) -> list[Any]:
        """Return each process's `value`, in the order of their ranks."""
        if self.processes == 1:
            return [value]
        return gather_object([value])

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with the main process's values."""
        if self.processes > 1:
            for tensor in tensors:
                tensor.data.copy_(broadcast(tensor.data.contiguous()))

    def share_of(self, loader: Loader, *, equal: bool) -> Loader:
        """Return this process's batches. With `equal`, a few clips repeat so that all get as many."""
        if self.processes == 1 or isinstance(loader, Replay):
            return loader
        if isinstance(loader, DataLoaderShard) or isinstance(getattr(loader, "sampler", None), DistributedSampler):
            raise InputError("This loader is already split between processes. Pass the plain DataLoader.")
        sampler = _batch_sampler(loader)
        if sampler is None:
            raise InputError("Several processes need a DataLoader over a dataset with a length and an index.")
        return with_batches(loader, BatchSamplerShard(sampler, self.processes, self.rank, even_batches=equal))

    def spread(self, loader: Loader, most_clips: int) -> Loader:
        """Return batches from all parts of the loader.

        They hold about `most_clips` clips over all processes, and are the same in every call.
        """
        _seed(loader, 0)
        sampler = _batch_sampler(loader)
        if sampler is None:
            clip_count = sum(_clips_in(batch) for batch in loader)
            stride = math.ceil(clip_count / most_clips)
            return _Strided(loader, stride) if stride > 1 else loader
        rows_of_batches = list(sampler)
        clip_count = sum(len(rows) for rows in rows_of_batches)
        stride = math.ceil(clip_count / most_clips)
        return with_batches(loader, rows_of_batches[::stride]) if stride > 1 else loader

    def batches(self, loader: Loader, seed: int, *, equal: bool, transform: Transform | None = None) -> Iterator[Batch]:
        """Yield this process's batches on its device, for one pass.

        The order and the random numbers follow from `seed` alone, which makes resuming exact.
        """
        seed %= _SEED_LIMIT
        _seed(loader, seed)
        if isinstance(loader, Replay):
            yield from random.sample(loader, len(loader))
            return
        for position, batch in enumerate(self.share_of(loader, equal=equal)):
            if position == 0 and self.processes > 1:
                # All processes have now drawn the same order. Their crops and dropout should differ.
                set_seed(seed + 1 + self.rank)
            moved = to_device(batch, self.device)
            yield moved if transform is None else transform(moved)


@dataclass(frozen=True)
class _Strided:
    """Every `stride`-th batch of a loader that has no index."""

    loader: Loader
    stride: int

    def __iter__(self) -> Iterator[Batch]:
        return itertools.islice(self.loader, 0, None, self.stride)


def _clips_in(batch: Batch) -> int:
    return max(len(value) for value in batch.values() if getattr(value, "ndim", 0))


def _batch_sampler(loader: Loader) -> Any:
    """Return the sampler that lists each batch's rows, or None if the loader cannot be indexed."""
    if not isinstance(loader, DataLoader):
        return None
    if isinstance(loader.dataset, IterableDataset):  # its batch sampler claims a length, and never ends
        return None
    return loader.batch_sampler if isinstance(loader.batch_sampler, Sized) else None


def with_batches(loader: Any, batch_sampler: Any) -> Loader:
    """Return a DataLoader that has other batches than `loader`, and is like it in all else."""
    replaced = {"self", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last"}
    kept = inspect.signature(DataLoader.__init__).parameters.keys() - replaced
    options = {name: getattr(loader, name) for name in kept}
    return DataLoader(batch_sampler=batch_sampler, **options)


def _seed(loader: Loader, seed: int) -> None:
    """Seed the global random numbers, and any generator that the loader or its sampler owns."""
    set_seed(seed)
    batch_sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(batch_sampler, "sampler", None)
    for owner in (loader, sampler):
        generator = getattr(owner, "generator", None)
        if generator is not None:
            generator.manual_seed(seed)


def measuring(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function that only measures its first argument, `model`.

    The model goes back to its device afterwards. A caller's inference mode is lifted, since probes
    need gradients.
    """

    @functools.wraps(function)
    def measure(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        model: Any = args[0] if args else kwargs["model"]
        devices = {weight.device for weight in model.parameters()}
        with torch.inference_mode(False):
            try:
                return function(*args, **kwargs)
            finally:
                if len(devices) == 1:
                    model.to(*devices)

    return measure


@contextmanager
def solving_on_cpu() -> Iterator[None]:
    """Make new tensors on the CPU, whatever torch's default device is. Solvers need its float64."""
    with torch.device("cpu"):
        yield


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Give the caller's random streams back after a pass that seeds them."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
