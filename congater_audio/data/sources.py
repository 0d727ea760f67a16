"""Data as it lies (a table, a folder, a DataFrame or a dataset) as text cells, before any column has a meaning."""

import os
import posixpath
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import pandas as pd

from ..errors import InputError
from ..files import StrPath
from . import limits, records
from .folders import folder_columns, is_audio, no_audio_in, split_in_name, visible_files, warn_of_other_files
from .patterns import pattern_columns
from .report import quoted
from .table import read_table
from .text import find_column

if TYPE_CHECKING:
    import datasets

Data: TypeAlias = "StrPath | pd.DataFrame | datasets.Dataset | datasets.DatasetDict | Source"

TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".xlsx",
    ".xlsm",
    ".xls",
    ".ods",
    ".parquet",
    ".pq",
    ".jsonl",
    ".ndjson",
    ".json",
)
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_OTHER_PATH_COLUMNS = ("file_name", "audio", "audio_filepath")  # as datasets and NeMo call it


@dataclass(frozen=True, eq=False)
class Source:
    """Text `cells` under the data's own column names, and the `folder` that relative paths in them start from.

    `name` is what messages call the data, and `problems` tells of rows that had to be left out.
    """

    cells: pd.DataFrame
    folder: Path
    name: str
    problems: tuple[str, ...] = ()
    is_listing: bool = False
    """Whether the cells came from the names in a folder, and from no table."""


def read_source(
    data: Data, expected: Sequence[str] = (), *, pattern: str | None = None, path_column: str = "path"
) -> Source:
    """The cells of anything that `read_manifest` takes. `expected` column names help to find a table's header.

    Paths that come from a folder or an audio column stand under `path_column`. `pattern` adds its fields as columns.
    """
    source = (
        data if isinstance(data, Source) else _read(data, list(dict.fromkeys([path_column, *expected])), path_column)
    )
    cells = source.cells
    if not len(cells) and not source.problems:
        raise InputError(f"{source.name} has no rows. Add one row for each clip.")
    if pattern is None or cells.empty or (paths := find_column(cells, path_column)) is None:
        return source
    made = pattern_columns(pattern, paths.mask(records.is_unpacked(paths), paths.map(os.path.basename)))
    taken = [column.name for name in made if (column := find_column(cells, name)) is not None]
    if taken and (not source.is_listing or paths.name in taken):
        raise InputError(f"{source.name} already has the column {quoted(taken)}. Write * for it in the pattern.")
    return replace(source, cells=cells.drop(columns=taken).join(made))


def _read(data: Data, expected: Sequence[str], path_column: str) -> Source:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        try:
            return (_read_folder if path.is_dir() else _read_file)(path, expected, path_column)
        except PermissionError as error:
            raise InputError(f"{error.filename or path} cannot be opened. Check its permissions.") from error
        except UnicodeEncodeError as error:
            raise InputError(f"The name {error.object!a} in {path} is not UTF-8. Rename it.") from error
    library = sys.modules.get("datasets")  # whoever has a dataset has imported it
    if isinstance(data, pd.DataFrame):
        name, cells = "The DataFrame", records.read_frame(data, path_column)
    elif library and isinstance(data, library.Dataset):
        name, cells = "The dataset", records.read_dataset(data, path_column)
    elif library and isinstance(data, library.DatasetDict):
        parts = {str(split): records.read_dataset(part, path_column) for split, part in data.items()}
        name, cells = "The dataset", _stack(parts, {split: split for split in parts if list(parts) != ["train"]})
    else:
        raise InputError(
            f"Clips cannot be read from a {type(data).__name__}. Give the path of a table or a folder, a DataFrame, "
            "or a datasets.Dataset or DatasetDict that is not streamed."
        )
    return Source(_with_path_column(cells, path_column), Path.cwd(), name)


