"""The gate that makes ω a dial: it closes the domain's directions of an embedding, one after another."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .base import GATES, Gate, exactly, widened

FADE = 0.1
"""The stretch of ω over which a direction goes from open to closed."""


@GATES.register("projection")
class ProjectionGate(Gate):
    """y = mean + B (g(ω) ⊙ A (x − mean)), with A = `read`, B = `write`, and g exactly 0 from `closes_at` on.

    A probe can undo any scaling, so information goes only where g is 0. The factors are never multiplied out: the
    rounding errors of their product would still depend on the closed directions, and whitening would find them.
    """

    is_affine = True
    mean: Tensor
    read: Tensor
    write: Tensor
    closes_at: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("read", torch.eye(dim))
        self.register_buffer("write", torch.eye(dim))
        self.register_buffer("closes_at", torch.full((dim,), 1 + 2 * FADE))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"dim": len(state["mean"])}

    @property
    def open_channels(self) -> int:
        """How many directions stay open at ω = 1. They are the first."""
        return int((self.closes_at > 1).sum())

    def coordinates(self, x: Tensor) -> Tensor:
        return (widened(x) - self.mean) @ self.read.T

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        openness = ((self.closes_at - omega.to(self.closes_at.dtype)) / self.closes_at.clamp(max=FADE)).clamp(0, 1)
        with exactly(x):
            gated = self.mean + (self.coordinates(x) * openness) @ self.write.T
        return torch.where((omega > 0).to(x.device, non_blocking=x.is_cuda), gated, x)
