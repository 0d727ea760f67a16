"""The clips in any mix of files, folders and tables, where a bad one costs only its own result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..defaults import PATH_COLUMN
from .audio import PAST_THE_END, measure_files
from .columns import Columns
from .decoder import AudioFileError, refusal
from .manifest import read_data
from .segments import Recording, Segment
from .text import is_among, plain_text, same_name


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
            elif not part.lies_within(seconds.seconds):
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
    columns = Columns(label=None, path=path_column or (trained or {}).get("path") or PATH_COLUMN, pattern=pattern)
    manifest = read_data(inputs, columns, seed=None, optional=[] if path_column else ["path"], skip_bad_rows=True)
    others = [name for name in manifest.file_columns if not is_among(name, [columns.path, PATH_COLUMN])]
    cells = manifest.file_columns[others].to_dict("index")
    listing = Listing([], list(manifest.skipped))
    for (row, name), recording in zip(manifest.names().items(), manifest.recordings(), strict=True):
        place = manifest.table_name and f"{manifest.table_name}, row {row}"
        listing.clips.append(ListedClip(name, recording, cells.get(row, {}), place))
    return listing
