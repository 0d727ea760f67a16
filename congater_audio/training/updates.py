"""Optimiser steps."""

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
    return torch.optim.AdamW(
        [{"params": parameters, "peak_lr": lr}], lr, weight_decay=weight_decay, fused=True, **options
    )


def set_rate(optimizer: torch.optim.Optimizer, share: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * share


def parameters_of(*optimizers: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for optimizer in optimizers for group in optimizer.param_groups for parameter in group["params"]]


def load_weights(weights: Sequence[nn.Parameter], vector: Tensor) -> None:
    """In place, unlike torch's `vector_to_parameters`, which makes them all views of `vector`."""
    for weight, part in zip(weights, vector.split([weight.numel() for weight in weights]), strict=True):
        weight.data.copy_(part.view_as(weight))


class Updater:
    """Takes optimiser steps without waiting for a CUDA device, and keeps all processes' weights equal.

    Gradients are averaged here and not by DistributedDataParallel. Each step reaches other parameters, some of them
    outside the model, and DDP answers that with an error or with ranks that drift apart. The model also stays
    unwrapped, so its `forward` is the user's own afterwards.
    """

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.device = hardware, hardware.device
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=hardware.half_type == torch.float16)
        self._diverged = torch.zeros((), device=self.device)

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
        self._diverged = torch.maximum(self._diverged, self.hardware.total(failed.float()).clamp(max=1))
        skipped = torch.maximum(self._diverged, overflowed)
        skips_itself = self.device.type in ("cpu", "cuda")  # a fused optimiser; on Apple's GPU it ignores found_inf
        for optimizer in stepping:
            if skips_itself:
                vars(optimizer)["found_inf"] = skipped
            if skips_itself or not skipped:
                optimizer.step()
            optimizer.zero_grad()
        self.scaler.update()
        return reached

    def has_diverged(self) -> bool:
        return bool(self._diverged)

    def _average_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        if self.hardware.processes == 1:
            return
        # LayerDrop can leave a parameter without a gradient on one rank only.
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in parameters]
        flat = self.hardware.total(torch.cat([gradient.flatten() for gradient in gradients])) / self.hardware.processes
        for weight, mean in zip(parameters, flat.split([weight.numel() for weight in parameters]), strict=True):
            weight.grad = torch.empty_like(weight).copy_(mean.view(weight.shape))
