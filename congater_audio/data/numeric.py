"""Columns of numbers: reading them as people type them, telling them from class names, and cutting them into bins."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from ..errors import InputError
from .report import name_cells

_NUMBER = r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{0,2},\d{3}"  # 1,500 may be a thousand and a half
_CLEARLY_GROUPED = r"[+-]?\d{1,3}(?:(?:,\d{3})+\.\d+|(?:\.\d{3})+,\d+|(?:[ ']\d{3})+(?:[.,]\d+)?)"
_UNKNOWN = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")
_MOST_CLASSES = 10  # with names such as 1.0, 1.1 and 2.0


def as_numbers(cells: pd.Series, name: str, fix: str = "Write a number, or leave the cell empty.") -> pd.Series:
    """Floats, with NaN where a cell is empty or says so. A comma is a decimal sign where that leaves no doubt."""
    known = _known(cells)
    commas = known.str.contains(",")
    numbers = known[known.str.fullmatch(_NUMBER)].str.replace(",", ".").map(float).astype(float).reindex(known.index)
    if len(wrong := numbers.index[~(numbers.abs() <= np.finfo(np.float32).max)]):
        raise InputError(f"Numbers are needed in {name!r}, which has {name_cells(cells.loc[wrong])}. {fix}")
    if commas.any() and (known[commas].str.fullmatch(_GROUPED).all() or known.str.contains(".", regex=False).any()):
        raise InputError(
            f"In {name!r}, a comma could mark decimals or thousands: {name_cells(known[commas])}. "
            "Write decimals with a point, and thousands with no sign."
        )
    return numbers.reindex(cells.index)


def as_cells(numbers: pd.Series) -> pd.Series:
    """One spelling for each number, which `from_cells` reads back."""
    return numbers.map(lambda number: "" if np.isnan(number) else repr(number + 0.0).removesuffix(".0")).astype(str)


def from_cells(cells: pd.Series) -> pd.Series:
    return cells.map(lambda cell: float(cell or "nan")).astype(float)


def has_decimals(cells: pd.Series) -> bool:
    """Whether the values are numbers, not all of them whole. A few mistyped cells do not make them names."""
    known = _known(cells.drop_duplicates())
    numbers = known[known.str.fullmatch(_NUMBER)]
    return len(numbers) >= 0.8 * len(known) and bool(numbers.str.contains(r"[.,]\d*[1-9]|e-").any())


def refuse_measurement(cells: pd.Series, name: str, fix: str) -> None:
    """Decimals would each become a class. A few that recur, as versions do, are taken for names."""
    count = (known := cells[cells != ""]).nunique()
    if count > np.clip(len(known) / 2, 3, _MOST_CLASSES) and has_decimals(known):
        raise InputError(f"The column {name!r} holds {count:,} different decimal numbers, and no classes. {fix}")


def bin_edges(numbers: pd.Series, bins: int | Sequence[float], name: str) -> tuple[float, ...]:
    """Where each bin but the first begins: as given, or at the quantiles for a count. Ties can leave fewer bins."""
    if isinstance(bins, int | np.integer) and bins >= 2:
        values = np.sort(numbers.dropna().to_numpy())
        count = min(int(bins), len(values))
        starts = values[np.arange(1, count) * len(values) // count] if count else values
        # Ties with the lowest value would leave the first bin empty, so it ends behind them.
        behind = values[values > values.min(initial=np.inf)][:1]
        if not len(behind):
            raise InputError(f"The column {name!r} has under two different numbers in train, so it cannot be cut.")
        return tuple(np.unique(np.maximum(starts, behind)).tolist())
    edges = np.asarray(bins)
    if (
        edges.ndim != 1
        or edges.dtype.kind not in "iuf"
        or not len(edges)
        or not (np.diff(edges, prepend=-np.inf) > 0).all()
    ):
        raise InputError(f"The bins of {name!r} are {bins!r}. Give a count from 2, or rising edges such as [30, 50].")
    return tuple(map(float, edges))


def bin_names(numbers: pd.Series, edges: Sequence[float]) -> pd.Series:
    """Names that sort in the bins' order, such as `2: 30 to 50`. A bin holds its lower edge."""
    spans = [f"under {edges[0]:g}", *(f"{low:g} to {high:g}" for low, high in pairwise(edges)), f"from {edges[-1]:g}"]
    names = np.array([f"{place:0{len(str(len(spans)))}}: {span}" for place, span in enumerate(spans, 1)])
    found = names[np.searchsorted(edges, numbers, side="right")]
    return pd.Series(found, index=numbers.index, dtype=str).mask(numbers.isna(), "")


def _known(cells: pd.Series) -> pd.Series:
    # NFKC makes full-width digits plain.
    texts = cells.astype(str).str.normalize("NFKC").str.strip().str.lower().str.replace("\N{MINUS SIGN}", "-")
    grouped = texts.str.fullmatch(_CLEARLY_GROUPED)
    texts = texts.mask(grouped, texts[grouped].map(lambda text: re.sub(r"[ ']|[.,](?=.*[.,])", "", text)))
    return texts[~texts.isin(_UNKNOWN)]
