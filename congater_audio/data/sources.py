"""Data as it lies (a table, a folder, a DataFrame, a dataset, a list) as text cells that have no meaning yet."""

import os
import posixpath
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import pandas as pd

from ..defaults import PATH_COLUMN
from ..errors import InputError
from ..files import StrPath, expanded
from . import limits, records
from .folders import COMPANION_PREFIX, folder_columns, is_audio, no_audio_in, visible_files, warn_of_other_files
from .patterns import pattern_columns
from .report import quoted
from .segments import CHANNEL, Segment, parse_parts
from .splits import split_in_name
from .table import cell_text, read_table, read_workbook
from .text import find_column, is_among, same_name

if TYPE_CHECKING:
    import datasets

Data: TypeAlias = "StrPath | Segment | pd.DataFrame | datasets.Dataset | datasets.DatasetDict | Source | Iterable[Data]"

METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""The tables that describe the clips of their folder, as in an audio folder of Hugging Face."""

_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_UNREADABLE_SUFFIXES = (".xls", ".ods", ".numbers", ".zip")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_TABLE_SUFFIXES = _TEXT_SUFFIXES + _PARQUET_SUFFIXES + _JSON_SUFFIXES + _WORKBOOK_SUFFIXES + _UNREADABLE_SUFFIXES

_OTHER_PATH_COLUMNS = ("file_name", "audio", "audio_filepath")  # as datasets and NeMo call it
_SHARD_NAME = re.compile(r"(?P<split>.+)-\d{5}-of-\d{5}.*\.parquet")  # as the hub stores a dataset


@dataclass(frozen=True, eq=False)
class Source:
    """The cells of some data, before any column has a meaning.

    Attributes:
        cells: Text, under the data's own column names. The index is what messages call each row.
        folder: Where relative paths start from.
        name: What messages call the data.
        problems: A sentence on each problem for which rows had to be left out.
        is_listing: Whether the cells came from the names of files, and from no table.
        is_folder: Whether the data is a folder, with tables in it or without.
        path_column: The column in which paths were sought.
        written_paths: Each row's path as results name it, if there is such a column.
    """

    cells: pd.DataFrame
    folder: Path
    name: str
    problems: tuple[str, ...] = ()
    is_listing: bool = False
    is_folder: bool = False
    path_column: str = PATH_COLUMN
    written_paths: pd.Series | None = None


def read_source(
    data: Data,
    expected: Sequence[str] = (),
    *,
    pattern: str | None = None,
    path_column: str = PATH_COLUMN,
    other_paths_serve: bool = False,
) -> Source:
    """Read the cells of anything that `read_manifest` takes.

    Args:
        data: A table, a folder, an audio file, a `Segment`, a DataFrame, a dataset, or a list of these.
        expected: Names of columns that have a meaning. They help to find a table's header.
        pattern: Adds its fields as columns, as in `"{label}_{speaker}_{take}.wav"`.
        path_column: The column of paths. Paths from a folder or from an audio column are put there.
        other_paths_serve: Whether the usual columns of paths stand in where a table lacks `path_column`.
    """
    if isinstance(data, Source):
        source = data
    else:
        reader = _Reader(tuple(dict.fromkeys([path_column, *expected])), path_column, other_paths_serve)
        source = reader.read(data)
    if not len(source.cells) and not source.problems:
        raise InputError(f"{source.name} has no rows. Add one row for each clip.")
    if pattern is None:
        return source
    return _with_pattern_columns(source, pattern)


def _with_pattern_columns(source: Source, pattern: str) -> Source:
    """Add a pattern's fields. They replace the columns from folders' names, but never those of a table."""
    paths = find_column(source.cells, source.path_column)
    if paths is None or paths.empty:
        return source
    fields = pattern_columns(pattern, records.shown_paths(paths))
    taken = [name for name in source.cells if is_among(name, fields.columns)]
    if taken and (not source.is_listing or paths.name in taken):
        raise InputError(f"{source.name} already has the column {quoted(taken)}. Write * for it in the pattern.")
    return replace(source, cells=source.cells.drop(columns=taken).join(fields))


@dataclass(frozen=True)
class _Reader:
    """Reads each kind of data, with the arguments of `read_source`."""

    expected: tuple[str, ...]
    path_column: str
    other_paths_serve: bool

    def read(self, data: Any) -> Source:
        if isinstance(data, Segment):
            return self._read_list([data])
        if isinstance(data, str | os.PathLike):
            return self._read_path(expanded(data))
        if isinstance(data, pd.DataFrame):
            return self._source(records.read_frame(data, self.path_column), Path.cwd(), "The DataFrame")

        library = sys.modules.get("datasets")  # whoever has a dataset has imported it
        if library and isinstance(data, library.Dataset):
            return self._source(records.read_dataset(data, self.path_column), Path.cwd(), "The dataset")
        if library and isinstance(data, library.DatasetDict):
            tables = {str(split): records.read_dataset(part, self.path_column) for split, part in data.items()}
            splits = {split: split for split in tables}
            return self._source(_stack(tables, splits), Path.cwd(), "The dataset")

        is_streamed = library and isinstance(data, library.IterableDataset)
        is_matrix = len(getattr(data, "shape", ())) > 1
        if isinstance(data, Iterable) and not (isinstance(data, Mapping | bytes) or is_streamed or is_matrix):
            return self._read_list(data)
        raise InputError(
            f"Clips cannot be read from a {type(data).__name__}. Give the path of a table or a folder, a list of "
            "files, a DataFrame, or a datasets.Dataset or DatasetDict that is not streamed."
        )

    def _source(self, cells: pd.DataFrame, folder: Path, name: str, problems: Sequence[str] = ()) -> Source:
        """Make a source of a table, whose paths may stand in a column of another usual name."""
        candidates = [self.path_column]
        if self.path_column == PATH_COLUMN or self.other_paths_serve:
            candidates += [PATH_COLUMN, *_OTHER_PATH_COLUMNS]
        source = Source(cells, folder, name, tuple(problems), path_column=self.path_column)
        for candidate in candidates:
            paths = find_column(cells, candidate)
            if paths is None:
                continue
            if candidate != self.path_column:
                cells = cells.assign(**{self.path_column: paths})
            return replace(source, cells=cells, written_paths=records.shown_paths(paths))
        return source

    def _paths(self, source: Source) -> pd.Series:
        paths = find_column(source.cells, self.path_column)
        if paths is None:
            raise InputError(
                f"{source.name} has no column 'file_name' or {self.path_column!r} (name the column of file paths with "
                f"path_column=). Its columns are {quoted(source.cells.columns)}."
            )
        return paths

    def _read_path(self, path: Path) -> Source:
        try:
            if path.is_dir():
                return self._read_folder(path)
            if is_audio(path.name):
                return self._read_recordings([path], first_row=1)
            return self._read_table(path)
        except PermissionError as error:
            raise InputError(f"{error.filename or path} cannot be opened. Check its permissions.") from error
        except UnicodeEncodeError as error:
            raise InputError(f"The name {error.object!a} in {path} is not UTF-8. Rename it.") from error

    def _read_table(self, path: Path) -> Source:
        if not path.is_file():
            raise InputError(f"There is no file or folder {path}. Give the path of a table, or of a folder of clips.")
        suffix = path.suffix.lower()
        if suffix in _UNREADABLE_SUFFIXES:
            raise InputError(
                f"{path} is no table that can be read. Give a folder, or CSV, .xlsx, Parquet or JSON Lines."
            )
        header_names = list(dict.fromkeys([*self.expected, PATH_COLUMN, *_OTHER_PATH_COLUMNS]))
        problems: list[str] = []
        if suffix in _PARQUET_SUFFIXES:
            cells = records.read_parquet(path, self.path_column)
        elif suffix in _JSON_SUFFIXES:
            cells = records.read_json_lines(path, self.path_column)
        elif suffix in _WORKBOOK_SUFFIXES:
            cells, problems = read_workbook(path, header_names)
        else:
            cells, problems = read_table(path, header_names)
        return self._source(cells, path.parent.resolve(), str(path), problems)

    def _read_folder(self, folder: Path) -> Source:
        files = list(islice(visible_files(folder), limits.MAX_MANIFEST_ROWS + 1))
        limits.check_rows(folder, len(files))
        clips = [name for name in files if is_audio(name)]
        tables = [name for name in files if posixpath.basename(name).lower() in METADATA]
        if len({posixpath.dirname(table) for table in tables}) < len(tables):
            raise InputError(f"{folder} has two tables for one folder among {quoted(tables)}. Name or keep only one.")

        if tables:
            source = self._read_tables(folder, tables, _splits_of_metadata(tables))
        elif clips:
            warn_of_other_files(folder, files)
            rows = pd.Index(clips, name="row")
            cells = pd.DataFrame({self.path_column: clips, **folder_columns(clips)}, index=rows, dtype=str)
            source = Source(cells, folder.resolve(), str(folder), is_listing=True, path_column=self.path_column)
        else:
            shards = [name for name in files if name.endswith(".parquet") and not records.holds_results(folder / name)]
            if not shards:
                raise no_audio_in(folder)
            source = self._read_tables(folder, shards, _splits_of_shards(shards))

        paths = source.cells[self.path_column]
        written_paths = paths.map(lambda path: str(folder / path)).astype(str)
        return replace(source, is_folder=True, written_paths=records.shown_paths(written_paths))

    def _read_tables(self, folder: Path, tables: Sequence[str], splits: Mapping[str, str]) -> Source:
        """Join the tables in a folder, with their paths made relative to that folder."""
        cells_of_table = {}
        problems = []
        for table in tables:
            part = self._read_table(folder / table)
            paths = self._paths(part)
            cells = part.cells.drop(columns=paths.name)
            cells[self.path_column] = _rebased(paths, posixpath.dirname(table))
            cells_of_table[table] = cells
            problems += [f"In {table}: {problem}" for problem in part.problems]

        cells = _stack(cells_of_table, splits)
        paths = cells[self.path_column]
        if len(cells) and find_column(cells, "split") is None and not paths.map(os.path.isabs).any():
            from_folders = folder_columns(paths.map(posixpath.normpath).tolist())
            if "split" in from_folders:
                cells["split"] = from_folders["split"]
        return Source(cells, folder.resolve(), str(folder), tuple(problems), path_column=self.path_column)

    def _read_list(self, items: Iterable[Any]) -> Source:
        """Read audio files, segments, folders and tables in their order. A file of an unknown suffix is audio."""
        items = [expanded(item) if isinstance(item, str | os.PathLike) else item for item in items]
        limits.check_rows("The list", len(items))
        parts = []
        position = 1
        for are_recordings, run in groupby(_without_companions(items), _is_recording):
            neighbours = list(run)
            if are_recordings:
                parts.append(self._read_recordings(neighbours, first_row=position))
            else:
                parts += [self.read(item) for item in neighbours]
            position += len(neighbours)
        if not parts:
            raise InputError("The list of clips is empty. Give audio files, folders or tables.")
        if len(parts) == 1:
            return parts[0]
        return self._joined(parts)

    def _read_recordings(self, recordings: Sequence[Path | Segment], first_row: int) -> Source:
        """Make a row of each file or segment. The rows are called by their place in the list."""
        rows = {}
        problems = []
        for number, segment in enumerate(map(Segment.of, recordings), first_row):
            path = str(expanded(segment.path))
            if not _is_unicode(path):
                problems.append(f"The name {path!a} is not UTF-8. Rename it.")
                continue
            row = {self.path_column: path}
            if segment.start or segment.end is not None:
                row["start"] = cell_text(segment.start)
                row["end"] = cell_text(segment.end)
            if segment.channel is not None:
                row["channel"] = str(segment.channel)
            rows[number] = row
        cells = records.as_table(rows)
        if not rows:
            cells[self.path_column] = ""
        return replace(self._source(cells, Path.cwd(), "The list", problems), is_listing=True)

    def _joined(self, parts: Sequence[Source]) -> Source:
        """Join sources that each have their own folder, and their own spelling of times and other columns."""
        cells_of_part = {}
        written_paths = []
        problems = []
        for number, part in enumerate(parts, 1):
            paths = self._paths(part)
            segments = parse_parts(part.cells, paths, self.expected)
            standard = segments.cells.rename(columns={CHANNEL: "channel"})
            standard[self.path_column] = _rebased(paths, part.folder.as_posix())
            others = [name for name in part.cells if not is_among(name, standard.columns)]
            cells = part.cells[others].join(standard)[segments.is_usable]

            name = part.name if part.name not in cells_of_part else f"{part.name} ({number})"
            cells_of_part[name] = cells
            written_paths += (paths if part.written_paths is None else part.written_paths)[segments.is_usable].tolist()
            problems += [f"In {part.name}: {problem}" for problem in (*part.problems, *segments.problems)]

        cells = _stack(cells_of_part, {})
        return Source(
            cells,
            Path.cwd(),
            "The list",
            tuple(problems),
            is_listing=all(part.is_listing for part in parts),
            path_column=self.path_column,
            written_paths=pd.Series(written_paths, index=cells.index, dtype=str),
        )


def _is_recording(item: Any) -> bool:
    if isinstance(item, Path):
        return not item.is_dir() and item.suffix.lower() not in _TABLE_SUFFIXES
    return isinstance(item, Segment)


def _without_companions(items: Sequence[Any]) -> list[Any]:
    """Drop macOS's `._` files where their real file is listed too, as after a wildcard. One named alone is read."""
    paths = {item for item in items if isinstance(item, Path) and item.name}
    companions = {path.with_name(COMPANION_PREFIX + path.name) for path in paths}
    return [item for item in items if not (isinstance(item, Path) and item in companions)]


