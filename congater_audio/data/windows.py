"""Recordings of any length, as batches of windows that fit a model."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from torch import Tensor

from ..errors import InputError
from .audio import as_waveform, iter_windows
from .segments import Segment

# What goes into one batch, which bounds its memory.
_BATCH_WINDOWS, _BATCH_SECONDS = 32, 60
_BATCHES_SORTED = 4

Window: TypeAlias = tuple[int, Tensor]
WindowBatch: TypeAlias = tuple[list[int], list[Tensor]]


def as_recordings(given: Any) -> list[Any]:
    """A path, a segment, an array or a tensor is one recording."""
    single = isinstance(given, str | os.PathLike | Tensor) or hasattr(given, "__array_interface__")
    return list(given) if isinstance(given, Iterable) and not single else [given]


def window_batches(recordings: list[Any], rate: int | None, sample_rate: int, window: int) -> Iterator[WindowBatch]:
    """Each batch comes with the number of the recording that each window is from. `rate` is that of arrays.

    A few batches' windows are sorted by length, so that like ones run together; those of one recording stay in order.
    The next few are decoded while the model runs on these.
    """
    windows = (
        (owner, piece) for owner, one in enumerate(recordings) for piece in _windows(one, rate, sample_rate, window)
    )
    samples = _BATCH_SECONDS * sample_rate
    pools = _filled(windows, _BATCHES_SORTED * _BATCH_WINDOWS, _BATCHES_SORTED * samples)
    with ThreadPoolExecutor(1) as decoder:
        coming = decoder.submit(lambda: next(pools, None))
        while (pool := coming.result()) is not None:
            coming = decoder.submit(lambda: next(pools, None))
            for batch in _filled(sorted(pool, key=lambda one: -len(one[1])), _BATCH_WINDOWS, samples):
                yield [owner for owner, _ in batch], [piece for _, piece in batch]


def _filled(windows: Iterable[Window], count: int, samples: int) -> Iterator[list[Window]]:
    """Lists that each end on reaching `count` windows or `samples` samples."""
    taken: list[Window] = []
    for window in windows:
        taken.append(window)
        if len(taken) == count or sum(len(piece) for _, piece in taken) >= samples:
            yield taken
            taken = []
    if taken:
        yield taken


def _windows(recording: Any, rate: int | None, sample_rate: int, window: int) -> Iterable[Tensor]:
    if isinstance(recording, str | os.PathLike | Segment):
        return iter_windows(recording, sample_rate, window)
    if not hasattr(recording, "__len__"):
        raise InputError(
            f"A {type(recording).__name__} is no recording. Pass a path, an array or a tensor, or a list of them."
        )
    if rate is None:
        raise InputError("An array does not say its rate. Pass it too, as in predict(array, sample_rate=16000).")
    return as_waveform(recording, rate, sample_rate).split(window)
