"""Parts of recordings, and the columns of a table that name them."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import pandas as pd

from ..errors import InputError
from ..files import StrPath
from .numeric import as_cells, as_numbers, filled_cells
from .report import name_cells, quoted, unusable_rows
from .text import find_column, is_among

TIMES = ("start", "end")
CHANNEL = "file:channel"
"""The key of a row's channel in a manifest's table. It leaves the name `channel` free for a domain."""

END_TOLERANCE_SECONDS = 0.1  # tables round their times, and decoders differ on the end of a lossy file
IF_ALREADY_CUT = "If the files are already cut, rename the columns of times."

# The words by which Raven, BirdNET, DCASE, NeMo, Audacity's exports and AudioSet call a segment's times.
_ROLE_OF_WORD = {
    **dict.fromkeys(["start", "begin", "onset", "tmin"], "start"),
    **dict.fromkeys(["end", "stop", "tmax"], "end"),
    **dict.fromkeys(["duration", "dur"], "duration"),
    "offset": "offset",  # the end beside an onset, and the start beside a duration
}
_TIME_NAME = re.compile(
    r"(?:t|time|seg|segment|event|clip)?"
    rf"(?P<word>{'|'.join(_ROLE_OF_WORD)})"
    r"(?:time)?(?:in)?"
    r"(?:s|secs?|seconds?|(?P<milliseconds>ms|msecs?|milliseconds?))?"
)
# These words make a column look like a place in a recording, unless one of `_NO_TIME_WORDS` stands beside them.
_EDGE_WORDS = {"start", "starts", "begin", "onset", "offset", "end", "ends", "stop", "tmin", "tmax"}
_MOMENT_WORDS = {"time", "times", "timestamp", "timecode", "position", "from", "to", "t0", "t1"}
_UNIT_WORDS = {"s", "sec", "secs", "seconds", "ms", "samples"}
_NO_TIME_WORDS = {"freq", "frequency", "hz", "khz", "db", "dc", "gain", "year", "date", "day", "utc"}

_DATE = r"\d+[-./]\d+[-./]\d+"
_TIME_CELL = r"[+-]?[\d:.,]+\s*(?:s|sec|ms)?"
_LONGEST_RECORDING_SECONDS = 1e9  # a larger number counts the seconds since 1970
_CHANNEL_CELL = r"[+-]?\d+(?:\.0)?|[ablr]|left|right|ch(?:annel)?[ _]?\d+"


@dataclass(frozen=True)
class Segment:
    """A part of an audio file, which can be given wherever a path can.

    `start` and `end` are the seconds that a player shows. Without an `end`, the segment lasts to the end of the file.
    `channel` counts from 0. Without one, all channels are mixed.
    """

    path: StrPath
    start: float = 0.0
    end: float | None = None
    channel: int | None = None

    def __post_init__(self) -> None:
        ends_later = self.end is None or self.start < self.end < math.inf
        if not (0 <= self.start < math.inf and ends_later):
            raise InputError(f"{self} is no segment. Give seconds from 0, with the end after the start.")
        if self.channel is not None and self.channel < 0:
            raise InputError(f"{self} is no segment. Channels are counted from 0.")

    @classmethod
    def of(cls, recording: "Recording") -> "Segment":
        """Return a segment as it is, and a path as the segment that covers its whole file."""
        if isinstance(recording, Segment):
            return recording
        return cls(recording)

    def lies_within(self, seconds: float) -> bool:
        """Tell whether a file of this length holds the segment."""
        return self.start < seconds and (self.end or 0) <= seconds + END_TOLERANCE_SECONDS

    def __str__(self) -> str:
        text = str(self.path)
        if self.channel is not None:
            text += f" channel {self.channel}"
        if self.channel is None or self.start or self.end is not None:
            text += f" from {self.start:.10g} s"
        if self.end is not None:
            text += f" to {self.end:.10g} s"
        return text


Recording: TypeAlias = StrPath | Segment


class Parts(NamedTuple):
    """Which part of its file each row of a table names."""

    cells: pd.DataFrame
    """The text columns `start` and `end` if the table gives times, and `CHANNEL` if it gives channels."""
    is_usable: pd.Series
    problems: list[str]


def parse_parts(cells: pd.DataFrame, paths: pd.Series, in_use: Collection[str] = ()) -> Parts:
    """Read the times and the channel of each row. The columns `in_use` have another meaning.

    A column that looks like a time but cannot be read as one is refused, because passing over it would silently give
    the wrong stretch of audio.
    """
    parts = pd.DataFrame(index=cells.index)
    is_usable = pd.Series(True, index=cells.index)
    problems = []

    is_free = [not is_among(name, in_use) for name in cells.columns]
    times = _read_times(cells.loc[:, is_free], paths)
    if times is not None:
        start, end = times
        parts["start"] = as_cells(start)
        parts["end"] = as_cells(end)
        spans = parts["start"] + " to " + parts["end"]
        is_negative = start < 0
        is_backwards = (end <= start) & ~is_negative
        fix = "Correct its times."
        problems += unusable_rows(spans[is_negative], "The segment starts before 0 s", fix)
        problems += unusable_rows(spans[is_backwards], "The segment does not end after it starts", fix)
        is_usable &= ~(is_negative | is_backwards)

    channels = _channel_column(cells, paths, in_use)
    if channels is not None:
        numbers = channels.where(channels.str.fullmatch(r"[0-9]{1,5}(?:\.0)?")).astype(float)
        if channels.name == "Channel" and {"Selection", "View"} <= set(cells.columns):
            numbers -= 1  # this is the header of Raven, which counts channels from 1
        is_wrong = (channels != "") & ~(numbers >= 0)
        parts[CHANNEL] = as_cells(numbers.mask(is_wrong))
        fix = "Count a file's channels from 0. If the column means something else, rename it."
        problems += unusable_rows(channels[is_wrong], "The channel is unknown", fix)
        is_usable &= ~is_wrong
    return Parts(parts, is_usable, problems)


def _channel_column(cells: pd.DataFrame, paths: pd.Series, in_use: Collection[str]) -> pd.Series | None:
    """Find the column `channel`, unless it describes the clips, as with `phone` and `studio`."""
    column = find_column(cells, "channel")
    if column is None or not column.str.fullmatch(_CHANNEL_CELL, case=False).any():
        return None
    if is_among("channel", in_use) and not _differs_within_a_file(column, paths):
        return None
    return column


def _read_times(cells: pd.DataFrame, paths: pd.Series) -> tuple[pd.Series, pd.Series] | None:
    """Give each row's start and end in seconds, or None if the rows are whole files. An open end is NaN."""
    cells = _without_dates(cells, paths)
    columns_of_role = _columns_by_role(cells)
    pair = _pair_of_roles(columns_of_role)
    if pair is None:
        _refuse_unread_times(cells, paths)
        return None
    start_name, end_name = (columns_of_role[role][0] for role in pair)
    start, end = _as_seconds(cells[start_name], cells[end_name])

    # Under our own two names the user has chosen. Other spellings count only if no column competes with them.
    if not (is_among(start_name, TIMES) and is_among(end_name, TIMES)):
        repeats = [name for name in cells if cells[name].equals(cells[start_name])]
        others = cells.drop(columns=[end_name, *repeats])
        rivals = [name for name in others if _words(name) & _EDGE_WORDS]
        _refuse_unread_times(others[rivals], paths)

    start = start.fillna(0)
    if pair[1] == "duration":
        end = (start + end).round(9)
    return start, end


