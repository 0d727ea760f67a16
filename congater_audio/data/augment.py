"""Augmentations that imitate other microphones. Each maps a batch to a batch of the same shape, on any device."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError, needs_extra
from ..files import StrPath

_LOWEST_HERTZ = 50  # the response is flat below this, where few microphones record anything
_LONGEST_RESPONSE_SECONDS = 1  # by then, the echo of an ordinary room has died away
_STFT_SAMPLES = 512  # 32 ms at 16 kHz, about the frames that front ends use

# The random recorders of `Recolouring`. Each pair is the range that a value is drawn from.
_ENVELOPE_SECONDS = 0.04  # longer than a period of a voice and shorter than a syllable
_ENVELOPE_EXPONENTS = (-0.3, 0.5)  # below 0 compresses the dynamics, and above 0 expands them
_REVERBERATION_SECONDS = (0.1, 0.8)  # the time to fall by 60 dB, from a booth to a classroom
_DIRECT_DECIBELS = (-5.0, 20.0)  # the direct sound above its echo, from across the room to close by


class RandomEqualizer(nn.Module):
    """Colours waveforms `[batch, samples]` with a random response, and keeps each one's peak level.

    The response has `knots` points, evenly spaced in log frequency, with a deviation of up to `decibels`.
    Each clip is changed with probability `p`.
    """

    def __init__(self, sample_rate: int, *, decibels: float = 10.0, knots: int = 10, p: float = 1.0) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.decibels = decibels
        self.knots = knots
        self.p = _checked_probability(p)

    def forward(self, waveforms: Tensor) -> Tensor:
        _check_waveforms(self, waveforms)
        samples = waveforms.shape[1]
        hertz = torch.fft.rfftfreq(samples, 1 / self.sample_rate, device=waveforms.device)
        octaves = (hertz.clamp(min=_LOWEST_HERTZ) / _LOWEST_HERTZ).log2()
        positions = octaves / octaves[-1].clamp(min=1e-6)
        decibels = _random_curves(len(waveforms), positions, self.knots, self.decibels)
        spectrum = torch.fft.rfft(waveforms.float()) * 10 ** (decibels / 20)
        coloured = torch.fft.irfft(spectrum, samples)
        return _some_rows(self.p, _at_level_of(waveforms, coloured), waveforms)


class SpectrogramEqualizer(nn.Module):
    """Adds a random smooth curve over frequency to log spectrograms, for models whose batches hold features.

    `deviation` is in the spectrogram's own units: 10 dB is 0.46 for PaSST's front end and 0.25 for Whisper's.
    `frequency_axis` is -1 for AST's features. Each clip is changed with probability `p`.
    """

    def __init__(self, deviation: float, *, frequency_axis: int = -2, knots: int = 10, p: float = 1.0) -> None:
        super().__init__()
        self.deviation = deviation
        self.frequency_axis = frequency_axis
        self.knots = knots
        self.p = _checked_probability(p)

    def forward(self, spectrograms: Tensor) -> Tensor:
        bands = spectrograms.shape[self.frequency_axis]
        positions = torch.linspace(0, 1, bands, device=spectrograms.device)
        curves = _random_curves(len(spectrograms), positions, self.knots, self.deviation)
        shape = list(_one_for_each_clip(spectrograms))
        shape[self.frequency_axis] = bands
        coloured = spectrograms + curves.reshape(shape).to(spectrograms.dtype)
        return _some_rows(self.p, coloured, spectrograms)


class ImpulseResponses(nn.Module):
    """Convolves waveforms `[batch, samples]` with responses drawn from a folder, and keeps each one's peak level.

    Only the first second of a response is used. Each clip is changed with probability `p`.
    """

    responses: Tensor

    def __init__(self, folder: StrPath, sample_rate: int, *, p: float = 1.0) -> None:
        super().__init__()
        with needs_extra("train"):
            from .audio import read_audio
            from .folders import is_audio
        self.p = _checked_probability(p)
        visible = sorted(Path(folder).expanduser().rglob("[!.]*"))
        paths = [path for path in visible if is_audio(path.name)]
        if not paths:
            raise InputError(f"{folder} holds no impulse responses. Name a folder of WAV, FLAC, Ogg or MP3 files.")
        most_samples = _LONGEST_RESPONSE_SECONDS * sample_rate
        responses = [read_audio(path, sample_rate)[:most_samples] for path in paths]
        padded = nn.utils.rnn.pad_sequence(responses, batch_first=True)
        self.register_buffer("responses", padded, persistent=False)

    def forward(self, waveforms: Tensor) -> Tensor:
        _check_waveforms(self, waveforms)
        self.to(waveforms.device)
        drawn = torch.randint(len(self.responses), (len(waveforms),), device=waveforms.device)
        convolved = _convolved(waveforms, self.responses[drawn])
        return _some_rows(self.p, _at_level_of(waveforms, convolved), waveforms)


class FreqMixStyle(nn.Module):
    """Mixes each band's mean and deviation over time between the clips of a batch (Schmid et al., 2022).

    With probability `p` a whole batch is mixed, by a share drawn from Beta(`alpha`, `alpha`) for each clip.
    It takes log spectrograms, whose `time_axis` is -2 for AST; waveforms `[batch, samples]` go through an STFT.
    """

    def __init__(self, *, p: float = 0.4, alpha: float = 0.4, time_axis: int = -1) -> None:
        super().__init__()
        self.p = _checked_probability(p)
        self.alpha = alpha
        self.time_axis = time_axis

    def forward(self, batch: Tensor) -> Tensor:
        if torch.rand(()) >= self.p:
            return batch
        if batch.ndim == 2:
            return self._mix_waveforms(batch)
        return self._mix(batch, self.time_axis)

    def _mix(self, spectrograms: Tensor, time_axis: int) -> Tensor:
        variance, mean = torch.var_mean(spectrograms, time_axis, correction=0, keepdim=True)
        deviation = (variance + 1e-6).sqrt()
        own_share = torch.distributions.Beta(self.alpha, self.alpha).sample(_one_for_each_clip(mean))
        own_share = own_share.to(mean, non_blocking=mean.is_cuda)
        partners = torch.randperm(len(mean), device=mean.device)
        mixed_mean = mean[partners].lerp(mean, own_share)
        mixed_deviation = deviation[partners].lerp(deviation, own_share)
        standardised = (spectrograms - mean) / deviation
        return standardised * mixed_deviation + mixed_mean

    def _mix_waveforms(self, waveforms: Tensor) -> Tensor:
        window = torch.hann_window(_STFT_SAMPLES, device=waveforms.device)
        spectrum = torch.stft(waveforms.float(), _STFT_SAMPLES, window=window, pad_mode="constant", return_complex=True)
        log_magnitudes = (spectrum.abs() + 1e-5).log()
        gains = (self._mix(log_magnitudes, -1) - log_magnitudes).exp()
        mixed = torch.istft(spectrum * gains, _STFT_SAMPLES, window=window, length=waveforms.shape[1])
        return _at_level_of(waveforms, mixed)


class Recolouring(nn.Module):
    """Gives waveforms `[batch, samples]` each the dynamics, colour, room and noise floor of a random recorder.

    `decibels` is the largest deviation of the colour, as in `RandomEqualizer`. `snr` is the range of decibels by which
    the sound lies above the added noise.
    """

    def __init__(self, sample_rate: int, *, decibels: float = 14.0, snr: tuple[float, float] = (20.0, 50.0)) -> None:
        super().__init__()
        self.equalizer = RandomEqualizer(sample_rate, decibels=decibels)
        self.snr = snr

    def forward(self, waveforms: Tensor) -> Tensor:
        _check_waveforms(self, waveforms)
        rate = self.equalizer.sample_rate
        companded = _companded(waveforms.float(), rate)
        coloured = self.equalizer(companded)
        recorded = _at_level_of(waveforms, _in_a_room(coloured, rate))
        sound_level = recorded.square().mean(1, keepdim=True).sqrt()
        noise_level = sound_level * 10 ** (-_uniform(recorded, self.snr) / 20)
        noise = noise_level * torch.randn_like(recorded)
        return recorded + noise.to(recorded.dtype)


def _companded(waveforms: Tensor, rate: int) -> Tensor:
    """Multiply waveforms by a random power of their envelope, as a gain control or a closer microphone would."""
    samples = waveforms.shape[1]
    hop = min(max(1, round(_ENVELOPE_SECONDS * rate / 4)), samples)
    power = F.avg_pool1d(waveforms[:, None].square(), hop, ceil_mode=True)
    smooth_power = F.avg_pool1d(power, kernel_size=5, stride=1, padding=2)
    envelope = F.interpolate(smooth_power, samples, mode="linear")[:, 0].sqrt()
    # A floor 60 dB below the peak keeps a negative power from blowing up the pauses.
    floored = envelope + 1e-3 * envelope.amax(1, keepdim=True) + 1e-12
    return waveforms * floored ** _uniform(waveforms, _ENVELOPE_EXPONENTS)


def _in_a_room(waveforms: Tensor, rate: int) -> Tensor:
    """Play each waveform in a random room, whose response is the direct sound and a tail of decaying noise."""
    seconds = torch.arange(_LONGEST_RESPONSE_SECONDS * rate, device=waveforms.device) / rate
    decay = 10 ** (-3 * seconds / _uniform(waveforms, _REVERBERATION_SECONDS))
    tails = F.normalize(torch.randn_like(decay) * decay)
    responses = tails * 10 ** (-_uniform(waveforms, _DIRECT_DECIBELS) / 20)
    responses[:, 0] = 1
    return _convolved(waveforms, responses)


def _checked_probability(p: float) -> float:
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
    """Scale each changed waveform to the peak of its original, and give it that dtype."""
    original_peak = original.abs().amax(1, keepdim=True)
    changed_peak = changed.abs().amax(1, keepdim=True)
    gain = original_peak / changed_peak.clamp(min=1e-12)
    return (changed * gain).to(original.dtype)


def _some_rows(p: float, changed: Tensor, original: Tensor) -> Tensor:
    """Take each clip from `changed` with probability `p`, and otherwise from `original`."""
    is_chosen = torch.rand(_one_for_each_clip(original), device=original.device) < p
    return torch.where(is_chosen, changed, original)


def _one_for_each_clip(batch: Tensor) -> tuple[int, ...]:
    """Give the shape of one number for each clip that broadcasts against the batch."""
    return (len(batch),) + (1,) * (batch.ndim - 1)


def _uniform(clips: Tensor, bounds: tuple[float, float]) -> Tensor:
    """Draw `[batch, 1]` numbers between two bounds, on the clips' device."""
    return torch.empty(len(clips), 1, device=clips.device).uniform_(*bounds)


def _convolved(waveforms: Tensor, responses: Tensor) -> Tensor:
    """Convolve each waveform with its response, and cut off what rings on behind its end."""
    size = 1 << (waveforms.shape[1] + responses.shape[1]).bit_length()  # long enough that nothing wraps around
    spectrum = torch.fft.rfft(waveforms.float(), size) * torch.fft.rfft(responses, size)
    return torch.fft.irfft(spectrum, size)[:, : waveforms.shape[1]]


def _random_curves(clips: int, positions: Tensor, knots: int, deviation: float) -> Tensor:
    """Draw straight lines between Gaussian knots, at `positions` from 0 to 1. Each clip has its own deviation."""
    device = positions.device
    heights = torch.randn(clips, knots, device=device) * torch.rand(clips, 1, device=device) * deviation
    distances = positions * (knots - 1) - torch.arange(knots, device=device)[:, None]
    weights = (1 - distances.abs()).clamp(min=0)
    return heights @ weights
