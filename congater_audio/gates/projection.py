"""The gate that makes ω a dial: it closes an embedding's directions, one after another."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .base import GATES, Gate, exactly, widened

FADE = 0.1
"""The stretch of ω over which a direction goes from open to closed, so that the output never jumps.

Stored gates rely on this value.
"""
NEVER_CLOSES = 1 + 2 * FADE
"""A value of `closes_at` for a direction that is still fully open at ω = 1."""


@GATES.register("projection")
class ProjectionGate(Gate):
    """Computes y = mean + write · (g(ω) ⊙ read · (x − mean)).

    Each row of `read` is a direction. Its factor g falls from 1 to 0 and stays exactly 0 from its
    `closes_at` on. Information goes only where g is 0, since a probe can undo any other scaling.

    `read` and `write` are never multiplied out. The rounding errors of their product would still
    depend on the closed directions, and a probe that whitens its input would find them.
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
        self.register_buffer("closes_at", torch.full((dim,), NEVER_CLOSES))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"dim": len(state["mean"])}

    @property
    def open_channels(self) -> int:
        """How many directions stay open at ω = 1. They are the first ones."""
        return int((self.closes_at > 1).sum())

    def coordinates(self, x: Tensor) -> Tensor:
        """Return how far `x` lies from the mean along each direction."""
        return (widened(x) - self.mean) @ self.read.T

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        fade = self.closes_at.clamp(max=FADE)  # shorter for a direction that closes right after 0
        until_closed = self.closes_at - omega.to(self.closes_at.dtype)
        openness = (until_closed / fade).clamp(0, 1)
        with exactly(x):
            gated = self.mean + (self.coordinates(x) * openness) @ self.write.T
        # At ω = 0 the two factors undo each other only up to rounding.
        is_on = (omega > 0).to(x.device, non_blocking=x.is_cuda)
        return torch.where(is_on, gated, x)
