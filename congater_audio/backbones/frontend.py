"""What every front end has in common, and the spectrogram that PaSST's and Whisper's share."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..gates.base import exactly


def constructor_arguments(self: nn.Module) -> dict[str, Any]:
    """Return a module's constructor arguments, which it keeps in attributes of the same names."""
    return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}


class Frontend(nn.Module):
    """Maps unpadded waveforms `[batch, samples]` to the one tensor that its model takes."""

    sample_rate: int
    min_samples: int = 1
    """The shortest clip that the model accepts."""
    max_samples: int | None = None
    """The longest clip that the model accepts, or None if it takes any length."""
    exportable: bool = True
    """Whether the front end is torch code throughout, and so can be part of an ONNX file."""
    options = constructor_arguments

    def compute_features(self, waveforms: Tensor) -> Tensor:
        """Return the features of waveforms that have been checked and are in float32."""
        raise NotImplementedError

    def forward(self, waveforms: Tensor) -> Tensor:
        check_waveforms(waveforms)
        with exactly(waveforms):  # a power spectrum spans more than half precision can hold
            return self.compute_features(waveforms.float())


def check_waveforms(waveforms: Tensor) -> None:
    """Refuse anything but a float tensor `[batch, samples]` that is not empty."""
    if not isinstance(waveforms, Tensor):
        raise InputError(f"Waveforms must be a tensor, not a {type(waveforms).__name__}. Use torch.as_tensor.")
    if waveforms.ndim != 2 or waveforms.shape[0] == 0 or waveforms.shape[1] == 0:
        raise InputError(
            f"Waveforms must be shaped [batch, samples] and not be empty, but these are {list(waveforms.shape)}. "
            "Mix channels down to mono, and give a single clip as clip[None]."
        )
    if not waveforms.is_floating_point():
        raise InputError(f"Waveforms must be floats, not {waveforms.dtype}. Scale the samples to [-1, 1].")


def check_not_too_long(samples: int, max_samples: int | None, sample_rate: int) -> None:
    """Refuse a clip of more than `max_samples`, if there is such a limit."""
    if max_samples is not None and samples > max_samples:
        raise InputError(
            f"A clip of {samples / sample_rate:.2f} s is too long for this model, which takes "
            f"{max_samples / sample_rate:.2f} s. Cut it into windows, as AudioClassifier.predict does."
        )


class MelPower(nn.Module):
    """Maps waveforms to their power in each band, `[batch, bands, frames]`.

    Frames are centred `hop` samples apart and weighted by `window`. `filters` is `[bands, bins]`.
    """

    window: Tensor
    filters: Tensor

    def __init__(self, window: Tensor, filters: Tensor, hop: int) -> None:
        super().__init__()
        self.hop = hop
        self.register_buffer("window", window.float(), persistent=False)
        self.register_buffer("filters", filters.float(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow the model's device but not its dtype, since a rounded window smears quiet bands.
        return super()._apply(lambda buffer: buffer.to(fn(buffer).device), recurse)

    def forward(self, waveforms: Tensor) -> Tensor:
        size = self.window.shape[0]
        if waveforms.shape[1] <= size // 2:
            raise InputError(
                f"The clip is too short for a spectrogram with frames of {size} samples. "
                "Pad it with silence to the front end's min_samples."
            )
        padded = F.pad(waveforms[:, None], (size // 2, size // 2), mode="reflect")
        if torch.compiler.is_exporting():
            parts = F.conv1d(padded, self._fourier_kernels(), stride=self.hop)
            real, imaginary = parts.chunk(2, dim=1)
        else:
            spectrum = torch.stft(padded[:, 0], size, self.hop, window=self.window, center=False, return_complex=True)
            real = spectrum.real
            imaginary = spectrum.imag
        power = real.square() + imaginary.square()
        return self.filters @ power

    def _fourier_kernels(self) -> Tensor:
        """Return the windowed Fourier transform as the kernels of a convolution.

        ONNX runtimes compute that faster and more exactly than their own STFT.
        """
        size = self.window.shape[0]
        times = torch.arange(size, device=self.window.device)
        frequencies = times[: size // 2 + 1, None]
        # Whole turns are taken off in integers, which keeps float32 angles exact enough.
        angles = (frequencies * times % size) * (2 * math.pi / size)
        kernels = torch.cat([angles.cos(), angles.sin()]) * self.window
        return kernels[:, None]
