"""Gates on a model's input that undo one recorder's frequency response."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import GATES, Gate, widened


class Equalizer(Gate):
    """`curve` is the gain of each band, in the units of the log spectrum that it was measured on."""

    curve: Tensor


@GATES.register("band-shift")
class BandShift(Equalizer):
    """Adds ω times the curve to log spectrograms, whose bands lie along `axis`, -2 or -1."""

    def __init__(self, bands: int, axis: int) -> None:
        super().__init__()
        self.register_buffer("curve", torch.zeros((bands, 1) if axis == -2 else (bands,)))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"bands": len(state["curve"]), "axis": -state["curve"].ndim}

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        return x + omega * self.curve * sounding(x, -self.curve.ndim)


@GATES.register("filter")
class Filter(Equalizer):
    """Blends waveforms `[batch, samples]` with their filtered selves, and keeps each one's level.

    The taps are symmetric, so the filter shifts no phase and the blend cancels nothing.
    """

    taps: Tensor

    def __init__(self, bands: int, length: int) -> None:
        super().__init__()
        self.register_buffer("curve", torch.zeros(bands))
        self.register_buffer("taps", torch.zeros(length))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"bands": len(state["curve"]), "length": len(state["taps"])}

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        x = widened(x)
        filtered = F.conv1d(x[:, None], self.taps.to(x.dtype)[None, None], padding=len(self.taps) // 2)[:, 0]
        blend = x + omega * (filtered - x)
        before, after = (signal.square().mean(1, keepdim=True) + 1e-20 for signal in (x, blend))
        return blend * (before / after).sqrt()


def sounding(spectrograms: Tensor, axis: int) -> Tensor:
    """Which frames are not padding, which is the same in all bands."""
    return spectrograms.amax(axis, keepdim=True) > spectrograms.amin(axis, keepdim=True)


def band_means(spectrograms: Tensor, axis: int) -> Tensor:
    """`[batch, bands]`, over the frames that are not padding; zeros if there are none."""
    frames = spectrograms.transpose(axis, -1).flatten(1, -2)
    counted = sounding(frames, -1)
    return (frames * counted).sum(1) / counted.sum(1).clamp(min=1)
