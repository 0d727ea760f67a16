"""When two pieces of users' text are the same."""

import re
import unicodedata

import pandas as pd

from ..errors import InputError
from .report import quoted

# Zero-width spaces, soft hyphens and direction marks come along with pasted text. The joiners U+200C and U+200D
# are not among them: they are part of the spelling of Persian and Indic words, and of emoji.
_INVISIBLE = re.compile("[\u00ad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")


def plain_text(cell: str) -> str:
    """One form for text that looks the same: accents as macOS or Windows stores them, and odd or unseen spaces."""
    if cell.isascii():
        return cell
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", cell)).replace("\N{NO-BREAK SPACE}", " ").strip()


def fold(text: str) -> str:
    """The form in which texts that differ only in case, spaces or joiners are equal."""
    unspaced = "".join(unicodedata.normalize("NFKC", plain_text(text)).casefold().split())
    return unspaced.replace("\u200c", "").replace("\u200d", "")


def same_name(first: str, second: str) -> bool:
    return fold(first).replace("_", "") == fold(second).replace("_", "")


def find_column(table: pd.DataFrame, name: str) -> pd.Series | None:
    """The column called `name`, whatever its case, spaces and underscores."""
    matches = [column for column in table.columns if same_name(column, name)]
    if len(matches) > 1:
        raise InputError(f"The columns {quoted(matches)} could each be {name!r}. Rename or remove all but one.")
    return table[matches[0]] if matches else None
