"""Going through any number of clips for their predictions or embeddings, where a bad clip costs only its own result."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Generic, TypeVar

from ..classifier import AudioClassifier
from ..data.audio import AudioFileError
from ..data.columns import CLASSES, Columns
from ..data.manifest import Manifest, read_data
from ..data.segments import Recording, Segment
from ..progress import working
from ..runtime.hardware import Hardware
from .reading import trained_columns

Value = TypeVar("Value")

# Enough to fill a GPU's batches, and few enough that an interruption loses little.
_CLIPS_AT_ONCE = 256


@dataclass(frozen=True)
class Result(Generic[Value]):
    """What was computed for one clip.

    Attributes:
        row: The clip's row in the manifest.
        key: What tells this result from the others. It holds the `path` as the data spells it. It also holds `start`
            and `end` if any clip is a segment, and `channel` if any clip has one.
        value: The prediction, the embedding or the frames.
    """

    row: Any
    key: dict[str, Any]
    value: Value


def read_clips(
    classifier: AudioClassifier, data: Any, *, path_column: str | None = None, pattern: str | None = None
) -> Manifest:
    """Read files, folders and tables for their audio alone. Bad rows go to the manifest's `skipped`.

    Without `path_column`, paths are sought in the column that training used, and then in the usual ones.
    """
    trained = trained_columns(classifier, ())
    # The training's label and group are not read, and must not be taken for the times or the channel of a segment.
    kinds = {name: CLASSES for name in (trained.label, trained.group) if name} | dict(trained.kinds)
    columns = Columns(label=None, path=path_column or trained.path, pattern=pattern, kinds=kinds)
    optional = [] if path_column else ["path"]
    return read_data(data, columns, seed=None, optional=optional, skip_bad_rows=True)


def results_of(
    manifest: Manifest, compute: Callable[[list[Recording]], Iterable[Value]], on_skipped: Callable[[str], None]
) -> Iterator[Result[Value]]:
    """Yield each clip's result in order, computing a few hundred at a time.

    Several processes share the work, and each gets all results. The main one calls `on_skipped` for each problem.
    """
    hardware = Hardware()

    def report(problem: str) -> None:
        if hardware.is_main:
            on_skipped(problem)

    for problem in manifest.skipped:
        report(problem)
    positions = range(len(manifest))
    recordings = manifest.recordings()
    keys = _keys(manifest, recordings)
    at_once = _CLIPS_AT_ONCE * hardware.processes
    with working("Clips", len(manifest)) as step:
        for start in positions[::at_once]:
            chunk = positions[start : start + at_once]
            share_size = math.ceil(len(chunk) / hardware.processes)
            share = chunk[hardware.rank * share_size :][:share_size]
            own_outcomes = _outcomes(compute, [recordings[position] for position in share])
            outcomes = chain.from_iterable(hardware.from_all(own_outcomes))
            for position, outcome in zip(chunk, outcomes, strict=True):
                row = manifest.table.index[position]
                if isinstance(outcome, AudioFileError):
                    report(manifest.problem(row, outcome))
                else:
                    yield Result(row, keys[position], outcome)
            step.advance(len(chunk))


def _outcomes(
    compute: Callable[[list[Recording]], Iterable[Value]], recordings: list[Recording]
) -> list[Value | AudioFileError]:
    """Give a value or an error for each recording. After an error, halving the list finds the one that caused it."""
    if not recordings:
        return []
    try:
        return list(compute(recordings))
    except AudioFileError as error:
        if len(recordings) == 1:
            return [error]
    half = len(recordings) // 2
    return _outcomes(compute, recordings[:half]) + _outcomes(compute, recordings[half:])


def _keys(manifest: Manifest, recordings: list[Recording]) -> list[dict[str, Any]]:
    segments = [Segment.of(recording) for recording in recordings]
    has_channels = any(segment.channel is not None for segment in segments)
    keys = []
    for name, segment in zip(manifest.names(), segments, strict=True):
        key: dict[str, Any] = {"path": name}
        if manifest.segmented:
            key |= {"start": segment.start, "end": segment.end}
        if has_channels:
            key["channel"] = segment.channel
        keys.append(key)
    return keys
