"""Recordings of any length, as batches of windows that fit a model."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from torch import Tensor

from ..errors import InputError
from ..files import expanded
from .audio import as_waveform, iter_windows

# What goes into one batch, which bounds its memory.
_BATCH_WINDOWS, _BATCH_SECONDS = 32, 60

WindowBatch: TypeAlias = tuple[list[int], list[Tensor]]


def as_recordings(given: Any) -> list[Any]:
    """A path, an array or a tensor is one recording."""
    single = isinstance(given, str | os.PathLike | Tensor) or hasattr(given, "__array_interface__")
    return list(given) if isinstance(given, Iterable) and not single else [given]


def window_batches(recordings: list[Any], rate: int | None, sample_rate: int, window: int) -> Iterator[WindowBatch]:
    """Each batch comes with the number of the recording that each window is from. `rate` is that of arrays.

    The next batch is decoded while the model runs on this one.
    """
    batches = _batches(recordings, rate, sample_rate, window)
    with ThreadPoolExecutor(1) as decoder:
        coming = decoder.submit(lambda: next(batches, None))
        while (batch := coming.result()) is not None:
            coming = decoder.submit(lambda: next(batches, None))
            yield batch


def _batches(recordings: list[Any], rate: int | None, sample_rate: int, window: int) -> Iterator[WindowBatch]:
    owners: list[int] = []
    windows: list[Tensor] = []
    for owner, recording in enumerate(recordings):
        for piece in _windows(recording, rate, sample_rate, window):
            owners.append(owner)
            windows.append(piece)
            if len(windows) == _BATCH_WINDOWS or sum(map(len, windows)) >= _BATCH_SECONDS * sample_rate:
                yield owners, windows
                owners, windows = [], []
    if windows:
        yield owners, windows


def _windows(recording: Any, rate: int | None, sample_rate: int, window: int) -> Iterable[Tensor]:
    if isinstance(recording, str | os.PathLike):
        return iter_windows(expanded(recording), sample_rate, window)
    if not hasattr(recording, "__len__"):
        raise InputError(
            f"A {type(recording).__name__} is no recording. Pass a path, an array or a tensor, or a list of them."
        )
    if rate is None:
        raise InputError("An array does not say its rate. Pass it too, as in predict(array, sample_rate=16000).")
    return as_waveform(recording, rate, sample_rate).split(window)
