"""Where and how updates run: the device, mixed precision, and several processes."""

import os
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from accelerate.state import is_initialized
from accelerate.utils import broadcast, gather_object, set_seed
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from ..errors import InputError, TrainingError
from .batches import Batch, Loader

Precision: TypeAlias = Literal["no", "bf16", "fp16"]
_HALF_TYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
NO_GRADIENT = (
    "No gradient reaches the weights in training. Turn off reentrant gradient checkpointing "
    "(use_reentrant=False), and check that the model does not run under torch.no_grad."
)
_REPLICATING = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU, DistributedType.MULTI_XPU)


def make_accelerator(**options: Any) -> Accelerator:
    """An Accelerator that also joins CPU processes started by torchrun, which accelerate does only when told."""
    if not is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available():
        options = {"cpu": True, **options}
    return Accelerator(**options)


def adamw(parameters: Iterable[nn.Parameter], lr: float, weight_decay: float, **options: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(
        [{"params": parameters, "peak_lr": lr}], lr, weight_decay=weight_decay, fused=True, **options
    )


def set_rate(optimizer: torch.optim.Optimizer, share: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * share


def parameters_of(*optimizers: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


class Engine:
    """Takes optimiser steps without waiting for the device, and keeps all processes' weights equal.

    Gradients are averaged here and not by DistributedDataParallel. Each step reaches other parameters, some of them
    outside the model, and DDP answers that with an error or with ranks that drift apart. The model also stays
    unwrapped, so its `forward` is the user's own afterwards.
    """

    def __init__(self, accelerator: Accelerator | None = None, mixed_precision: Precision | None = None) -> None:
        self.accelerator = accelerator or make_accelerator()
        if self.accelerator.distributed_type not in _REPLICATING:
            raise InputError(f"{self.accelerator.distributed_type.value} is not supported. Launch with plain DDP.")
        precision = mixed_precision or self.accelerator.mixed_precision
        if precision not in _HALF_TYPES:
            raise InputError(f"mixed_precision must be one of {', '.join(_HALF_TYPES)}; got {precision!r}.")
        self.half_type = _HALF_TYPES[precision]
        self.device = torch.empty(0, device=self.accelerator.device).device
        self.processes: int = self.accelerator.num_processes
        self.is_main: bool = self.accelerator.is_main_process
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        self._diverged = torch.zeros((), device=self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.half_type is None else torch.autocast(self.device.type, self.half_type)

    def update(self, loss: Tensor, *optimizers: torch.optim.Optimizer, clip: float | None = None) -> set[nn.Parameter]:
        """One step of each optimiser on `loss`. Returns the weights that this process had a gradient for.

        After a non-finite loss or gradient no weight changes any more.
        """
        parameters = parameters_of(*optimizers)
        if not loss.requires_grad:
            raise TrainingError(NO_GRADIENT)
        self.scaler.scale(loss).backward()
        reached = {weight for weight in parameters if weight.grad is not None}
        self._average_gradients(parameters)
        stepping = [one for one in optimizers if any(weight.grad is not None for weight in parameters_of(one))]
        for optimizer in stepping:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.get_total_norm([weight.grad for weight in parameters if weight.grad is not None])
        if clip is not None:
            nn.utils.clip_grads_with_norm_(parameters, clip, norm)
        overflowed = ~norm.isfinite().to(self.device)
        # In float16 an overflowing gradient is routine: the step is skipped and the scale lowered.
        failed = ~loss.detach().isfinite() | (overflowed & (not self.scaler.is_enabled()))
        self._diverged = torch.maximum(self._diverged, self.total(failed.float()).clamp(max=1))
        for optimizer in stepping:
            vars(optimizer)["found_inf"] = torch.maximum(self._diverged, overflowed)  # fused optimisers then skip
            optimizer.step()
            optimizer.zero_grad()
        self.scaler.update()
        return reached

    def has_diverged(self) -> bool:
        return bool(self._diverged)

    def _average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        if self.processes == 1:
            return
        # LayerDrop can leave a parameter without a gradient on one rank only.
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters]
        flat = self.total(torch.cat([gradient.flatten() for gradient in gradients])) / self.processes
        for weight, mean in zip(parameters, flat.split([weight.numel() for weight in parameters]), strict=True):
            weight.grad = torch.empty_like(weight).copy_(mean.view(weight.shape))

    def total(self, tensor: Tensor) -> Tensor:
        return tensor if self.processes == 1 else self.accelerator.reduce(tensor, "sum")

    def joined(self, tensor: Tensor) -> Tensor:
        """Every process's rows; each must give the same number."""
        return tensor if self.processes == 1 else self.accelerator.gather(tensor.contiguous())

    def from_all(self, value: Any) -> list[Any]:
        return [value] if self.processes == 1 else gather_object([value])

    def copy_from_main(self, tensors: Iterable[Tensor]) -> None:
        if self.processes > 1:
            for tensor in tensors:
                tensor.data.copy_(broadcast(tensor.data.contiguous()))

    def share_of(self, loader: Loader, *, equal: bool) -> Loader:
        """This process's batches. With `equal`, a few clips repeat so that all processes get as many."""
        if self.processes == 1:
            return loader
        if isinstance(loader, DataLoaderShard) or isinstance(getattr(loader, "sampler", None), DistributedSampler):
            raise InputError("This loader is already split between processes. Pass the plain DataLoader.")
        if not isinstance(loader, DataLoader) or not isinstance(loader.batch_sampler, Sized):
            raise InputError("Several processes need a DataLoader over a dataset with a length.")
        shard = BatchSamplerShard(
            loader.batch_sampler, self.processes, self.accelerator.process_index, even_batches=equal
        )
        options = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "prefetch_factor", "generator")
        return DataLoader(loader.dataset, batch_sampler=shard, **{name: getattr(loader, name) for name in options})

    def batches(self, loader: Loader, seed: int, *, equal: bool) -> Iterator[Batch]:
        """One pass whose order and random numbers follow from `seed` alone, which is what makes resuming exact."""
        seed %= 2**31
        set_seed(seed)
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        for owner in (loader, sampler):
            if (generator := getattr(owner, "generator", None)) is not None:
                generator.manual_seed(seed)
        for position, batch in enumerate(self.share_of(loader, equal=equal)):
            if position == 0 and self.processes > 1:  # the order is drawn, the same everywhere; the rest may differ
                set_seed(seed + 1 + self.accelerator.process_index)
            yield batch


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
