"""The wording of reports about a manifest: short lists, row numbers, and one error for many problems."""

import re
from collections.abc import Iterable, Sequence

import pandas as pd

from ..errors import InputError

_ESCAPE = re.compile(r"\\\\|\\u(200[cd])")


def abbreviate(items: Iterable[object], *, shown: int = 8, separator: str = ", ") -> str:
    listed = list(items)
    rest = f" and {len(listed) - shown:,} more" if len(listed) > shown else ""
    return separator.join(map(str, listed[:shown])) + rest


def quote(value: object) -> str:
    """As `repr`, which would also spell out the joiners that belong to Persian and Indic words."""
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)) if escape[1] else escape[0], repr(value))


def quoted(values: Iterable[str]) -> str:
    return abbreviate(map(quote, values), shown=30) or "none"


def name_rows(rows: Iterable[object], *, shown: int = 8) -> str:
    listed = list(dict.fromkeys(rows))
    return f"{'row' if len(listed) == 1 else 'rows'} {abbreviate(listed, shown=shown)}"


def name_cells(cells: pd.Series) -> str:
    """Each distinct text with the rows that hold it, as in `'dog' (rows 2, 5); 'cat' (row 3)`."""
    rows: dict[str, list[object]] = {}
    for row, text in cells.items():
        rows.setdefault(text, []).append(row)
    # The rows of a folder are called by their paths, which need not be said twice.
    named = (
        quote(text)
        if text.endswith(str(found[0])) and isinstance(found[0], str)
        else f"{quote(text)} ({name_rows(found, shown=5)})"
        for text, found in rows.items()
    )
    return abbreviate(named, separator="; ")


def report(subject: str, problems: Sequence[str]) -> InputError:
    count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
    return InputError("\n- ".join([f"{subject} has {count}:", *problems]))


def unusable_rows(cells: pd.Series, problem: str, fix: str) -> list[str]:
    """The problem of the rows that hold `cells`, if there are any."""
    if cells.empty:
        return []
    return [f"{problem}: {name_cells(cells) if (cells != '').any() else name_rows(cells.index)}. {fix}"]
