"""Delimited text as spreadsheets save it: finding the delimiter and the header, and keeping every cell as text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError
from ..files import StrPath, atomic_path
from . import limits
from .folders import AUDIO_SUFFIXES
from .report import name_rows
from .tags import NO_TAG
from .text import same_name

_DELIMITERS = ",\t;"
_ROWS_SEARCHED_FOR_HEADER = 100

# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@].", re.DOTALL)
_AUDIO_NAME = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)


class Header(NamedTuple):
    row: int
    names: list[str]
    matches: int
    """How many of the expected names it has."""

    def rank(self) -> tuple[int, bool, int, int]:
        filled = sum(map(bool, self.names))
        return self.matches, filled > 1, -self.row, filled


def read_table(path: StrPath, expected: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """The rows below the header that best matches `expected`, and the problems of rows that had to be left out.

    The index is the row number that a spreadsheet shows. Cells are trimmed; empty rows are skipped.
    """
    text = read_text(Path(path))
    opening = text[:1_000_000]
    headers = {
        delimiter: header
        for delimiter in _DELIMITERS
        if (header := find_header(map(_trimmed, _records(opening, delimiter, strict=False)), expected))
    }
    if not headers:
        raise InputError(f"{path} is empty. It needs a header and one row for each clip.")
    delimiter = max(headers, key=lambda delimiter: headers[delimiter].rank())
    header = headers[delimiter]
    try:
        return rows_below(path, header, _whole_records(path, text, delimiter, len(header.names)))
    except InputError:
        # Common Voice, like most programs that write tabs, leaves quotation marks as they are.
        lines = [_trimmed(line.split("\t")) for line in text.split("\n")]
        if delimiter != "\t" or any(len(cells) != len(header.names) for cells in lines[header.row :] if any(cells)):
            raise
        return rows_below(path, header, lines)


def find_header(records: Iterable[list[str]], expected: Sequence[str]) -> Header | None:
    """The earliest row with the most expected names."""
    candidates = []
    with suppress(csv.Error):  # under the wrong delimiter a quoted cell may never end
        for number, cells in enumerate(islice(records, _ROWS_SEARCHED_FOR_HEADER), 1):
            if any(cells):
                matches = sum(any(same_name(cell, name) for cell in cells) for name in expected)
                candidates.append(Header(number, cells, matches))
    return max(candidates, key=Header.rank, default=None)


def rows_below(path: StrPath, header: Header, records: Iterable[list[str]]) -> tuple[pd.DataFrame, list[str]]:
    width = len(header.names)
    named = [position for position, name in enumerate(header.names) if name]
    rows: dict[int, list[str]] = {}
    overfull = []
    for number, cells in enumerate(islice(records, header.row, None), header.row + 1):
        if len(cells) > width and any(cells[named[-1] + 1 :]):
            overfull.append(number)
        elif any(cells) and cells != header.names:  # files that were joined repeat their header
            rows[number] = cells if len(cells) == width else (cells + [""] * width)[:width]
    if not rows and not overfull:
        raise InputError(f"{path} has no rows below its header. Add one row for each clip.")
    problems = []
    if overfull:
        problems.append(
            f"There are more cells than the header has in {name_rows(overfull)}. "
            "Put quotation marks around a value that holds the sign between cells."
        )
    table = pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="row"), columns=header.names, dtype=str)
    return table.iloc[:, named], problems


def cell_text(value: object) -> str:
    """A typed value as a CSV file would hold it. A list is a set of tags."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | tuple | set | np.ndarray):
        return ";".join(map(cell_text, value)) or NO_TAG
    if isinstance(value, bytes | dict) or pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))  # one empty cell turns a column of whole numbers into floats
    return str(value)


def write_table(path: StrPath, table: pd.DataFrame) -> None:
    """Write text cells so that `read_table` returns them unchanged and a spreadsheet runs none as a formula."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for cells in [table.columns.tolist(), *table.to_numpy().tolist()]:
            writer.writerow(map(inert, cells))


def inert(cell: str) -> str:
    """The cell as it is written to a CSV file, so that no spreadsheet runs it."""
    return "'" + cell if _FORMULA.match(cell.lstrip()) else cell


def read_text(path: Path) -> str:
    """A table's text, if it is within the limits."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    limits.check_bytes(path, limits.MAX_MANIFEST_BYTES)
    not_utf8 = f'{path} is not UTF-8 text. Save it as UTF-8; in a spreadsheet, choose "CSV UTF-8".'
    try:
        with path.open(encoding="utf-8") as file:
            limits.check_rows(path, sum(piece.count("\n") for piece in iter(lambda: file.read(1 << 20), "")) - 1)
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise InputError(not_utf8) from error
    except OSError as error:
        raise InputError(f"{path} cannot be opened ({error.strerror}). Check its permissions.") from error
    if "\0" in text:
        raise InputError(not_utf8)
    return text.replace("\ufeff", "")  # files that were joined have a byte-order mark each


def _records(text: str, delimiter: str, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _trimmed(cells: list[str]) -> list[str]:
    return [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in map(str.strip, cells)]


def _whole_records(path: StrPath, text: str, delimiter: str, width: int) -> Iterator[list[str]]:
    """The records, unless a quotation mark makes one of several rows."""
    number = 1
    try:
        for cells in _records(text, delimiter, strict=True):
            if any(_holds_rows(cell, delimiter, width) for cell in cells if "\n" in cell):
                raise csv.Error("the rows below it have become part of one cell")
            yield _trimmed(cells)
            number += 1
    except csv.Error as error:
        raise InputError(
            f"Row {number} of {path} has a stray or unclosed quotation mark ({error}). "
            "Remove it, or save the file again from a spreadsheet."
        ) from error


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    # Two stray marks make valid CSV, so only its content tells such a cell from a note of several lines.
    return delimiter in cell and (
        bool(_AUDIO_NAME.search(cell)) or cell.count(delimiter) == cell.count("\n") * (width - 1)
    )
