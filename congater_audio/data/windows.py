"""Recordings of any length, as batches of windows that fit a model."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import InputError
from .audio import as_waveform, iter_windows
from .segments import Segment

# A batch ends at either of these, which bounds its memory.
_BATCH_WINDOWS = 32
_BATCH_SECONDS = 60
_BATCHES_SORTED_TOGETHER = 4  # more would save little padding, and delay the first result


class _Window(NamedTuple):
    """A piece of a recording. `owner` is that recording's position in the list."""

    owner: int
    waveform: Tensor


def as_recordings(given: Any) -> list[Any]:
    """Make a list of one or several recordings. A path, a segment, an array or a tensor is one."""
    is_single = isinstance(given, str | os.PathLike | Tensor) or hasattr(given, "__array_interface__")
    if isinstance(given, Iterable) and not is_single:
        return list(given)
    return [given]


def window_batches(
    recordings: list[Any], array_rate: int | None, sample_rate: int, window: int
) -> Iterator[tuple[list[int], list[Tensor]]]:
    """Cut recordings into windows of up to `window` samples, and yield them in batches.

    Each batch is a list of the windows' recordings, by position, and a list of the windows. `array_rate` is the rate
    of those recordings that are arrays. The windows of a few batches are sorted by length, so that like ones run
    together; those of one recording stay in order. The next few batches are decoded while the model runs.
    """
    batch_samples = _BATCH_SECONDS * sample_rate
    pools = _in_groups(
        _all_windows(recordings, array_rate, sample_rate, window),
        _BATCHES_SORTED_TOGETHER * _BATCH_WINDOWS,
        _BATCHES_SORTED_TOGETHER * batch_samples,
    )
    for pool in _prefetched(pools):
        longest_first = sorted(pool, key=lambda piece: -len(piece.waveform))
        for batch in _in_groups(longest_first, _BATCH_WINDOWS, batch_samples):
            owners = [piece.owner for piece in batch]
            waveforms = [piece.waveform for piece in batch]
            yield owners, waveforms


def _prefetched(pools: Iterator[list[_Window]]) -> Iterator[list[_Window]]:
    """Yield each pool while a thread prepares the next."""

    def next_pool() -> list[_Window]:
        return next(pools, [])

    with ThreadPoolExecutor(1) as thread:
        pool = next_pool()
        while pool:
            upcoming = thread.submit(next_pool)
            yield pool
            pool = upcoming.result()


def _in_groups(windows: Iterable[_Window], most_windows: int, most_samples: int) -> Iterator[list[_Window]]:
    """Yield lists of windows, each of which ends on reaching one of the two limits."""
    group: list[_Window] = []
    samples = 0
    for window in windows:
        group.append(window)
        samples += len(window.waveform)
        if len(group) == most_windows or samples >= most_samples:
            yield group
            group = []
            samples = 0
    if group:
        yield group


def _all_windows(recordings: list[Any], array_rate: int | None, sample_rate: int, window: int) -> Iterator[_Window]:
    for owner, recording in enumerate(recordings):
        for waveform in _windows_of(recording, array_rate, sample_rate, window):
            yield _Window(owner, waveform)


def _windows_of(recording: Any, array_rate: int | None, sample_rate: int, window: int) -> Iterable[Tensor]:
    if isinstance(recording, str | os.PathLike | Segment):
        return iter_windows(recording, sample_rate, window)
    if not hasattr(recording, "__len__"):
        raise InputError(
            f"A {type(recording).__name__} is no recording. Pass a path, an array or a tensor, or a list of them."
        )
    if array_rate is None:
        raise InputError("An array does not say its rate. Pass it too, as in predict(array, sample_rate=16000).")
    return as_waveform(recording, array_rate, sample_rate).split(window)
