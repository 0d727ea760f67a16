"""Audio files and arrays as mono float32 waveforms at a chosen rate.

`sample_rate` is always the rate that the caller wants, and `rate` the one that the sound has. A
`Recording` is a file's path or a `Segment` of a file.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from itertools import chain, groupby
from typing import NamedTuple, TypeVar

import numpy as np
import soxr
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..errors import InputError
from ..files import StrPath, expanded
from .decoder import EMPTY, NO_SUCH_CHANNEL, AudioFileError, Block, Decoder, open_audio, refusal
from .samples import Fault, as_float, fault_of, mix_down
from .segments import IF_ALREADY_CUT, Recording, Segment

PAST_THE_END = Fault("lies past the end of its file", f"Give times in seconds. {IF_ALREADY_CUT}")

_MOST_CHANNELS = 64  # this only tells an array's two axes apart; files may have more
_MOST_THREADS = 8  # more would only wait for the disk
_FILES_PER_TASK = 64  # a task for each file would cost as much as reading a WAV header

Result = TypeVar("Result")


class FileSize(NamedTuple):
    """The duration and the number of channels of a file's sound."""

    seconds: float
    channels: int

    def error_for(self, segment: Segment) -> AudioFileError | None:
        """Return the error of a segment that this file does not hold, or None if it holds it."""
        if not segment.lies_within(self.seconds):
            return refusal(segment, PAST_THE_END)
        if segment.channel is not None and segment.channel >= self.channels:
            return refusal(segment.path, NO_SUCH_CHANNEL)
        return None


def read_audio(path: Recording, sample_rate: int) -> Tensor:
    """Read a whole file, or a `Segment` of one, as `[samples]`, mixed down and resampled."""
    return _joined(_iter_blocks(path, sample_rate))


def iter_windows(path: Recording, sample_rate: int, window: int) -> Iterator[Tensor]:
    """Yield what `read_audio` gives, in pieces of `window` samples and in bounded memory. The last may be shorter."""
    if window < 1:
        raise InputError(f"A window needs at least one sample, not {window}.")
    waiting: list[np.ndarray] = []
    for block in _iter_blocks(path, sample_rate):
        waiting.append(block)
        if sum(map(len, waiting)) < window:
            continue
        samples = np.concatenate(waiting)
        used = len(samples) - len(samples) % window
        yield from map(torch.tensor, samples[:used].reshape(-1, window))
        waiting = [samples[used:]]
    if any(map(len, waiting)):
        yield _joined(waiting)


def read_crop(path: Recording, sample_rate: int, samples: int, place: float = 0.5) -> tuple[Tensor, bool]:
    """Read at most `samples` samples of a recording, and tell whether it had to be cropped for that.

    `place` is at least 0 and below 1, and moves the crop from the recording's start to its end.

    Usually only the crop is decoded. A compressed file is decoded whole once, to learn its true length. A file whose
    header understates its length may be decoded whole each time.
    """
    _check_rate(sample_rate)
    segment = Segment.of(path)
    with _opened(path) as file:
        needed = math.ceil(samples * file.rate / sample_rate)
        spare = _spare_samples(file, segment, needed)
        if spare > 0:
            start = segment.start + int(place * (spare + 1)) / file.rate
            blocks = file.blocks(start, start + needed / file.rate, segment.channel)
            crop = _joined(_resampled(blocks, sample_rate))
            if len(crop) >= samples:
                return crop[:samples], True
        # The recording is short, or its stated length was wrong, so that the crop came out short.
        waveform = _joined(_all_blocks(path, file, sample_rate))
    if len(waveform) <= samples:
        return waveform, False
    first = int(place * (len(waveform) - samples + 1))
    return waveform[first : first + samples].clone(), True


def measure_seconds(path: StrPath) -> float:
    """Give a file's duration. It raises `AudioFileError` for every file that `read_audio` would refuse."""
    return _measure(path).seconds


def measure_files(paths: Iterable[str]) -> dict[str, FileSize | AudioFileError]:
    """Give each different path the size of its sound, or the error that reading it would raise."""

    def size_or_error(path: str) -> FileSize | AudioFileError:
        try:
            return _measure(path)
        except AudioFileError as error:
            return refusal(path, error.fault)  # anew, since the traceback holds decoded audio

    return for_each_file(size_or_error, paths)


def for_each_file(function: Callable[[str], Result], paths: Iterable[str]) -> dict[str, Result]:
    """Call `function` once for each different path, from a few threads, and return the results by path."""

    def run_task(task: list[str]) -> list[Result]:
        return [function(path) for path in task]

    distinct = list(dict.fromkeys(paths))
    tasks = [distinct[start : start + _FILES_PER_TASK] for start in range(0, len(distinct), _FILES_PER_TASK)]
    with ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1)) as pool:
        results = chain.from_iterable(pool.map(run_task, tasks))
        return dict(zip(distinct, results, strict=True))


