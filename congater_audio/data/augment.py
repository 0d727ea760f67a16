"""Augmentations that imitate other microphones. Each maps a batch to a batch of the same shape, on any device."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError, needs_extra
from ..files import StrPath

_LOWEST_HERTZ = 50
_LONGEST_RESPONSE_SECONDS = 1
_ENVELOPE_SECONDS, _EXPONENTS = 0.04, (-0.3, 0.5)
_REVERBERATION_SECONDS, _DIRECT_DECIBELS = (0.1, 0.8), (-5.0, 20.0)


def _check_share(p: float) -> float:
    if not 0 <= p <= 1:
        raise InputError(f"p is a probability and must lie in [0, 1]; got {p}.")
    return p


def _check_waveforms(augmentation: nn.Module, waveforms: Tensor) -> None:
    if waveforms.ndim != 2:
        raise InputError(
            f"{type(augmentation).__name__} takes waveforms [batch, samples], not shape {list(waveforms.shape)}. "
            "For spectrograms, use SpectrogramEqualizer or FreqMixStyle."
        )


def _at_level_of(original: Tensor, changed: Tensor) -> Tensor:
    peak, new_peak = (waveforms.abs().amax(1, keepdim=True) for waveforms in (original, changed))
    return (changed * (peak / new_peak.clamp(min=1e-12))).to(original.dtype)


def _some_rows(p: float, changed: Tensor, original: Tensor) -> Tensor:
    chosen = torch.rand(len(original), *[1] * (original.ndim - 1), device=original.device) < p
    return torch.where(chosen, changed, original)


def _uniform(clips: Tensor, bounds: tuple[float, float]) -> Tensor:
    return torch.empty(len(clips), 1, device=clips.device).uniform_(*bounds)


def _convolved(waveforms: Tensor, responses: Tensor) -> Tensor:
    size = 1 << (waveforms.shape[1] + responses.shape[1]).bit_length()
    spectrum = torch.fft.rfft(waveforms.float(), size) * torch.fft.rfft(responses, size)
    return torch.fft.irfft(spectrum, size)[:, : waveforms.shape[1]]


def _random_curves(clips: int, positions: Tensor, knots: int, deviation: float) -> Tensor:
    """Straight lines between Gaussian knots, at `positions` from 0 to 1. Each clip has its own size of bumps."""
    device = positions.device
    heights = torch.randn(clips, knots, device=device) * torch.rand(clips, 1, device=device) * deviation
    tents = 1 - (positions * (knots - 1) - torch.arange(knots, device=device)[:, None]).abs()
    return heights @ tents.clamp(min=0)


class RandomEqualizer(nn.Module):
    """Colours waveforms `[batch, samples]` with a random response, and keeps each one's peak level.

    The response has `knots` points, evenly spaced in log frequency, with a deviation of up to `decibels`.
    """

    def __init__(self, sample_rate: int, *, decibels: float = 10.0, knots: int = 10, p: float = 1.0) -> None:
        super().__init__()
        self.sample_rate, self.decibels, self.knots, self.p = sample_rate, decibels, knots, _check_share(p)

    def forward(self, waveforms: Tensor) -> Tensor:
        _check_waveforms(self, waveforms)
        samples = waveforms.shape[1]
        octaves = torch.fft.rfftfreq(samples, 1 / self.sample_rate, device=waveforms.device)
        octaves = (octaves.clamp(min=_LOWEST_HERTZ) / _LOWEST_HERTZ).log2()
        response = _random_curves(len(waveforms), octaves / octaves[-1].clamp(min=1e-6), self.knots, self.decibels)
        coloured = torch.fft.irfft(torch.fft.rfft(waveforms.float()) * 10 ** (response / 20), samples)
        return _some_rows(self.p, _at_level_of(waveforms, coloured), waveforms)


class SpectrogramEqualizer(nn.Module):
    """Adds a random smooth curve over frequency to log spectrograms, for models whose batches hold features.

    `deviation` is in the spectrogram's own units: 10 dB is 0.46 for PaSST's front end and 0.25 for Whisper's.
    `frequency_axis` is -1 for AST's features.
    """

    def __init__(self, deviation: float, *, frequency_axis: int = -2, knots: int = 10, p: float = 1.0) -> None:
        super().__init__()
        self.deviation, self.frequency_axis, self.knots, self.p = deviation, frequency_axis, knots, _check_share(p)

    def forward(self, spectrograms: Tensor) -> Tensor:
        shape = [len(spectrograms), *[1] * (spectrograms.ndim - 1)]
        shape[self.frequency_axis] = bands = spectrograms.shape[self.frequency_axis]
        positions = torch.linspace(0, 1, bands, device=spectrograms.device)
        curves = _random_curves(len(spectrograms), positions, self.knots, self.deviation)
        return _some_rows(self.p, spectrograms + curves.reshape(shape).to(spectrograms.dtype), spectrograms)


class ImpulseResponses(nn.Module):
    """Convolves waveforms `[batch, samples]` with responses drawn from a folder, and keeps each one's peak level."""

    responses: Tensor

    def __init__(self, folder: StrPath, sample_rate: int, *, p: float = 1.0) -> None:
        super().__init__()
        with needs_extra("train"):
            from .audio import read_audio
            from .folders import is_audio
        self.p = _check_share(p)
        found = sorted(Path(folder).expanduser().rglob("[!.]*"))
        paths = [path for path in found if is_audio(path.name)]
        if not paths:
            raise InputError(f"{folder} holds no impulse responses. Name a folder of WAV, FLAC, Ogg or MP3 files.")
        responses = [read_audio(path, sample_rate)[: _LONGEST_RESPONSE_SECONDS * sample_rate] for path in paths]
        self.register_buffer("responses", nn.utils.rnn.pad_sequence(responses, batch_first=True), persistent=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        _check_waveforms(self, waveforms)
        self.to(waveforms.device)
        drawn = self.responses[torch.randint(len(self.responses), (len(waveforms),), device=waveforms.device)]
        return _some_rows(self.p, _at_level_of(waveforms, _convolved(waveforms, drawn)), waveforms)


class FreqMixStyle(nn.Module):
    """Mixes each band's mean and deviation over time between the clips of a batch (Schmid et al., 2022).

    With probability `p` a whole batch is mixed, by a share drawn from Beta(`alpha`, `alpha`) for each clip.
    It takes log spectrograms, whose `time_axis` is -2 for AST; waveforms `[batch, samples]` go through an STFT.
    """

    def __init__(self, *, p: float = 0.4, alpha: float = 0.4, time_axis: int = -1) -> None:
        super().__init__()
        self.p, self.alpha, self.time_axis = _check_share(p), alpha, time_axis

    def forward(self, batch: Tensor) -> Tensor:
        if torch.rand(()) >= self.p:
            return batch
        return self._mix_waveforms(batch) if batch.ndim == 2 else self._mix(batch, self.time_axis)

    def _mix(self, spectrograms: Tensor, time_axis: int) -> Tensor:
        variance, mean = torch.var_mean(spectrograms, time_axis, correction=0, keepdim=True)
        deviation = (variance + 1e-6).sqrt()
        share = torch.distributions.Beta(self.alpha, self.alpha).sample(mean.shape[:1] + (1,) * (mean.ndim - 1))
        share = share.to(mean, non_blocking=mean.is_cuda)
        other = torch.randperm(len(mean), device=mean.device)
        standardised = (spectrograms - mean) / deviation
        return standardised * deviation[other].lerp(deviation, share) + mean[other].lerp(mean, share)

    def _mix_waveforms(self, waveforms: Tensor) -> Tensor:
        window = torch.hann_window(512, device=waveforms.device)
        spectrum = torch.stft(waveforms.float(), 512, window=window, pad_mode="constant", return_complex=True)
        level = (spectrum.abs() + 1e-5).log()
        mixed = spectrum * (self._mix(level, -1) - level).exp()
        return _at_level_of(waveforms, torch.istft(mixed, 512, window=window, length=waveforms.shape[1]))


class Recolouring(nn.Module):
    """Gives waveforms `[batch, samples]` each the dynamics, colour, room and noise floor of a random recorder."""

    def __init__(self, sample_rate: int, *, decibels: float = 14.0, snr: tuple[float, float] = (20.0, 50.0)) -> None:
        super().__init__()
        self.equalizer, self.snr = RandomEqualizer(sample_rate, decibels=decibels), snr

    def forward(self, waveforms: Tensor) -> Tensor:
        _check_waveforms(self, waveforms)
        rate = self.equalizer.sample_rate
        changed = _at_level_of(waveforms, _in_a_room(self.equalizer(_companded(waveforms.float(), rate)), rate))
        level = changed.square().mean(1, keepdim=True).sqrt() * 10 ** (-_uniform(changed, self.snr) / 20)
        return changed + (level * torch.randn_like(changed)).to(changed.dtype)


def _companded(waveforms: Tensor, rate: int) -> Tensor:
    """Times a power of their envelope: compressed as by a gain control, or as dry as from a closer microphone."""
    samples = waveforms.shape[1]
    hop = min(max(1, round(_ENVELOPE_SECONDS * rate / 4)), samples)
    power = F.avg_pool1d(F.avg_pool1d(waveforms[:, None].square(), hop, ceil_mode=True), 5, 1, 2)
    envelope = F.interpolate(power, samples, mode="linear")[:, 0].sqrt()
    return waveforms * (envelope + 1e-3 * envelope.amax(1, keepdim=True) + 1e-12) ** _uniform(waveforms, _EXPONENTS)


def _in_a_room(waveforms: Tensor, rate: int) -> Tensor:
    """The room's response is the direct sound and a tail of decaying noise."""
    seconds = torch.arange(_LONGEST_RESPONSE_SECONDS * rate, device=waveforms.device) / rate
    decay = 10 ** (-3 * seconds / _uniform(waveforms, _REVERBERATION_SECONDS))
    responses = F.normalize(torch.randn_like(decay) * decay) * 10 ** (-_uniform(waveforms, _DIRECT_DECIBELS) / 20)
    responses[:, 0] = 1
    return _convolved(waveforms, responses)
