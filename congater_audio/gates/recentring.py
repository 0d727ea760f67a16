"""The gate that holds the embeddings' mean in place while the block gates below it are partly on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .base import GATES, Gate, exactly

STEPS = 10
OMEGAS = [step / STEPS for step in range(1, STEPS)]


@GATES.register("recentring")
class RecentringGate(Gate):
    """y = x − drift(ω): a row of `drifts` at each of `OMEGAS`, 0 at ω = 0 and 1, and straight lines between."""

    is_affine = True
    drifts: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("drifts", torch.zeros(len(OMEGAS), dim))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"dim": state["drifts"].shape[1]}

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        steps = torch.arange(1, STEPS, device=self.drifts.device)
        nearness = (1 - (STEPS * omega.to(self.drifts.dtype) - steps).abs()).clamp(min=0)
        with exactly(x):
            return x - nearness @ self.drifts
