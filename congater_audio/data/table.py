"""Tables as spreadsheets save them, in text or as workbooks. The header is searched for, and every cell stays text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from ..errors import InputError
from ..files import StrPath, atomic_path
from . import limits
from .folders import AUDIO_SUFFIXES
from .report import name_rows, quoted
from .tags import NO_TAG, TAG_SEPARATOR
from .text import is_among

_DELIMITERS = ",\t;"
# Titles and notes above a header are short, and searching a long table under each delimiter would be slow.
_ROWS_SEARCHED_FOR_HEADER = 100
_CHARACTERS_SEARCHED_FOR_HEADER = 1_000_000

# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@].", re.DOTALL)
_AUDIO_NAME = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)


class _Header(NamedTuple):
    """A row that may be a table's header. `matches` counts the expected names in it."""

    row: int
    names: list[str]
    matches: int

    def rank(self) -> tuple[int, bool, int, int]:
        """Prefer more expected names, then several cells to a lone title, then an earlier row, then a wider one."""
        filled = sum(map(bool, self.names))
        return self.matches, filled > 1, -self.row, filled


def read_table(path: StrPath, expected: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """Read the rows below the header that best matches `expected`. Also return the problems of rows left out.

    The index is the row number that a spreadsheet shows. Cells are trimmed, and empty rows are skipped.
    """
    text = read_text(Path(path))
    opening = text[:_CHARACTERS_SEARCHED_FOR_HEADER]
    headers = {}
    for delimiter in _DELIMITERS:
        header = _find_header(map(_trimmed, _split_rows(opening, delimiter, strict=False)), expected)
        if header:
            headers[delimiter] = header
    if not headers:
        raise _empty(path)
    delimiter = max(headers, key=lambda delimiter: headers[delimiter].rank())
    header = headers[delimiter]
    width = len(header.names)
    try:
        return _rows_below(path, header, _checked_rows(path, text, delimiter, width))
    except InputError:
        # Common Voice, like most programs that write tabs, leaves quotation marks as they are.
        lines = [_trimmed(line.split("\t")) for line in text.split("\n")]
        is_rectangular = all(len(cells) == width for cells in lines[header.row :] if any(cells))
        if delimiter != "\t" or not is_rectangular:
            raise
        return _rows_below(path, header, lines)


def read_workbook(path: Path, expected: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """Read an Excel workbook as `read_table` reads text, from the visible sheet with the most `expected` names."""
    import openpyxl  # slow to load, and often not needed

    limits.check_bytes(path, limits.MAX_WORKBOOK_BYTES)
    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except (BadZipFile, KeyError, ValueError, SyntaxError) as error:  # damaged XML raises a SyntaxError
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again, with no password.") from error
    rows_of_sheet = {sheet.title: _sheet_rows(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    headers = {}
    for title, rows in rows_of_sheet.items():
        header = _find_header(rows, expected)
        if header:
            headers[title] = header
    if not headers:
        raise _empty(path)
    most_matches = max(header.matches for header in headers.values())
    best = [title for title, header in headers.items() if header.matches == most_matches]
    if len(best) > 1 and most_matches:
        raise InputError(
            f"The sheets {quoted(best)} of {path} could each list the clips. Join them, or hide all but one."
        )
    return _rows_below(path, headers[best[0]], rows_of_sheet[best[0]])


def read_text(path: Path) -> str:
    """Read a table's UTF-8 text, if it is within the limits."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path.")
    limits.check_bytes(path, limits.MAX_MANIFEST_BYTES)
    not_utf8 = f'{path} is not UTF-8 text. Save it as UTF-8; in a spreadsheet, choose "CSV UTF-8".'
    try:
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        raise InputError(not_utf8) from error
    except OSError as error:
        raise InputError(f"{path} cannot be opened ({error.strerror}). Check its permissions.") from error
    if "\0" in text:  # as in UTF-16
        raise InputError(not_utf8)
    limits.check_rows(path, text.count("\n") - 1)
    return text.replace("\ufeff", "")  # files that were joined have a byte-order mark each


def write_table(path: StrPath, table: pd.DataFrame) -> None:
    """Write text cells so that `read_table` returns them unchanged, and a spreadsheet runs none as a formula."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(inert, table.columns))
        for cells in table.to_numpy().tolist():
            writer.writerow(map(inert, cells))


def inert(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    if _FORMULA.match(cell.lstrip()):
        return "'" + cell
    return cell


def cell_text(value: object) -> str:
    """Write a typed value as a CSV file would hold it. A list is a set of tags."""
    if hasattr(value, "numpy"):  # a tensor
        value = value.tolist()  # type: ignore[attr-defined]
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | tuple | set | np.ndarray):
        return TAG_SEPARATOR.join(map(cell_text, value)) or NO_TAG
    if isinstance(value, bytes | dict) or pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))  # one empty cell turns a column of whole numbers into floats
    return str(value)


def _empty(path: StrPath) -> InputError:
    return InputError(f"{path} is empty. It needs a header and one row for each clip.")


def _sheet_rows(sheet: Any) -> list[list[str]]:
    rows = [list(map(cell_text, values)) for values in sheet.iter_rows(values_only=True)]
    # A value that is merged over several rows is stored in the first alone. The sheet counts from 1.
    for merged in sheet.merged_cells.ranges:
        column = merged.min_col - 1
        for row in rows[merged.min_row : merged.max_row]:
            row[column] = rows[merged.min_row - 1][column]
    return rows


def _find_header(rows: Iterable[list[str]], expected: Sequence[str]) -> _Header | None:
    """Find the earliest row with the most expected names, or None if all rows are empty."""
    candidates = []
    with suppress(csv.Error):  # under the wrong delimiter, a quoted cell may never end
        for number, cells in enumerate(islice(rows, _ROWS_SEARCHED_FOR_HEADER), 1):
            if any(cells):
                matches = sum(is_among(name, cells) for name in expected)
                candidates.append(_Header(number, cells, matches))
    return max(candidates, key=_Header.rank, default=None)


def _rows_below(path: StrPath, header: _Header, rows: Iterable[list[str]]) -> tuple[pd.DataFrame, list[str]]:
    """Make a table of the named columns. A row with too many cells is left out, and a short one is filled."""
    width = len(header.names)
    named_columns = [position for position, name in enumerate(header.names) if name]
    cells_of_row = {}
    overfull_rows = []
    for number, cells in enumerate(islice(rows, header.row, None), header.row + 1):
        if len(cells) > width and any(cells[named_columns[-1] + 1 :]):
            overfull_rows.append(number)
        elif any(cells) and cells != header.names:  # files that were joined repeat their header
            cells_of_row[number] = cells[:width] + [""] * (width - len(cells))
    if not cells_of_row and not overfull_rows:
        raise InputError(f"{path} has no rows below its header. Add one row for each clip.")
    problems = []
    if overfull_rows:
        problems.append(
            f"There are more cells than the header has in {name_rows(overfull_rows)}. "
            "Put quotation marks around a value that holds the sign between cells."
        )
    numbers = pd.Index(list(cells_of_row), name="row")
    table = pd.DataFrame(list(cells_of_row.values()), index=numbers, columns=header.names, dtype=str)
    return table.iloc[:, named_columns], problems


def _split_rows(text: str, delimiter: str, *, strict: bool) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _trimmed(cells: list[str]) -> list[str]:
    """Take off the spaces around each cell, and the apostrophe that `inert` put before it."""
    trimmed = []
    for cell in map(str.strip, cells):
        if cell.startswith("'") and _FORMULA.match(cell):
            cell = cell[1:]
        trimmed.append(cell)
    return trimmed


def _checked_rows(path: StrPath, text: str, delimiter: str, width: int) -> Iterator[list[str]]:
    """Yield the trimmed rows, and refuse a quotation mark that makes one cell of several rows."""
    number = 1
    try:
        for cells in _split_rows(text, delimiter, strict=True):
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
    """Tell rows that two stray quotation marks have swallowed from a note of several lines. Both are valid CSV."""
    if delimiter not in cell:
        return False
    has_delimiters_of_rows = cell.count(delimiter) == cell.count("\n") * (width - 1)
    return has_delimiters_of_rows or bool(_AUDIO_NAME.search(cell))
