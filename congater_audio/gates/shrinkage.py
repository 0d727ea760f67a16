"""Gates that subtract what another recorder has likely added.

They shrink directions without closing any. So they restore the task, and hide nothing from a probe.
"""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from .base import GATES, Gate, exactly, widened
from .spectrum import band_means, band_shape, sounding


@GATES.register("shrinkage")
class ShrinkageGate(Gate):
    """Computes y = x − ω ((x − mean) · matrix + offset) on embeddings."""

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
        """Return the gate with these values. The offset is 0 by default."""
        gate = cls(len(mean))
        if offset is None:
            offset = gate.offset
        gate.load_state_dict({"mean": mean, "matrix": matrix, "offset": offset})
        return gate

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"dim": len(state["mean"])}

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        with exactly(x):
            added = (widened(x) - self.mean) @ self.matrix + self.offset
            return x - omega * added


@GATES.register("realignment")
class Realignment(ShrinkageGate):
    """A `ShrinkageGate` for one known recorder.

    It is a kind of its own so that it has its own rank in the order of gates.
    """


@GATES.register("band-shrinkage")
class BandShrinkage(Gate):
    """Subtracts ω (m − mean) · matrix from every frame of a log spectrogram whose band means are m.

    The bands lie along `axis`, which is -2 or -1. Padding stays as it is.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, bands: int, axis: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(band_shape(bands, axis)))
        self.register_buffer("matrix", torch.zeros(bands, bands))

    @classmethod
    def of(cls, on_means: ShrinkageGate, axis: int) -> Self:
        """Return the gate that changes a spectrogram's band means as `on_means` would."""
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
        axes_between_batch_and_bands = x.ndim - 1 + axis
        colour = colour.reshape(-1, *[1] * axes_between_batch_and_bands, *self.mean.shape)
        return x - omega * colour * sounding(x, axis)
