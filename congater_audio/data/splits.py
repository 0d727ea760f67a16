"""The names of splits, and a split for a manifest that has none."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ..errors import InputError

SPLITS = ("train", "valid", "test")
SPLIT_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "val", "validation", "dev"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}

_FOLDS = 7  # one each for valid and test, so about 14% of the clips each
_STRATA_OF_NUMBERS = 5
_MOST_UNITS_TO_BALANCE = 5_000  # StratifiedGroupKFold places groups one by one, which gets slow


def strata_of(
    table: pd.DataFrame, domains: Sequence[str], multi_label: bool, numbers: Mapping[str, pd.Series]
) -> pd.Series:
    """What a made split spreads evenly: the label, or else the first domain. Numbers count by their quantile."""
    key = domains[0] if domains and (table["label"] == "").all() else "label"
    if key in numbers:
        return (numbers[key].rank(pct=True) * _STRATA_OF_NUMBERS).map(np.ceil).fillna(0)
    return table[key].str.split(";").explode() if multi_label and key == "label" else table[key]


def make_split(units: pd.Series, strata: pd.Series, seed: int) -> pd.Series:
    """A split for each row, with rows of one unit together and each stratum spread evenly.

    `strata` has one or more entries under each row's number; a row is placed by its rarest one. Every stratum
    occurs in train. The result depends on the names of the units and on the seed, not on the order of the rows.
    """
    rng = np.random.RandomState(seed % 2**32)
    unit_codes, unit_names = pd.factorize(units, sort=True)
    if len(unit_names) < len(SPLITS):
        raise InputError(
            f"Three splits cannot be made from {len(unit_names)} file(s) or group(s); copies and segments of one file "
            "count as one. "
            "Add recordings, group them more finely, or add a split column."
        )
    unit = pd.Series(rng.permutation(len(unit_names))[unit_codes], index=units.index)
    by_rarity = strata.value_counts().sort_index().sort_values(kind="stable").index
    rank = pd.Series(by_rarity.get_indexer(pd.Index(strata)), index=strata.index)
    rows = pd.DataFrame({"unit": unit, "stratum": rank.groupby(level=0).min()}).sort_values(["unit", "stratum"])
    rows["fold"] = _assign_folds(rows["unit"].to_numpy(), rows["stratum"].to_numpy())

    # Held-out folds should be of ordinary size and show as many strata as they can.
    folds = rows.groupby("fold")["stratum"].agg(["size", "nunique"]).sample(frac=1, random_state=rng)
    folds["oversized"] = folds["size"] > 2 * len(rows) / len(folds)
    held_out = folds.sort_values(["oversized", "nunique"], ascending=[True, False], kind="stable").index
    names = dict(zip(held_out[:-1], ("test", "valid"), strict=False))
    split = rows["fold"].map(lambda fold: names.get(fold, "train")).reindex(units.index).astype(str)

    for stratum in sorted(set(rank) - set(rank[split.loc[rank.index].to_numpy() == "train"])):
        holders = rank.index[rank == stratum]
        if not (split.loc[holders] == "train").any():
            split[unit == unit.loc[holders].min()] = "train"
    return split


def _assign_folds(units: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """A fold for each row. Rows arrive sorted by unit, and units are numbered from 0 in a random order."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to load, and often not needed

    first_rows = np.unique(units, return_index=True)[1]
    count = min(_FOLDS, len(first_rows))
    balance_groups = len(first_rows) < len(units) and len(first_rows) <= _MOST_UNITS_TO_BALANCE
    if not balance_groups:
        strata = strata[first_rows]
    largest_stratum = int(np.bincount(strata).max())
    if largest_stratum < len(SPLITS):
        return units % count
    count = min(count, largest_stratum)
    splitter = StratifiedGroupKFold(count) if balance_groups else StratifiedKFold(count)
    folds = np.empty(len(strata), dtype=int)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a rare label cannot reach every fold, and need not
        for fold, (_, members) in enumerate(splitter.split(strata, strata, units if balance_groups else None)):
            folds[members] = fold
    return folds if balance_groups else folds[units]
