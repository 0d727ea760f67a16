"""Optimiser steps that survive a non-finite loss and keep several processes in agreement."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import TrainingError
from ..runtime.hardware import Hardware

NO_GRADIENT = (
    "No gradient reaches the weights in training. Turn off reentrant gradient checkpointing "
    "(use_reentrant=False), and check that the model does not run under torch.no_grad."
)


def adamw(parameters: Iterable[nn.Parameter], lr: float, weight_decay: float, **options: Any) -> torch.optim.AdamW:
    """Make a fused AdamW that remembers `lr` as its peak rate, for `set_rate`."""
    group = {"params": parameters, "peak_lr": lr}
    return torch.optim.AdamW([group], lr, weight_decay=weight_decay, fused=True, **options)


def set_rate(optimizer: torch.optim.Optimizer, share: float) -> None:
    """Set the learning rate to a share of its peak."""
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * share


def parameters_of(*optimizers: torch.optim.Optimizer) -> list[nn.Parameter]:
    """List the parameters that the optimisers change, in their order."""
    parameters = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters += group["params"]
    return parameters


def load_weights(weights: Sequence[nn.Parameter], vector: Tensor) -> None:
    """Copy a flat vector into the weights. torch's `vector_to_parameters` would make them all views of it."""
    parts = vector.split([weight.numel() for weight in weights])
    for weight, part in zip(weights, parts, strict=True):
        weight.data.copy_(part.view_as(weight))


class Updater:
    """Takes optimiser steps without waiting for a CUDA device, and keeps all processes' weights equal.

    Gradients are averaged here and not by DistributedDataParallel. Each step reaches other parameters, some of them
    outside the model, and DDP answers that with an error or with ranks that drift apart. The model also stays
    unwrapped, so its `forward` is the user's own afterwards.
    """

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.device = hardware.device
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=hardware.half_type == torch.float16)
        self._diverged = torch.zeros((), device=self.device)  # a tensor, since reading a number would wait

    def update(self, loss: Tensor, *optimizers: torch.optim.Optimizer, clip: float | None = None) -> set[nn.Parameter]:
        """Take one step of each optimiser on `loss`, and return the weights that it reached in this process.

        `clip` is the largest norm of all gradients together. After a non-finite loss or gradient, no weight changes
        any more.
        """
        if not loss.requires_grad:
            raise TrainingError(NO_GRADIENT)
        parameters = parameters_of(*optimizers)
        self.scaler.scale(loss).backward()
        reached = {weight for weight in parameters if weight.grad is not None}
        self._average_gradients(parameters)
        stepping = [optimizer for optimizer in optimizers if _has_gradients(optimizer)]
        for optimizer in stepping:
            self.scaler.unscale_(optimizer)
        norm = nn.utils.get_total_norm([weight.grad for weight in parameters if weight.grad is not None])
        if clip is not None:
            nn.utils.clip_grads_with_norm_(parameters, clip, norm)
        overflowed = ~norm.isfinite().to(self.device)
        self._note_divergence(loss, overflowed)
        skip = torch.maximum(self._diverged, overflowed)
        for optimizer in stepping:
            self._step_unless(skip, optimizer)
        self.scaler.update()
        return reached

    def has_diverged(self) -> bool:
        """Tell whether any process has met a non-finite loss or gradient. This waits for the device."""
        return bool(self._diverged)

    def _note_divergence(self, loss: Tensor, overflowed: Tensor) -> None:
        failed = ~loss.detach().isfinite()
        # In float16 an overflowing gradient is routine: the step is skipped and the scale lowered.
        if not self.scaler.is_enabled():
            failed = failed | overflowed
        failed_anywhere = self.hardware.total(failed.float()).clamp(max=1)
        self._diverged = torch.maximum(self._diverged, failed_anywhere)

    def _step_unless(self, skip: Tensor, optimizer: torch.optim.Optimizer) -> None:
        # A fused optimiser skips the step by itself when `found_inf` is 1, except on Apple's GPU.
        if self.device.type in ("cpu", "cuda"):
            vars(optimizer)["found_inf"] = skip
            optimizer.step()
        elif not skip:
            optimizer.step()
        optimizer.zero_grad()

    def _average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        if self.hardware.processes == 1:
            return
        # LayerDrop can leave a parameter without a gradient in one process only.
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        flat_mean = self.hardware.total(flat) / self.hardware.processes
        means = flat_mean.split([weight.numel() for weight in parameters])
        for weight, mean in zip(parameters, means, strict=True):
            # A fused optimiser needs the gradient in the weight's own memory layout.
            weight.grad = torch.empty_like(weight).copy_(mean.view(weight.shape))


def _has_gradients(optimizer: torch.optim.Optimizer) -> bool:
    return any(weight.grad is not None for weight in parameters_of(optimizer))
