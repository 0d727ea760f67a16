"""The wording of reports about a manifest: short lists, row numbers, and one error for many problems."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd

from ..errors import InputError

# An escaped backslash is matched too, so that the text behind it is not taken for an escape.
_ESCAPED_JOINER = re.compile(r"\\\\|\\u(?P<code>200[cd])")


def abbreviate(items: Iterable[object], *, shown: int = 8, separator: str = ", ") -> str:
    """List the first few items, and count the rest."""
    texts = list(map(str, items))
    listed = separator.join(texts[:shown])
    if len(texts) > shown:
        listed += f" and {len(texts) - shown:,} more"
    return listed


def quote(value: object) -> str:
    """Quote a value as `repr` does, but leave the joiners in Persian and Indic words as they are."""

    def unescaped(match: re.Match[str]) -> str:
        if match["code"]:
            return chr(int(match["code"], 16))
        return match[0]

    return _ESCAPED_JOINER.sub(unescaped, repr(value))


def quoted(values: Iterable[str]) -> str:
    """List values in quotation marks, or say `none`."""
    return abbreviate(map(quote, values), shown=30) or "none"


def name_rows(rows: Iterable[object], *, shown: int = 8) -> str:
    """Name some rows, as in `row 2` or `rows 2, 5`."""
    distinct = list(dict.fromkeys(rows))
    noun = "row" if len(distinct) == 1 else "rows"
    return f"{noun} {abbreviate(distinct, shown=shown)}"


def name_cells(cells: pd.Series) -> str:
    """Name each different text with the rows that hold it, as in `'dog' (rows 2, 5); 'cat' (row 3)`."""
    rows_of_text = defaultdict(list)
    for row, text in cells.items():
        rows_of_text[text].append(row)
    entries = []
    for text, rows in rows_of_text.items():
        # The rows of a folder are called by their paths, which need not be said twice.
        if isinstance(rows[0], str) and text.endswith(rows[0]):
            entries.append(quote(text))
        else:
            entries.append(f"{quote(text)} ({name_rows(rows, shown=5)})")
    return abbreviate(entries, separator="; ")


def unusable_rows(cells: pd.Series, problem: str, fix: str) -> list[str]:
    """Word the problem of the rows that hold `cells`, as a list of one sentence. Without such rows it is empty."""
    if cells.empty:
        return []
    if (cells == "").all():
        return [f"{problem}: {name_rows(cells.index)}. {fix}"]
    return [f"{problem}: {name_cells(cells)}. {fix}"]


def report(subject: str, problems: Sequence[str]) -> InputError:
    """Return one error that lists all problems of some data."""
    count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
    return InputError("\n- ".join([f"{subject} has {count}:", *problems]))
