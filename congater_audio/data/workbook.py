"""The sheet of an Excel workbook that lists the clips."""

from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import openpyxl
import pandas as pd

from ..errors import InputError
from . import limits
from .report import quoted
from .table import cell_text, find_header, rows_below


def read_workbook(path: Path, expected: Sequence[str]) -> tuple[pd.DataFrame, list[str]]:
    """What `read_table` gives, from the visible sheet whose header has the most `expected` names."""
    limits.check_bytes(path, limits.MAX_WORKBOOK_BYTES)
    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except (BadZipFile, KeyError, ValueError, SyntaxError) as error:  # SyntaxError: damaged XML
        raise InputError(f"{path} cannot be read as a workbook ({error}). Save it again, with no password.") from error
    sheets = {}
    for sheet in book.worksheets:
        rows = [[cell_text(value) for value in row] for row in sheet.iter_rows(values_only=True)]
        for merged in sheet.merged_cells.ranges:  # a value that spans rows is stored in the first alone
            for row in rows[merged.min_row : merged.max_row]:
                row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
        if sheet.sheet_state == "visible" and (header := find_header(rows, expected)):
            sheets[sheet.title] = header, rows
    if not sheets:
        raise InputError(f"{path} is empty. It needs a header and one row for each clip.")
    most = max(header.matches for header, _ in sheets.values())
    best = [title for title, (header, _) in sheets.items() if header.matches == most]
    if len(best) > 1 and most:
        raise InputError(
            f"The sheets {quoted(best)} of {path} could each list the clips. Join them, or hide all but one."
        )
    return rows_below(path, *sheets[best[0]])
