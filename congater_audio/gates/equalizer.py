"""Gates on a model's input that undo one recorder's frequency response."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import GATES, Gate, widened
from .spectrum import band_shape, sounding

_SILENT_POWER = 1e-20  # keeps the ratio of two silent clips' powers at 1


class Equalizer(Gate):
    """A gate that gives each frequency band a gain of its own."""

    curve: Tensor
    """Each band's gain, in the units of the log spectrum that it was measured on."""


@GATES.register("band-shift")
class BandShift(Equalizer):
    """Adds ω times the curve to log spectrograms, but not to their padding.

    The bands lie along `axis`, which is -2 or -1.
    """

    def __init__(self, bands: int, axis: int) -> None:
        super().__init__()
        self.register_buffer("curve", torch.zeros(band_shape(bands, axis)))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"bands": len(state["curve"]), "axis": -state["curve"].ndim}

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        axis = -self.curve.ndim
        return x + omega * self.curve * sounding(x, axis)


@GATES.register("filter")
class Filter(Equalizer):
    """Blends waveforms `[batch, samples]` with their filtered selves, and keeps each clip's level.

    The filter's `length` taps are symmetric. So it shifts no phase, and the blend cancels nothing.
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
        kernel = self.taps.to(x.dtype)[None, None]
        filtered = F.conv1d(x[:, None], kernel, padding=len(self.taps) // 2)[:, 0]
        blend = x + omega * (filtered - x)
        gain = (_power(x) / _power(blend)).sqrt()
        return blend * gain


def _power(waveforms: Tensor) -> Tensor:
    return waveforms.square().mean(1, keepdim=True) + _SILENT_POWER
