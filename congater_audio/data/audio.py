"""Audio files and arrays as mono float32 waveforms at a chosen rate."""

import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
import soxr
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import InputError
from ..files import StrPath, expanded
from .decoder import EMPTY, Decoder, open_audio, refusal
from .decoder import AudioFileError as AudioFileError
from .samples import as_float, fault_of, mix_down
from .segments import PAST_THE_END, Recording, Segment

_MOST_CHANNELS = 64  # only tells an array's two axes apart; files may have more
_FILES_PER_TASK = 64


def read_audio(path: Recording, sample_rate: int) -> Tensor:
    """A whole file, or a `Segment` of one, as `[samples]`, mixed down and resampled."""
    return _join(_blocks(path, sample_rate))


def iter_windows(path: Recording, sample_rate: int, window: int) -> Iterator[Tensor]:
    """What `read_audio` gives, in consecutive pieces of `window` samples and in bounded memory.

    The last piece may be shorter.
    """
    if window < 1:
        raise InputError(f"A window needs at least one sample, not {window}.")
    waiting: list[np.ndarray] = []
    for block in _blocks(path, sample_rate):
        waiting.append(block)
        if sum(map(len, waiting)) >= window:
            samples = np.concatenate(waiting)
            whole = len(samples) - len(samples) % window
            yield from map(torch.tensor, samples[:whole].reshape(-1, window))
            waiting = [samples[whole:]]
    if any(map(len, waiting)):
        yield _join(waiting)


def read_crop(path: Recording, sample_rate: int, samples: int, place: float = 0.5) -> tuple[Tensor, bool]:
    """At most `samples` samples of a recording, and whether it had to be cropped for that.

    `place` moves the crop from the start, at 0, towards the end, at 1. Only the crop is decoded, unless the header
    gives no length or a false one.
    """
    _check_rate(sample_rate)
    part = Segment.of(path)
    with open_audio(expanded(part.path), again=part is path) as file:
        needed = math.ceil(samples * file.rate / sample_rate)
        last = file.stated_samples if part.end is None else round(part.end * file.rate)
        spare = last - round(part.start * file.rate) - needed
        if spare > 0 and (part.end is not None or file.has_stated_length()):
            start = part.start + int(place * (spare + 1)) / file.rate
            crop = _join(_resampled(file.blocks(start, start + needed / file.rate), sample_rate))
            if len(crop) >= samples:
                return crop[:samples], True
        waveform = _join(_whole(path, file, sample_rate))
    if len(waveform) <= samples:
        return waveform, False
    first = int(place * (len(waveform) - samples + 1))
    return waveform[first : first + samples].clone(), True


def measure_seconds(path: StrPath) -> float:
    """A file's duration. Raises `AudioFileError` for every file that `read_audio` would refuse."""
    with open_audio(expanded(path)) as file:
        seconds = file.seconds()
    if not seconds:
        raise refusal(path, EMPTY)
    return seconds


def measure_files(paths: Iterable[str]) -> dict[str, float | AudioFileError]:
    """Each file's duration or its fault, from a few threads."""

    def outcome(path: str) -> float | AudioFileError:
        try:
            return measure_seconds(path)
        except AudioFileError as error:
            return refusal(path, (error.cause, error.fix))  # without the traceback, which holds decoded audio

    distinct = list(dict.fromkeys(paths))
    tasks = [distinct[start : start + _FILES_PER_TASK] for start in range(0, len(distinct), _FILES_PER_TASK)]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        outcomes = pool.map(lambda task: list(map(outcome, task)), tasks)
        return dict(zip(distinct, chain.from_iterable(outcomes), strict=True))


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


def _blocks(recording: Recording, sample_rate: int) -> Iterator[np.ndarray]:
    _check_rate(sample_rate)
    with open_audio(expanded(Segment.of(recording).path), again=isinstance(recording, Segment)) as file:
        yield from _whole(recording, file, sample_rate)


def _whole(recording: Recording, file: Decoder, sample_rate: int) -> Iterator[np.ndarray]:
    """All of a recording, which is refused at the end if it had less than it should."""
    part, samples = Segment.of(recording), 0
    for block in _resampled(file.blocks(part.start, part.end or math.inf), sample_rate):
        samples += len(block)
        yield block
    if not part.lies_within(part.start + samples / sample_rate):
        raise refusal(recording, PAST_THE_END if part.start or part.end else EMPTY)


def _resampled(blocks: Iterable[tuple[int, np.ndarray]], sample_rate: int) -> Iterator[np.ndarray]:
    for rate, run in groupby(blocks, itemgetter(0)):
        pieces = (block for _, block in run)
        yield from pieces if rate == sample_rate else _through(soxr.ResampleStream(rate, sample_rate, 1), pieces)


def _through(resampler: soxr.ResampleStream, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    yield from map(resampler.resample_chunk, blocks)
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _join(blocks: Iterable[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate([*blocks, np.empty(0, np.float32)]))
