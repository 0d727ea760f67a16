"""The clips in any mix of files, folders and tables, where a bad one costs only its own result."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..defaults import PATH_COLUMN
from ..files import expanded
from .audio import measure_files
from .columns import parse_paths, pick_columns
from .decoder import AudioFileError, refusal
from .records import is_unpacked
from .segments import PAST_THE_END, Recording, Segment, parse_times, recordings_of
from .sources import TABLE_SUFFIXES, Source, read_source
from .text import find_column, plain_text, same_name


@dataclass(frozen=True)
class ListedClip:
    path: str
    """As results name it: as its table spells it, or as it was found from the command line."""
    recording: Recording
    cells: dict[str, str] = field(default_factory=dict)
    """The other columns of its table."""
    row: str = ""
    """Where a table lists it, for messages."""

    @property
    def title(self) -> str:
        return str(replace(self.recording, path=self.path)) if isinstance(self.recording, Segment) else self.path

    def cell(self, column: str) -> str:
        """Empty if its table has no such column."""
        return next((plain_text(text) for name, text in self.cells.items() if same_name(name, column)), "")

    def problem(self, error: Exception) -> str:
        return f"{self.row}: {error}" if self.row else str(error)


@dataclass
class Listing:
    clips: list[ListedClip] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why rows or files have no result."""

    def readable(self) -> "Listing":
        """Without the clips that cannot be read, which join the problems."""
        parts = [Segment.of(clip.recording) for clip in self.clips]
        measured, found = measure_files(str(part.path) for part in parts), Listing([], list(self.problems))
        for clip, part in zip(self.clips, parts, strict=True):
            if isinstance(seconds := measured[str(part.path)], AudioFileError):
                found.problems.append(clip.problem(seconds))
            elif not part.lies_within(seconds):
                found.problems.append(clip.problem(refusal(part, PAST_THE_END)))
            else:
                found.clips.append(clip)
        return found


def list_clips(
    inputs: Any, *, path_column: str | None = None, trained: Mapping[str, Any] | None = None, pattern: str | None = None
) -> Listing:
    """Of one or several audio files, segments, and whatever `read_manifest` takes.

    Without `path_column`, paths are sought in the column of a run's `trained` columns, and then in the usual ones.
    """
    listing = Listing()
    is_table = isinstance(inputs, Mapping) or len(getattr(inputs, "shape", ())) > 1
    several = isinstance(inputs, Iterable) and not isinstance(inputs, str) and not is_table
    for data in inputs if several else [inputs]:
        data = expanded(data) if isinstance(data, str | os.PathLike) else data
        if isinstance(data, Segment):
            listing.clips.append(ListedClip(str(data.path), data))
        elif not isinstance(data, Path) or data.is_dir() or data.suffix.lower() in TABLE_SUFFIXES:
            column = path_column or (trained or {}).get("path") or PATH_COLUMN
            source = read_source(data, path_column=column, pattern=pattern)
            if path_column is None and find_column(source.cells, column) is None:
                source, column = read_source(data, pattern=pattern), PATH_COLUMN
            _add_rows(listing, source, column, data if isinstance(data, Path) and data.is_dir() else None)
        elif not data.name.startswith("._"):  # macOS's companion files, which a shell's * may name
            listing.clips.append(ListedClip(str(data), str(data)))
    return listing


def _add_rows(listing: Listing, source: Source, column: str, folder: Path | None) -> None:
    written = pick_columns(source, {"path": column})["path"]
    files, path_problems = parse_paths(written, source.folder)
    times, usable, time_problems = parse_times(source.cells, files)
    listing.problems += [*source.problems, *path_problems, *time_problems]
    names = written if folder is None else written.map(lambda cell: str(folder / cell))
    names = names.mask(is_unpacked(files), files.map(os.path.basename))
    usable &= files != ""
    others = [name for name in source.cells if not same_name(name, column) and not same_name(name, PATH_COLUMN)]
    cells = source.cells.loc[usable, others].to_dict("index")
    recordings = recordings_of(times.assign(path=files)[usable], segmented=not times.empty)
    for (row, name), recording in zip(names[usable].items(), recordings, strict=True):
        place = "" if source.is_listing else f"{source.name}, row {row}"
        listing.clips.append(ListedClip(name, recording, cells.get(row, {}), place))
