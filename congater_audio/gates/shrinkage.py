"""Gates that subtract what another recorder has likely added.

No direction reaches zero, so they restore the task and hide nothing from a probe.
"""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from .base import GATES, Gate, exactly, widened
from .equalizer import band_means, sounding


@GATES.register("shrinkage")
class ShrinkageGate(Gate):
    """y = x − ω ((x − mean) M + offset), for embeddings."""

    is_affine = True
    mean: Tensor
    matrix: Tensor
    offset: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("matrix", torch.zeros(dim, dim))
        self.register_buffer("offset", torch.zeros(dim))

    @classmethod
    def of(cls, mean: Tensor, matrix: Tensor, offset: Tensor | None = None) -> Self:
        gate = cls(len(mean))
        gate.load_state_dict({"mean": mean, "matrix": matrix, "offset": gate.offset if offset is None else offset})
        return gate

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"dim": len(state["mean"])}

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        with exactly(x):
            return x - omega * ((widened(x) - self.mean) @ self.matrix + self.offset)


@GATES.register("realignment")
class Realignment(ShrinkageGate):
    """The same for one known recorder. As a kind of its own, it has its own rank in the order of gates."""


@GATES.register("band-shrinkage")
class BandShrinkage(Gate):
    """Takes ω (m − mean) M from every frame of a log spectrogram whose band means are m."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, bands: int, axis: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros((bands, 1) if axis == -2 else (bands,)))
        self.register_buffer("matrix", torch.zeros(bands, bands))

    @classmethod
    def of(cls, on_means: ShrinkageGate, axis: int) -> Self:
        gate = cls(len(on_means.mean), axis)
        gate.load_state_dict({"mean": on_means.mean.view_as(gate.mean), "matrix": on_means.matrix})
        return gate

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"bands": len(state["mean"]), "axis": -state["mean"].ndim}

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        axis = -self.mean.ndim
        with exactly(x):
            colour = (band_means(widened(x), axis) - self.mean.flatten()) @ self.matrix
        colour = colour.reshape(-1, *[1] * (x.ndim - 1 + axis), *self.mean.shape)
        return x - omega * colour * sounding(x, axis)
