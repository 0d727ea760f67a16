"""Delimited text as spreadsheets save it: finding the delimiter and the header, and keeping every cell as text."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd

from ..errors import InputError
from ..files import StrPath, atomic_path
from . import limits
from .report import name_rows, quoted

_DELIMITERS = ",\t;"
_ROWS_SEARCHED_FOR_HEADER = 100

# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*[=+\-@].", re.DOTALL)


def fold(text: str) -> str:
    """The form in which texts that differ only in case or spaces are equal."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def same_name(first: str, second: str) -> bool:
    return fold(first).replace("_", "") == fold(second).replace("_", "")


def find_column(table: pd.DataFrame, name: str) -> pd.Series | None:
    """The column called `name`, whatever its case, spaces and underscores."""
    matches = [column for column in table.columns if same_name(column, name)]
    if len(matches) > 1:
        raise InputError(f"The columns {quoted(matches)} could each be {name!r}. Rename or remove all but one.")
    return table[matches[0]] if matches else None


def read_table(path: StrPath, expected: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """The rows below the header that best matches `expected`, and the problems of rows that had to be left out.

    The index is the row number that a spreadsheet shows. Cells are trimmed; empty rows are skipped.
    """
    text = _read_text(Path(path))
    delimiter, header_row, header = _find_header(path, text, expected)
    width = len(header)
    named = [position for position, name in enumerate(header) if name]
    rows: dict[int, list[str]] = {}
    overfull = []
    number = header_row
    try:
        for number, cells in enumerate(islice(_records(text, delimiter), header_row, None), header_row + 1):
            if len(cells) > width and any(cells[named[-1] + 1 :]):
                overfull.append(number)
            elif any(cells) and cells != header:  # files that were joined repeat their header
                rows[number] = cells if len(cells) == width else (cells + [""] * width)[:width]
            if len(rows) > limits.MAX_MANIFEST_ROWS:
                raise InputError(f"{path} has more than the limit of {limits.MAX_MANIFEST_ROWS:,} rows. Use a subset.")
    except csv.Error as error:
        raise InputError(
            f"Row {number + 1} of {path} has a stray or unclosed quotation mark ({error}). "
            "Remove it, or save the file again from a spreadsheet."
        ) from error
    if not rows and not overfull:
        raise InputError(f"{path} has no rows below its header. Add one row for each clip.")
    problems = []
    if overfull:
        problems.append(
            f"There are more cells than the header has in {name_rows(overfull)}. "
            f"Put quotation marks around a value that holds {delimiter!r}."
        )
    table = pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="row"), columns=header, dtype=str)
    return table.iloc[:, named], problems


def write_table(path: StrPath, table: pd.DataFrame) -> None:
    """Write text cells so that `read_table` returns them unchanged and a spreadsheet runs none as a formula."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for cells in [table.columns.tolist(), *table.to_numpy().tolist()]:
            writer.writerow("'" + cell if _FORMULA.match(cell) else cell for cell in cells)


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give the path of the manifest, a CSV file.")
    if path.stat().st_size > limits.MAX_MANIFEST_BYTES:
        raise InputError(f"{path} is larger than the limit of {limits.MAX_MANIFEST_BYTES:,} bytes. Use a subset.")
    not_utf8 = f'{path} is not UTF-8 text. Save it as UTF-8; in a spreadsheet, choose "CSV UTF-8".'
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(not_utf8) from error
    except OSError as error:
        raise InputError(f"{path} cannot be opened ({error.strerror}). Check its permissions.") from error
    if "\0" in text:
        raise InputError(not_utf8)
    return text


def _records(text: str, delimiter: str, *, strict: bool = True) -> Iterator[list[str]]:
    for cells in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict):
        trimmed = [cell.strip() for cell in cells]
        yield [cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell for cell in trimmed]


def _find_header(path: StrPath, text: str, expected: Iterable[str]) -> tuple[str, int, list[str]]:
    """The delimiter, number and cells of the earliest row with the most expected names."""
    opening = text[:1_000_000]
    candidates = []
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):  # under the wrong delimiter a quoted cell may never end
            for number, cells in enumerate(
                islice(_records(opening, delimiter, strict=False), _ROWS_SEARCHED_FOR_HEADER), 1
            ):
                if any(cells):
                    candidates.append((delimiter, number, cells))
    if not candidates:
        raise InputError(f"{path} is empty. It needs a header and one row for each clip.")

    def merit(candidate: tuple[str, int, list[str]]) -> tuple[int, bool, int, int]:
        _, number, cells = candidate
        matches = sum(any(same_name(cell, name) for cell in cells) for name in expected)
        filled = sum(map(bool, cells))
        return matches, filled > 1, -number, filled

    return max(candidates, key=merit)
