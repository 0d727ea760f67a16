"""How the figures of a result's table are written in reports.

A column's name says how. `leakage_low[device]` is a bound of `leakage`, which is shown in percent.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import pandas as pd

from ..measures.intervals import suffixed
from ..tasks.scores import is_percentage

Names: TypeAlias = Mapping[str, Sequence[str]]
"""For each column of the batches, the names behind its codes."""

_SHARES = ("leakage", "deviation_leakage", "chance", "removed", "kept", "readable")
_COUNTS = ("omega", "clips")


def stem_of(column: str) -> str:
    """Return a column's name without the part in brackets."""
    return column.partition("[")[0]


def is_share(column: str) -> bool:
    """Say whether a column is shown in percent. A user's own metric may be anything, so it is not."""
    name = stem_of(column)
    for suffix in ("_low", "_high", "_change", "_constant"):
        name = name.removesuffix(suffix)
    return is_percentage(name) or name.startswith(_SHARES)


def cell(column: str, value: float | str) -> str:
    """Write a value as a table shows it. A share is in percent, without the sign."""
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return "–"
    if stem_of(column) in _COUNTS:
        return f"{value:.10g}"
    if is_share(column):
        return f"{100 * value:z.1f}"
    return f"{value:z.3f}"


def with_unit(row: pd.Series, column: str) -> str:
    """Write a figure as a sentence shows it. A share has its percent sign."""
    text = cell(column, row[column])
    if is_share(column):
        return text + "%"
    return text


def with_bounds(row: pd.Series, column: str, *, unit: bool = False) -> str:
    """Write a figure with its 95% interval, if the row has one."""
    value = with_unit(row, column) if unit else cell(column, row[column])
    if suffixed(column, "_low") not in row or math.isnan(row[column]):
        return value
    low = cell(column, row[suffixed(column, "_low")])
    high = cell(column, row[suffixed(column, "_high")])
    return f"{value} ({low} to {high})"


def percent(share: float) -> str:
    """Write a share with two digits, however small it is. Among 500 values, chance is 0.2%."""
    if abs(share) < 0.1:
        return f"{100 * share:z.2g}%"
    return f"{share:.0%}"


def omega_in_words(omega: Mapping[str, float]) -> str:
    """Write each dial with its ω, as in `device=1 place=0`."""
    return " ".join(f"{domain}={value:g}" for domain, value in omega.items())


def probes_in_words(probes: Iterable[str]) -> str:
    """List probes by their names, as in "the linear and two-layer probes"."""
    names = [name.replace("two_layer", "two-layer").replace("_", " ") for name in probes]
    if not names:
        return "no probe"
    if len(names) == 1:
        return f"the {names[0]} probe"
    return f"the {', '.join(names[:-1])} and {names[-1]} probes"


def capitalised(text: str) -> str:
    """Raise the first letter. `str.capitalize` would also lower the others, as in a user's names."""
    return text[:1].upper() + text[1:]


def name_of(names: Names, key: str, code: int) -> str:
    """Return the name behind a code of the column `key`, or the code itself if it has none."""
    known_names = names.get(key, ())
    if code < len(known_names):
        return known_names[code]
    return str(code)


def keep_names(columns: Iterable[str]) -> list[str]:
    """Return the names that were given as `keep`, going by a result's columns `readable[name]`."""
    prefix = "readable["
    return [column.removeprefix(prefix)[:-1] for column in columns if column.startswith(prefix)]
