"""The gate of a domain that was heard with one value only."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .base import GATES, Gate, exactly, widened


@GATES.register("shrinkage")
class ShrinkageGate(Gate):
    """y = x − ω (x − mean) M, where (x − mean) M estimates what another recorder has added to x.

    No direction reaches zero, so it restores the task and hides nothing from a probe.
    """

    erases = False
    mean: Tensor
    matrix: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("matrix", torch.zeros(dim, dim))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"dim": len(state["mean"])}

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        with exactly(x):
            return x - omega * ((widened(x) - self.mean) @ self.matrix)
