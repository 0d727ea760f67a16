"""PaSST's front end, from 32 kHz waveforms to normalised log-mel spectrograms."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from .frontend import Frontend, MelPower, constructor_arguments
from .passt import MAX_FRAMES, MEL_BANDS, MIN_FRAMES

# PaSST's published weights were trained with these settings.
SAMPLE_RATE = 32_000
FFT_SIZE = 1024
WINDOW_SIZE = 800
HOP = 320
PRE_EMPHASIS = 0.97
POWER_FLOOR = 1e-5
LOG_MEL_MEAN = -4.5
LOG_MEL_SCALE = 5


class PaSSTMel(Frontend):
    """Maps waveforms `[batch, samples]` to spectrograms `[batch, 1, 128, frames]` in float32.

    There are 100 frames a second, and the mel bands reach from `fmin` to `fmax` hertz. `fmax` is
    15,000 for the AudioSet weights, and 15,500 in the recipes for TAU.
    """

    sample_rate = SAMPLE_RATE
    min_samples = (MIN_FRAMES - 1) * HOP + 1
    max_samples = MAX_FRAMES * HOP
    options = constructor_arguments

    def __init__(self, fmax: float = 15_000, *, fmin: float = 0) -> None:
        super().__init__()
        if not 0 <= fmin < fmax <= SAMPLE_RATE / 2:
            raise InputError(
                f"Mel bands from {fmin} to {fmax} Hz do not fit 32 kHz audio. Keep 0 <= fmin < fmax <= 16000."
            )
        self.fmin = fmin
        self.fmax = fmax
        margin = (FFT_SIZE - WINDOW_SIZE) // 2
        window = F.pad(torch.hann_window(WINDOW_SIZE, periodic=False), (margin, margin))
        self.mel_power = MelPower(window, _kaldi_filters(fmin, fmax), HOP)

    def compute_features(self, waveforms: Tensor) -> Tensor:
        emphasised = waveforms[:, 1:] - PRE_EMPHASIS * waveforms[:, :-1]
        log_mel = (self.mel_power(emphasised) + POWER_FLOOR).log()
        normalised = (log_mel - LOG_MEL_MEAN) / LOG_MEL_SCALE
        return normalised[:, None]


def _kaldi_filters(fmin: float, fmax: float) -> Tensor:
    """Return triangles `[bands, bins]` of height 1, whose sides are straight on the mel scale."""
    lowest, highest = _to_mel(torch.tensor([fmin, fmax]))
    spacing = (highest - lowest) / (MEL_BANDS + 1)
    centres = lowest + spacing * torch.arange(1, MEL_BANDS + 1)
    bins = _to_mel(torch.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE))
    distance = (bins - centres[:, None]).abs()
    return (1 - distance / spacing).clamp(min=0)


def _to_mel(hertz: Tensor) -> Tensor:
    return 1127 * torch.log1p(hertz.double() / 700)
