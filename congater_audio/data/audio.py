"""Audio files and arrays as mono float32 waveforms at a chosen rate."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import soxr
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import InputError
from ..files import StrPath
from .decoder import EMPTY, open_audio, refusal
from .decoder import AudioFileError as AudioFileError
from .samples import as_float, fault_of, mix_down

_MOST_CHANNELS = 64  # only tells an array's two axes apart; files may have more


def read_audio(path: StrPath, sample_rate: int) -> Tensor:
    """A whole file as `[samples]`, mixed down and resampled."""
    with open_audio(path) as file:
        return _join(_resampled(path, file.blocks(), sample_rate))


def iter_windows(path: StrPath, sample_rate: int, window: int) -> Iterator[Tensor]:
    """What `read_audio` gives, in consecutive pieces of `window` samples and in bounded memory.

    The last piece may be shorter.
    """
    if window < 1:
        raise InputError(f"A window needs at least one sample, not {window}.")
    with open_audio(path) as file:
        waiting: list[np.ndarray] = []
        for block in _resampled(path, file.blocks(), sample_rate):
            waiting.append(block)
            if sum(map(len, waiting)) >= window:
                samples = np.concatenate(waiting)
                whole = len(samples) - len(samples) % window
                yield from map(torch.tensor, samples[:whole].reshape(-1, window))
                waiting = [samples[whole:]]
        if any(map(len, waiting)):
            yield _join(waiting)


def read_crop(path: StrPath, sample_rate: int, samples: int, *, random: bool = False) -> tuple[Tensor, bool]:
    """At most `samples` samples of a file, and whether it had to be cropped for that.

    The crop is the middle, or lies at an offset drawn from torch's global generator. Only the crop is decoded,
    unless the header gives no length or a false one.
    """
    _check_rate(sample_rate)

    def offset(spare: int) -> int:
        return int((torch.rand((), dtype=torch.float64).item() if random else 0.5) * (spare + 1))

    with open_audio(path) as file:
        needed = math.ceil(samples * file.rate / sample_rate)
        if file.stated_samples <= needed:
            waveform = _join(_resampled(path, file.blocks(), sample_rate))
        elif (excerpt := file.excerpt(offset(file.stated_samples - needed), needed)) is not None:
            return _join(_resampled(path, [(file.rate, excerpt)], sample_rate))[:samples], True
        else:
            waveform = read_audio(path, sample_rate)
    if len(waveform) <= samples:
        return waveform, False
    start = offset(len(waveform) - samples)
    return waveform[start : start + samples].clone(), True


def measure_seconds(path: StrPath) -> float:
    """A file's duration. Raises `AudioFileError` for every file that `read_audio` would refuse."""
    with open_audio(path) as file:
        seconds = file.seconds()
    if not seconds:
        raise refusal(path, EMPTY)
    return seconds


def as_waveform(array_or_tensor: ArrayLike | Tensor, rate: int, sample_rate: int) -> Tensor:
    """Samples recorded at `rate` as mono `[samples]` at `sample_rate`.

    Takes `[samples]`, `[channels, samples]` or `[samples, channels]`. Integer PCM is scaled to [-1, 1).
    """
    _check_rate(rate)
    _check_rate(sample_rate)
    if isinstance(array_or_tensor, Tensor):
        tensor = array_or_tensor.detach().cpu()
        array_or_tensor = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    try:
        array = np.asarray(array_or_tensor)
    except ValueError as error:
        raise InputError("The waveform's rows differ in length. Pass one recording at a time.") from error
    channels = _frames_by_channels(as_float(array)).T
    if fault := fault_of(channels):
        raise InputError("The waveform {}. {}".format(*fault))
    samples = mix_down(channels)
    if rate != sample_rate:
        samples = soxr.resample(samples, rate, sample_rate)
    if len(samples) == 0:
        raise InputError(f"The waveform is shorter than one sample at {sample_rate} Hz. Check its rate.")
    return torch.from_numpy(samples)


def _frames_by_channels(array: np.ndarray) -> np.ndarray:
    if array.size == 0:
        raise InputError("The waveform is empty. Pass at least one sample.")
    if array.ndim == 1 or (array.ndim == 2 and 1 in array.shape):
        return array.reshape(-1, 1)
    if array.ndim == 2 and min(array.shape) <= _MOST_CHANNELS < max(array.shape):
        return array if array.shape[1] <= _MOST_CHANNELS else array.T
    raise InputError(
        f"A waveform of shape {list(array.shape)} has no clear time axis. Pass one recording as [samples], "
        f"[channels, samples] or [samples, channels], with at most {_MOST_CHANNELS} channels and more samples."
    )


def _check_rate(rate: int) -> None:
    if not 1 <= rate < math.inf:
        raise InputError(f"A sample rate is a positive number of hertz, such as 16000, not {rate}.")


def _resampled(path: StrPath, blocks: Iterable[tuple[int, np.ndarray]], sample_rate: int) -> Iterator[np.ndarray]:
    _check_rate(sample_rate)
    samples = 0
    for rate, run in groupby(blocks, itemgetter(0)):
        pieces: Iterator[np.ndarray] = (block for _, block in run)
        if rate != sample_rate:
            pieces = _through(soxr.ResampleStream(rate, sample_rate, num_channels=1), pieces)
        for piece in pieces:
            samples += len(piece)
            yield piece
    if samples == 0:
        raise refusal(path, EMPTY)


def _through(resampler: soxr.ResampleStream, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _join(blocks: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(list(blocks)))
