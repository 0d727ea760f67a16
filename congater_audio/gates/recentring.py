"""The gate that holds the embeddings' mean in place while the block gates below it are partly on."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .base import GATES, Gate, exactly

STEPS = 10
"""The drift is measured at every tenth of ω. Stored gates rely on this number."""
OMEGAS = [step / STEPS for step in range(1, STEPS)]


@GATES.register("recentring")
class RecentringGate(Gate):
    """Computes y = x − drift(ω).

    `drifts` has a row for each of `OMEGAS`. The drift is 0 at ω = 0 and at ω = 1, and runs in
    straight lines between these points.
    """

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
        position = STEPS * omega.to(self.drifts.dtype)
        shares = (1 - (position - steps).abs()).clamp(min=0)  # of the two nearest rows
        with exactly(x):
            return x - shares @ self.drifts