def _without_dates(cells: pd.DataFrame, paths: pd.Series) -> pd.DataFrame:
    """Drop the columns of times that hold only dates, which say when a whole file was recorded.

    A date among numbers is a cell that a spreadsheet has spoilt. Its column stays, so that the cell is reported.
    """
    dated = []
    for names in _columns_by_role(cells).values():
        for name in names:
            filled = filled_cells(cells[name])
            if len(filled) and filled.str.match(_DATE).all() and not _differs_within_a_file(filled, paths):
                dated.append(name)
    return cells.drop(columns=dated)


def _columns_by_role(cells: pd.DataFrame) -> dict[str, list[str]]:
    """Sort the columns with a known name of a time by their role. The plainest name of each role comes first."""
    columns_of_role: dict[str, list[str]] = {}
    for name in sorted(cells.columns, key=lambda name: not is_among(name, TIMES)):
        match = _match_time_name(name)
        if match:
            columns_of_role.setdefault(_ROLE_OF_WORD[match["word"]], []).append(name)
    return columns_of_role


def _pair_of_roles(columns_of_role: dict[str, list[str]]) -> tuple[str, str] | None:
    """Choose the two roles that give a segment. A duration alone describes a whole file, as in NeMo's tables."""
    pairs = [("start", "end"), ("start", "duration"), ("offset", "duration")]
    if any("onset" in name.lower() for name in columns_of_role.get("start", ())):
        pairs.insert(1, ("start", "offset"))
    for first, second in pairs:
        if first in columns_of_role and second in columns_of_role:
            return first, second
    return None