def as_waveform(array_or_tensor: ArrayLike | Tensor, rate: int, sample_rate: int) -> Tensor:
    """Convert samples that were recorded at `rate` to mono `[samples]` at `sample_rate`.

    It takes `[samples]`, `[channels, samples]` or `[samples, channels]`. Integer PCM is scaled to [-1, 1).
    """
    _check_rate(rate)
    _check_rate(sample_rate)
    samples = mix_down(as_channels(array_or_tensor))
    if rate != sample_rate:
        samples = soxr.resample(samples, rate, sample_rate)
    if len(samples) == 0:
        raise InputError(f"The waveform is shorter than one sample at {sample_rate} Hz. Check its rate.")
    return torch.from_numpy(samples)


def as_channels(array_or_tensor: ArrayLike | Tensor) -> np.ndarray:
    """Check what `as_waveform` takes, and convert it to float32 `[channels, samples]`."""
    channels = _channels_first(as_float(_as_array(array_or_tensor)))
    fault = fault_of(channels)
    if fault:
        raise InputError(f"The waveform {fault.cause}. {fault.fix}")
    return channels


def _as_array(array_or_tensor: ArrayLike | Tensor) -> np.ndarray:
    if isinstance(array_or_tensor, Tensor):
        tensor = array_or_tensor.detach().cpu()
        if tensor.is_floating_point():
            tensor = tensor.float()  # NumPy has no bfloat16
        return tensor.numpy()
    try:
        return np.asarray(array_or_tensor)
    except ValueError as error:
        raise InputError("The waveform's rows differ in length. Pass one recording at a time.") from error


def _channels_first(array: np.ndarray) -> np.ndarray:
    if array.size == 0:
        raise InputError("The waveform is empty. Pass at least one sample.")
    if array.ndim == 1 or (array.ndim == 2 and 1 in array.shape):
        return array.reshape(1, -1)
    if array.ndim == 2 and array.shape[0] <= _MOST_CHANNELS < array.shape[1]:
        return array
    if array.ndim == 2 and array.shape[1] <= _MOST_CHANNELS < array.shape[0]:
        return array.T
    raise InputError(
        f"A waveform of shape {list(array.shape)} has no clear time axis. Pass one recording as [samples], "
        f"[channels, samples] or [samples, channels], with at most {_MOST_CHANNELS} channels and more samples."
    )


def _check_rate(rate: int) -> None:
    if not 1 <= rate < math.inf:
        raise InputError(f"A sample rate is a positive number of hertz, such as 16000, not {rate}.")


def _opened(recording: Recording) -> AbstractContextManager[Decoder]:
    """Open a recording's file. That of a segment stays open, since more of its segments are likely to follow."""
    path = expanded(Segment.of(recording).path)
    return open_audio(path, keep_open=isinstance(recording, Segment))


def _spare_samples(file: Decoder, segment: Segment, needed: int) -> int:
    """Count the samples that a segment has beyond the `needed` ones, at its file's own rate."""
    earliest_crop_end = round(segment.start * file.rate) + needed
    if segment.end is not None:
        return round(segment.end * file.rate) - earliest_crop_end
    if file.stated_samples <= earliest_crop_end:
        return 0  # the file is likely to be read whole, so measuring it first would be wasted
    return file.true_samples() - earliest_crop_end


def _measure(path: StrPath) -> FileSize:
    with open_audio(expanded(path)) as file:
        size = FileSize(file.checked_seconds(), file.channels)
    if not size.seconds:
        raise refusal(path, EMPTY)
    return size


def _iter_blocks(recording: Recording, sample_rate: int) -> Iterator[np.ndarray]:
    """Yield what `read_audio` gives, in consecutive pieces of a few seconds."""
    _check_rate(sample_rate)
    with _opened(recording) as file:
        yield from _all_blocks(recording, file, sample_rate)


def _all_blocks(recording: Recording, file: Decoder, sample_rate: int) -> Iterator[np.ndarray]:
    """Yield all of a recording, and refuse it at the end if the file held less than it should."""
    segment = Segment.of(recording)
    blocks = file.blocks(segment.start, segment.end or math.inf, segment.channel)
    sample_count = 0
    for block in _resampled(blocks, sample_rate):
        sample_count += len(block)
        yield block
    seconds_reached = segment.start + sample_count / sample_rate
    if segment.lies_within(seconds_reached):
        return
    if segment.start or segment.end:
        raise refusal(recording, PAST_THE_END)
    raise refusal(recording, EMPTY)


def _resampled(blocks: Iterable[Block], sample_rate: int) -> Iterator[np.ndarray]:
    """Yield the blocks' samples at `sample_rate`. Their own rate may change where two files were joined."""
    for rate, blocks_at_rate in groupby(blocks, lambda block: block.rate):
        pieces = (block.samples for block in blocks_at_rate)
        if rate == sample_rate:
            yield from pieces
            continue
        resampler = soxr.ResampleStream(rate, sample_rate, num_channels=1)
        yield from map(resampler.resample_chunk, pieces)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def _joined(blocks: Iterable[np.ndarray]) -> Tensor:
    nothing = np.empty(0, np.float32)  # there may be no block
    return torch.from_numpy(np.concatenate([*blocks, nothing]))
