"""split.csv, the list of the clips that a model has met.

It lies beside the gates. It names the user's files and the values of the domains, so it is never pushed to the hub.
"""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..files import FileSet, check_output, has_signature

SPLIT_FILE = "split.csv"

_HEADER_UP_TO_FORMAT_2 = "path,fingerprint,split"
# A spreadsheet would run such a cell as a formula, unless an apostrophe precedes it.
_FORMULA = re.compile(r"'*\s*[=+\-@].", re.DOTALL)


def write_split(path: Path, rows: list[dict[str, str]]) -> None:
    """Write rows of text. The columns are all keys that any row has."""
    columns: dict[str, str] = {}
    for row in rows:
        columns |= row
    # A file's name need not be valid Unicode.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_escaped, columns))
        for row in rows:
            writer.writerow(_escaped(row.get(column, "")) for column in columns)


def read_split(path: Path) -> list[dict[str, str]]:
    """Return the rows that `write_split` was given, with an empty text where a row lacked a column."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy the whole folder, or save it again.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *lines = filter(None, csv.reader(file))
        columns = list(map(_unescaped, header))
        return [dict(zip(columns, map(_unescaped, cells), strict=True)) for cells in lines]
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error


def has_old_split(folder: Path) -> bool:
    """Tell whether the folder has the list that runs had up to format 2, which their gates.json does not mention."""
    return has_signature(folder / SPLIT_FILE, _HEADER_UP_TO_FORMAT_2)


def with_split(files: FileSet, folder: Path, *, will_write: bool) -> FileSet:
    """Add the folder's split.csv to a set of files if it is ours. A user's own table may well have the same name."""
    if has_old_split(folder) or _gates_mention_split(folder):
        return replace(files, members=(*files.members, SPLIT_FILE))
    if will_write:
        check_output(folder / SPLIT_FILE, is_ours=lambda _: False)
    return files


def _gates_mention_split(folder: Path) -> bool:
    try:
        return json.loads((folder / "gates.json").read_bytes())["split"] is True
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _escaped(cell: str) -> str:
    return "'" + cell if _FORMULA.match(cell) else cell


def _unescaped(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