def _as_seconds(first: pd.Series, second: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Read two columns of times as one, so that a cell of either shows what a comma means in both."""
    cells = pd.concat([first, second], keys=[first.name, second.name])
    cells.index = pd.Index([f"{row}, {name}" for name, row in cells.index])
    fix = f"Write times in seconds, such as 83.5. {IF_ALREADY_CUT}"
    halves = as_numbers(cells, f"{first.name}, {second.name}", fix).to_numpy().reshape(2, -1)
    seconds = []
    for column, numbers in zip((first, second), halves, strict=True):
        match = _match_time_name(str(column.name))
        if match and match["milliseconds"]:
            numbers = numbers / 1000
        seconds.append(pd.Series(numbers, index=column.index))
    return seconds[0], seconds[1]


def _refuse_unread_times(cells: pd.DataFrame, paths: pd.Series) -> None:
    names = [name for name in cells if _looks_like_times(cells[name], paths)]
    if not names:
        return
    example = name_cells(filled_cells(cells[names[0]]).iloc[:1])
    raise InputError(
        f"It is unclear whether {quoted(names)} says which part of a file a row is: {example}. "
        "For segments, give the columns start and end, or offset and duration, in seconds. "
        f"If it means something else, rename it or give kinds={{{names[0]!r}: 'numbers'}}."
    )


def _looks_like_times(column: pd.Series, paths: pd.Series) -> bool:
    """Tell by its name and its cells whether a column may hold places in the recordings."""
    words = _words(str(column.name))
    match = _match_time_name(str(column.name))
    names_an_edge = bool(words & _EDGE_WORDS) or bool(match and _ROLE_OF_WORD[match["word"]] != "duration")
    if words & _NO_TIME_WORDS or not (names_an_edge or words & _MOMENT_WORDS):
        return False
    filled = filled_cells(column)
    if _differs_within_a_file(filled, paths):
        return bool(filled.str.contains(r"\d").any())
    if not names_an_edge and not words <= _MOMENT_WORDS | _UNIT_WORDS:
        return False  # such as a reaction time
    times = filled[filled.str.fullmatch(_TIME_CELL) & ~filled.str.match(_DATE)]
    numbers = pd.to_numeric(times, errors="coerce")
    is_harmless = (numbers == 0) | (numbers > _LONGEST_RECORDING_SECONDS)
    return not is_harmless.all()


def _differs_within_a_file(column: pd.Series, paths: pd.Series) -> bool:
    return bool((column.groupby(paths).nunique() > 1).any())


def _match_time_name(name: str) -> re.Match[str] | None:
    return _TIME_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower()))


def _words(name: str) -> set[str]:
    """Split a column's name at signs and at capitals, as in `Begin Time (s)` and `startFrame`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r"[a-z]+\d*", spaced.lower()))
