"""When two pieces of users' text are the same."""

import re
import unicodedata
from collections.abc import Iterable

import pandas as pd

from ..errors import InputError
from .report import quoted

# Zero-width spaces, soft hyphens and direction marks come along with pasted text. The joiners U+200C and U+200D
# are not among them: they are part of the spelling of Persian and Indic words, and of emoji.
_INVISIBLE = re.compile("[\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")


def plain_text(cell: str) -> str:
    """Give one form to texts that look the same.

    macOS and Windows store accents differently, and pasted text brings odd or invisible spaces along.
    """
    if cell.isascii():
        return cell
    visible = _INVISIBLE.sub("", cell)
    composed = unicodedata.normalize("NFC", visible)
    return composed.replace("\N{NO-BREAK SPACE}", " ").strip()


def fold(text: str) -> str:
    """Give one form to texts that differ only in case, spaces or joiners."""
    lower_case = unicodedata.normalize("NFKC", plain_text(text)).casefold()
    unspaced = "".join(lower_case.split())
    return unspaced.replace("\u200c", "").replace("\u200d", "")


def same_name(first: str, second: str) -> bool:
    """Tell whether two names of columns differ at most in case, spaces and underscores."""
    return fold(first).replace("_", "") == fold(second).replace("_", "")


def is_among(name: str, names: Iterable[str]) -> bool:
    """Tell whether one of `names` is the same name as `name`."""
    return any(same_name(name, other) for other in names)


def find_column(table: pd.DataFrame, name: str) -> pd.Series | None:
    """Find the column called `name`, whatever its case, spaces and underscores. Return None if there is none."""
    matches = [column for column in table.columns if same_name(column, name)]
    if not matches:
        return None
    if len(matches) > 1:
        raise InputError(f"The columns {quoted(matches)} could each be {name!r}. Rename or remove all but one.")
    return table[matches[0]]
