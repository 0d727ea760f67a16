"""A clip's mean log spectrum, from the input that a model gets."""

import math

import torch
from torch import Tensor

from .equalizer import band_means

FFT_SIZE, _WAVEFORM_BANDS = 512, 64


def mean_spectrum(x: Tensor, axis: int | None) -> Tensor:
    """`[clips, bands]` on the CPU, NaN for a silent clip. `axis` is that of the bands, or None for waveforms."""
    x = x.cpu().float()
    if axis is None:
        window = torch.hann_window(FFT_SIZE)
        power = torch.stft(x, FFT_SIZE, window=window, pad_mode="constant", return_complex=True).abs().square()
        x, axis = (mel_filters() @ power + 1e-7 * power.mean((1, 2), keepdim=True)).log(), -2
    means = band_means(x.double(), axis)
    return means.masked_fill((means == 0).all(1, keepdim=True), torch.nan)


def mel_filters() -> Tensor:
    """`[bands, bins]`, spaced as mel bands are at 16 kHz."""
    warped = (torch.linspace(0, 8000, FFT_SIZE // 2 + 1) / 700).log1p() / math.log1p(8000 / 700)
    return (1 - (warped * (_WAVEFORM_BANDS - 1) - torch.arange(_WAVEFORM_BANDS)[:, None]).abs()).clamp(min=0)