def _is_unicode(text: str) -> bool:
    """Tell whether a table can hold this name. Python spells the bytes of a name that is not UTF-8 as surrogates."""
    return not re.search("[\ud800-\udfff]", text)


def _rebased(paths: pd.Series, folder: str) -> pd.Series:
    """Put `folder` before each relative path. An empty cell stays empty."""
    joined = paths.map(lambda path: posixpath.join(folder, path.replace("\\", "/")))
    return joined.mask(paths == "", "").astype(str)


def _splits_of_metadata(tables: Sequence[str]) -> dict[str, str]:
    """Give each table the split in its path, if any is held out. A folder called train among others may be a class."""
    splits = {table: split_in_name(table) for table in tables}
    if set(splits.values()) <= {"train", ""}:
        return {}
    return splits


def _splits_of_shards(shards: Sequence[str]) -> dict[str, str]:
    """Give each shard the split in its path. A split of an unknown name keeps that name, so that it is refused."""
    splits = {}
    for shard in shards:
        splits[shard] = split_in_name(shard)
        match = _SHARD_NAME.fullmatch(posixpath.basename(shard))
        if match and not splits[shard]:
            splits[shard] = match["split"]
    if len(set(splits.values())) == 1 and not split_in_name(shards[0]):
        return {}
    return splits


def _stack(tables: Mapping[str, pd.DataFrame], splits: Mapping[str, str]) -> pd.DataFrame:
    """Make one table of several, whose rows say which they came from.

    A table without a split column gets its entry of `splits`, unless all are train: such data has yet to be split.
    """
    if set(splits.values()) == {"train"}:
        splits = {}
    spellings: list[str] = []
    stacked = []
    for name, cells in tables.items():
        if name in splits and find_column(cells, "split") is None:
            cells = cells.assign(split=splits[name])
        cells = cells.rename(columns={column: _first_spelling(column, spellings) for column in cells.columns})
        spellings += [column for column in cells.columns if column not in spellings]
        if len(tables) > 1:
            cells = cells.set_axis(pd.Index([f"{row} of {name}" for row in cells.index], name="row"))
        stacked.append(cells)
    if not stacked:
        return pd.DataFrame()
    return pd.concat(stacked).fillna("")


def _first_spelling(column: str, spellings: Sequence[str]) -> str:
    """Spell a column as an earlier table did, so that `Label` and `label` become one."""
    if column in spellings:
        return column
    return next((spelling for spelling in spellings if same_name(spelling, column)), column)
