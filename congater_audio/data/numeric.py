"""Columns of numbers: reading them as people type them, telling them from classes, and cutting them into bins."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from ..errors import InputError
from ..labels import whole_numbers_are_classes
from .report import name_cells

_NUMBER = r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?"
_MAYBE_GROUPED = r"[+-]?[1-9]\d{0,2},\d{3}"  # 1,500 is fifteen hundred, or one and a half
# Thousands that cannot be decimals: 1,200.5 and 1.200,5 and 1 200.
_CLEARLY_GROUPED = r"[+-]?\d{1,3}(?:(?:,\d{3})+\.\d+|(?:\.\d{3})+,\d+|(?:[ ']\d{3})+(?:[.,]\d+)?)"
_GROUPING_SIGN = re.compile(r"[ ']|[.,](?=.*[.,])")
_FRACTION = r"[.,]\d*[1-9]|e-"
_WORDS_FOR_UNKNOWN = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-")

_LEAST_SHARE_OF_NUMBERS = 0.8  # a few mistyped cells do not turn numbers into names
# Decimals can be names, as versions are. Three always pass, and up to ten if each recurs.
_FEWEST_DECIMAL_NAMES = 3
_MOST_DECIMAL_NAMES = 10


def filled_cells(cells: pd.Series) -> pd.Series:
    """Return the cells that are neither empty nor a word for unknown, in lower case and with plain digits and signs."""
    texts = cells.astype(str).str.normalize("NFKC").str.strip().str.lower()
    texts = texts.str.replace("\N{MINUS SIGN}", "-")
    is_grouped = texts.str.fullmatch(_CLEARLY_GROUPED)
    ungrouped = texts[is_grouped].map(lambda text: _GROUPING_SIGN.sub("", text))
    texts = texts.mask(is_grouped, ungrouped)
    return texts[~texts.isin(_WORDS_FOR_UNKNOWN)]


def as_numbers(cells: pd.Series, name: str, fix: str = "Write a number, or leave the cell empty.") -> pd.Series:
    """Read the column `name` as floats, with NaN for unknown. A comma marks decimals where that leaves no doubt."""
    texts = filled_cells(cells)
    numbers = _parse_numbers(texts).reindex(texts.index)
    is_wrong = ~(numbers.abs() <= np.finfo(np.float32).max)
    if is_wrong.any():
        wrong_cells = cells.loc[texts.index[is_wrong]]
        raise InputError(f"Numbers are needed in {name!r}, which has {name_cells(wrong_cells)}. {fix}")

    with_comma = texts[texts.str.contains(",")]
    has_points = texts.str.contains(".", regex=False).any()
    if len(with_comma) and (has_points or with_comma.str.fullmatch(_MAYBE_GROUPED).all()):
        raise InputError(
            f"In {name!r}, a comma could mark decimals or thousands: {name_cells(with_comma)}. "
            "Write decimals with a point, and thousands with no sign."
        )
    return numbers.reindex(cells.index)


def as_cells(numbers: pd.Series) -> pd.Series:
    """Write each number in one spelling, which `from_cells` reads back. NaN becomes an empty cell."""
    return numbers.map(_as_cell).astype(str)


def from_cells(cells: pd.Series) -> pd.Series:
    """Read the numbers that `as_cells` wrote."""
    return cells.map(lambda cell: float(cell or "nan")).astype(float)


def has_decimals(cells: pd.Series) -> bool:
    """Tell whether the cells are numbers, and not all of them whole."""
    return bool(_distinct_numbers(cells).str.contains(_FRACTION).any())


def may_be_measurements(cells: pd.Series) -> bool:
    """Tell whether the cells are numbers that cannot be taken for classes without asking.

    Years, hertz and decimals would silently become hundreds of classes. Ids would become a meaningless quantity.
    """
    if has_decimals(cells):
        filled = cells[cells != ""]
        most_names = np.clip(len(filled) / 2, _FEWEST_DECIMAL_NAMES, _MOST_DECIMAL_NAMES)
        return bool(filled.nunique() > most_names)
    numbers = _parse_numbers(_distinct_numbers(cells))
    return not whole_numbers_are_classes(set(numbers))


def bin_edges(numbers: pd.Series, bins: int | Sequence[float], name: str) -> tuple[float, ...]:
    """Give the numbers at which each bin but the first begins. `bins` holds these edges, or a count of bins."""
    if isinstance(bins, int | np.integer) and bins >= 2:
        return _quantile_edges(numbers, int(bins), name)
    edges = np.asarray(bins)
    is_list_of_numbers = edges.ndim == 1 and edges.dtype.kind in "iuf" and len(edges) > 0
    if not is_list_of_numbers or not (np.diff(edges, prepend=-np.inf) > 0).all():
        raise InputError(f"The bins of {name!r} are {bins!r}. Give a count from 2, or rising edges such as [30, 50].")
    return tuple(map(float, edges))


def bin_names(numbers: pd.Series, edges: Sequence[float]) -> pd.Series:
    """Name each number's bin, as in `2: 30 to 50`. The names sort in the bins' order. A bin holds its lower edge."""
    inner_spans = [f"{low:g} to {high:g}" for low, high in pairwise(edges)]
    spans = [f"under {edges[0]:g}", *inner_spans, f"from {edges[-1]:g}"]
    digits = len(str(len(spans)))
    names = np.array([f"{rank:0{digits}}: {span}" for rank, span in enumerate(spans, 1)])
    bins = np.searchsorted(edges, numbers, side="right")
    return pd.Series(names[bins], index=numbers.index, dtype=str).mask(numbers.isna(), "")


def _quantile_edges(numbers: pd.Series, bins: int, name: str) -> tuple[float, ...]:
    """Cut at the quantiles. Ties can leave fewer bins than were asked for."""
    ordered = np.sort(numbers.dropna().to_numpy())
    distinct = np.unique(ordered)
    if len(distinct) < 2:
        raise InputError(f"The column {name!r} has under two different numbers in train, so it cannot be cut.")
    bins = min(bins, len(ordered))
    quantiles = ordered[np.arange(1, bins) * len(ordered) // bins]
    # An edge at the lowest number would leave the first bin empty.
    edges = np.maximum(quantiles, distinct[1])
    return tuple(np.unique(edges).tolist())


def _distinct_numbers(cells: pd.Series) -> pd.Series:
    """Return the different cells that are numbers, or none if the column is mostly text."""
    texts = filled_cells(cells.drop_duplicates())
    numbers = texts[texts.str.fullmatch(_NUMBER)]
    if len(numbers) < _LEAST_SHARE_OF_NUMBERS * len(texts):
        return numbers.iloc[:0]
    return numbers


def _parse_numbers(texts: pd.Series) -> pd.Series:
    """Convert the texts that are numbers, and leave out the others."""
    numbers = texts[texts.str.fullmatch(_NUMBER)]
    return numbers.str.replace(",", ".").map(float).astype(float)


def _as_cell(number: float) -> str:
    if np.isnan(number):
        return ""
    return repr(number + 0.0).removesuffix(".0")  # adding zero turns −0 into 0
