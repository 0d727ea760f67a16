"""Parts of long recordings, and the columns of a table that name them."""

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeAlias

import pandas as pd

from ..errors import InputError
from ..files import StrPath
from .numeric import as_cells, as_numbers, from_cells
from .report import quoted, unusable_rows
from .text import find_column, same_name

TIMES = ("start", "end")
_OTHER_NAMES = ("start", "offset", "onset", "begin", "start_time", "begin_time", "start_seconds", "start_ms", "t_start")
_DATE = r"\d+[-./]\d+[-./]\d+"  # when a whole file was recorded
_END_TOLERANCE = 0.1  # tables round their times, and decoders differ on the end of a lossy file
_IF_CUT = "If the files are already cut, rename the columns of times."
PAST_THE_END = ("lies past the end of its file", f"Give times in seconds. {_IF_CUT}")


@dataclass(frozen=True)
class Segment:
    """The part of a file from `start` to `end` in seconds, or to its own end. It is read wherever a path is."""

    path: StrPath
    start: float = 0.0
    end: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.start < (math.inf if self.end is None else self.end) or self.end == math.inf:
            raise InputError(f"{self} is no segment. Give seconds from 0, with the end after the start.")

    @classmethod
    def of(cls, recording: "Recording") -> "Segment":
        return recording if isinstance(recording, Segment) else cls(recording)

    def lies_within(self, seconds: float) -> bool:
        return self.start < seconds and (self.end or 0) <= seconds + _END_TOLERANCE

    def __str__(self) -> str:
        return f"{self.path} from {self.start:.10g} s" + ("" if self.end is None else f" to {self.end:.10g} s")


Recording: TypeAlias = StrPath | Segment


def recordings_of(table: pd.DataFrame, *, segmented: bool) -> list[Recording]:
    """Each row's `path`, or with the columns of `parse_times` its segment."""
    if not segmented:
        return table["path"].tolist()
    rows = zip(table["path"], table["start"], table["end"], strict=True)
    return [Segment(path, float(start or 0), float(end) if end else None) for path, start, end in rows]


def parse_times(
    cells: pd.DataFrame, paths: pd.Series, in_use: Collection[str] = ()
) -> tuple[pd.DataFrame, pd.Series, list[str]]:
    """Text columns `start` and `end` if the table names segments; which rows' times can be used; and the problems.

    `duration` alone describes a whole file, as in NeMo's tables. Columns `in_use` have another meaning.
    """
    free = cells.loc[:, [not any(same_name(name, used) for used in in_use) for name in cells.columns]]
    for names in (TIMES, ("offset", "duration"), ("start", "duration")):
        first, second = (find_column(free, name) for name in names)
        if first is not None and second is not None and not first.str.match(_DATE).any():
            break
    else:
        _warn_of_other_times(free, paths)
        return pd.DataFrame(index=cells.index), pd.Series(True, index=cells.index), []
    # As one column, so that a cell of either shows what a comma means.
    both = pd.concat([first, second], keys=names)
    both.index = pd.Index([f"{row}, {name}" for name, row in both.index])
    numbers = as_numbers(both, ", ".join(names), f"Write times in seconds, such as 83.5. {_IF_CUT}").to_numpy()
    start, end = (pd.Series(half, index=cells.index) for half in numbers.reshape(2, -1))
    start = start.fillna(0)
    end = end if names == TIMES else (start + end).round(9)
    times = pd.DataFrame({"start": as_cells(start), "end": as_cells(end)})
    shown, negative, backwards = times["start"] + " to " + times["end"], start < 0, end <= start
    problems = unusable_rows(shown[negative], "The segment starts before 0 s", "Correct its times.")
    problems += unusable_rows(
        shown[backwards & ~negative], "The segment does not end after it starts", "Correct its times."
    )
    return times, ~(negative | backwards), problems


def segment_seconds(rows: pd.DataFrame, file_seconds: pd.Series) -> tuple[pd.Series, list[str]]:
    """Each segment's length, and the problem of those that lie past their file's end."""
    start, end = from_cells(rows["start"]), from_cells(rows["end"])
    late = (start >= file_seconds) | (end > file_seconds + _END_TOLERANCE)
    shown = (rows["start"] + " to " + rows["end"] + " of " + as_cells(file_seconds.round(3)) + " s")[late]
    problems = unusable_rows(shown, f"The segment {PAST_THE_END[0]}", PAST_THE_END[1])
    return end.fillna(file_seconds).clip(upper=file_seconds) - start, problems


def _warn_of_other_times(cells: pd.DataFrame, paths: pd.Series) -> None:
    """Rows of one file that differ in what looks like a time would silently give the same result."""
    timelike = [name for name in cells.columns if any(same_name(name, other) for other in _OTHER_NAMES)]
    if timelike and cells[timelike].groupby(paths).nunique().max(axis=None) > 1:
        warnings.warn(
            f"Rows of one file differ in {quoted(timelike)}, but each is read as the whole file. For segments, "
            "give the columns start and end, or offset and duration, in seconds.",
            stacklevel=2,
        )