def _read_file(path: Path, expected: Sequence[str], path_column: str) -> Source:
    if not path.is_file():
        raise InputError(f"There is no file or folder {path}. Give the path of a table, or of a folder of clips.")
    suffix = path.suffix.lower()
    problems: list[str] = []
    if suffix in (".xls", ".ods", ".numbers", ".zip") or is_audio(suffix):
        raise InputError(f"{path} is no table that can be read. Give a folder, or CSV, .xlsx, Parquet or JSON Lines.")
    if suffix in (".parquet", ".pq"):
        cells = records.read_parquet(path, path_column)
    elif suffix in (".jsonl", ".ndjson", ".json"):
        cells = records.read_json_lines(path, path_column)
    elif suffix in (".xlsx", ".xlsm"):
        from .workbook import read_workbook  # slow to load

        cells, problems = read_workbook(path, [*expected, *_OTHER_PATH_COLUMNS])
    else:
        cells, problems = read_table(path, [*expected, *_OTHER_PATH_COLUMNS])
    return Source(_with_path_column(cells, path_column), path.parent.resolve(), str(path), tuple(problems))


def _read_folder(folder: Path, expected: Sequence[str], path_column: str) -> Source:
    files = list(islice(visible_files(folder), limits.MAX_MANIFEST_ROWS + 1))
    limits.check_rows(folder, len(files))
    clips = list(filter(is_audio, files))
    tables = [name for name in files if posixpath.basename(name).lower() in METADATA]
    if not tables and not clips:
        # A dataset as the hub stores it.
        tables = [name for name in files if name.endswith(".parquet") and not records.holds_results(folder / name)]
    if tables:
        return _read_tables(folder, tables, expected, path_column)
    if not clips:
        raise no_audio_in(folder)
    warn_of_other_files(folder, files)
    cells = pd.DataFrame({path_column: clips, **folder_columns(clips)}, index=pd.Index(clips, name="row"), dtype=str)
    return Source(cells, folder.resolve(), str(folder), is_listing=True)


def _read_tables(folder: Path, tables: list[str], expected: Sequence[str], path_column: str) -> Source:
    parts, problems = {}, []
    for table in tables:
        part = _read_file(folder / table, expected, path_column)
        if (paths := find_column(part.cells, path_column)) is None:
            raise InputError(
                f"{part.name} has no column 'file_name' or {path_column!r} (name the column of file paths with "
                f"--path-column). Its columns are {quoted(part.cells.columns)}."
            )
        above = posixpath.dirname(table)
        rebased = [path and posixpath.join(above, path.replace("\\", "/")) for path in paths]
        parts[table] = part.cells.drop(columns=paths.name).assign(**{path_column: rebased})
        problems += [f"In {table}: {problem}" for problem in part.problems]
    metadata = [table for table in tables if posixpath.basename(table).lower() in METADATA]
    if len({posixpath.dirname(table) for table in metadata}) < len(metadata):
        raise InputError(f"{folder} has two tables for one folder among {quoted(metadata)}. Name or keep only one.")
    named = {table: split_in_name(table) for table in tables}
    # Data that is all train has yet to be split, and one folder called train among others is a class.
    cells = _stack(parts, named if set(named.values()) - {"train", ""} else {})
    if len(cells) and find_column(cells, "split") is None:
        splits = folder_columns(cells[path_column].map(posixpath.normpath).tolist()).get("split")
        cells = cells if splits is None or cells[path_column].map(os.path.isabs).any() else cells.assign(split=splits)
    return Source(cells, folder.resolve(), str(folder), tuple(problems))


def _stack(parts: Mapping[str, pd.DataFrame], splits: Mapping[str, str]) -> pd.DataFrame:
    """One table of several, whose rows say which they came from. A part's own split column has the last word."""
    stacked = []
    for name, cells in parts.items():
        if name in splits and find_column(cells, "split") is None:
            cells = cells.assign(split=splits[name])
        rows = [f"{row} of {name}" for row in cells.index] if len(parts) > 1 else cells.index
        stacked.append(cells.set_axis(pd.Index(rows, name="row")))
    return pd.concat(stacked or [pd.DataFrame()]).fillna("")


def _with_path_column(cells: pd.DataFrame, path_column: str) -> pd.DataFrame:
    if path_column == "path" and find_column(cells, path_column) is None:
        for name in _OTHER_PATH_COLUMNS:
            if (found := find_column(cells, name)) is not None:
                return cells.assign(path=found)
    return cells
