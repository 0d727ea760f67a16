"""A clip's mean log spectrum, from the waveform or the spectrogram that a model gets."""

import math

import torch
from torch import Tensor

# Stored filters and statistics were measured with these, so they cannot change.
FFT_SIZE = 512
_WAVEFORM_BANDS = 64
_FLOOR = 1e-7  # 70 dB below a clip's mean power, so that empty bands have a finite logarithm
_NYQUIST_HERTZ = 8000
_MEL_CORNER_HERTZ = 700


def mean_spectrum(x: Tensor, axis: int | None) -> Tensor:
    """Return each clip's mean log spectrum, `[clips, bands]`, on the CPU. A silent clip's is NaN.

    `x` holds log spectrograms with their bands along `axis`, or waveforms if `axis` is None.
    """
    x = x.cpu().float()
    if axis is None:
        x = _log_mel(x)
        axis = -2
    means = band_means(x.double(), axis)
    is_silent = (means == 0).all(1, keepdim=True)
    return means.masked_fill(is_silent, torch.nan)


def _log_mel(waveforms: Tensor) -> Tensor:
    window = torch.hann_window(FFT_SIZE)
    spectrum = torch.stft(waveforms, FFT_SIZE, window=window, pad_mode="constant", return_complex=True)
    power = spectrum.abs().square()
    floor = _FLOOR * power.mean((1, 2), keepdim=True)
    return (mel_filters() @ power + floor).log()


def mel_filters() -> Tensor:
    """Return triangular filters `[bands, bins]`, spaced as mel bands are at a rate of 16 kHz."""
    hertz = torch.linspace(0, _NYQUIST_HERTZ, FFT_SIZE // 2 + 1)
    mel = (hertz / _MEL_CORNER_HERTZ).log1p()
    highest_mel = math.log1p(_NYQUIST_HERTZ / _MEL_CORNER_HERTZ)
    band_of_bin = mel / highest_mel * (_WAVEFORM_BANDS - 1)
    distance = (band_of_bin - torch.arange(_WAVEFORM_BANDS)[:, None]).abs()
    return (1 - distance).clamp(min=0)


def band_shape(bands: int, axis: int) -> tuple[int, ...]:
    """Return the shape in which one value a band broadcasts along `axis`, which is -2 or -1."""
    return (bands, 1) if axis == -2 else (bands,)


def sounding(spectrograms: Tensor, axis: int) -> Tensor:
    """Return which frames are not padding. Padding has the same value in all bands."""
    return spectrograms.amax(axis, keepdim=True) > spectrograms.amin(axis, keepdim=True)


def band_means(spectrograms: Tensor, axis: int) -> Tensor:
    """Return the mean of the frames that are not padding, `[batch, bands]`, or zeros without any."""
    frames = spectrograms.transpose(axis, -1).flatten(1, -2)
    counted = sounding(frames, -1)
    return (frames * counted).sum(1) / counted.sum(1).clamp(min=1)
