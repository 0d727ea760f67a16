"""The names of splits, and a split for a manifest that has none."""

import re
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ..errors import InputError
from .report import unusable_rows
from .tags import TAG_SEPARATOR
from .text import fold, is_among

SPLITS = ("train", "valid", "test")
_SPLIT_OF_NAME = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "val", "validation", "dev"], "valid"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
# In a cell, `eval` could mean either held-out split. In the name of a file, `datasets` takes it for test.
_SPLIT_OF_WORD = _SPLIT_OF_NAME | {"eval": "test", "evaluation": "test"}

_FOLDS = 7  # one each for valid and test, so about 14% of the clips each
_STRATA_OF_NUMBERS = 5  # fifths spread a number's range, and a small corpus can still fill them
_MOST_UNITS_TO_BALANCE = 5_000  # StratifiedGroupKFold places groups one by one, which gets slow


def split_called(name: str) -> str:
    """Return the split that `name` means, such as `valid` for `Dev`, or an empty text if it means none."""
    return _SPLIT_OF_NAME.get(fold(name), "")


def split_in_name(path: str) -> str:
    """Find a split in a path as `datasets` does, or return an empty text.

    The split's word stands between signs or digits. The folders' names count before the file's own.
    """
    folders, _, file_name = path.lower().rpartition("/")
    for part in (folders, file_name):
        words = re.split(r"[-._ /0-9]", part)
        splits = {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}
        if len(splits) == 1:
            return splits.pop()
    return ""


def parse_splits(cells: pd.Series) -> tuple[pd.Series, list[str]]:
    """Return our name for each cell's split, and the problems. An unusable split is empty."""
    splits = cells.map({cell: split_called(cell) for cell in cells.unique()})
    fix = "Write train, valid or test."
    problems = unusable_rows(cells[cells == ""], "The split is empty", fix)
    problems += unusable_rows(cells[(splits == "") & (cells != "")], "The split is unknown", fix)
    return splits, problems


def refuse_overlooked_split(cells: pd.DataFrame, in_use: Sequence[str]) -> None:
    """Refuse a table whose splits stand under another name, since making a split would silently mix them up."""
    for name, column in cells.items():
        splits = {split_called(cell) for cell in column.unique() if cell}
        if "" not in splits and len(splits) > 1 and not is_among(str(name), in_use):
            raise InputError(
                f"There is no column 'split', but {name!r} holds the names of splits. "
                f"Use it with split_column={name!r}, or remove it to have a new split made."
            )


def refuse_lone_train_folder(cells: pd.DataFrame, paths: pd.Series) -> None:
    """Refuse a folder in which `train` lies beside folders of unknown splits, whose clips would be trained on.

    It is no split if some column says `train` for all its clips, as the label does for the sound of a train.
    """
    is_in_train = paths.str.contains(r"(?:^|/)train(?:ing)?/", case=False)
    if is_in_train.all() or not is_in_train.any():
        return
    for _, column in cells[is_in_train].items():
        if all(split_called(cell) == "train" for cell in column.unique()):
            return
    raise InputError(
        f"Some clips lie in a folder called train, but the split of others is unknown, such as "
        f"{paths[~is_in_train].iloc[0]!r}. Call their folder valid or test, or name only the folder train."
    )


def strata_of(
    table: pd.DataFrame, domains: Sequence[str], multi_label: bool, numbers: Mapping[str, pd.Series]
) -> pd.Series:
    """Return what a made split spreads evenly: the label, or without labels the first domain.

    A row with tags has an entry for each. The columns in `numbers` count by their quantile.
    """
    key = "label"
    if domains and (table["label"] == "").all():
        key = domains[0]
    if key in numbers:
        quantiles = numbers[key].rank(pct=True)
        return (quantiles * _STRATA_OF_NUMBERS).map(np.ceil).fillna(0)
    if multi_label and key == "label":
        return table[key].str.split(TAG_SEPARATOR).explode()
    return table[key]


def make_split(units: pd.Series, strata: pd.Series, seed: int) -> pd.Series:
    """Give each row a split, with the rows of one unit together and each stratum spread evenly.

    `strata` has one or more entries under each row, and a row is placed by its rarest one. Every stratum occurs in
    train. The result depends on the names of the units and on the seed, but not on the order of the rows.
    """
    generator = np.random.RandomState(seed % 2**32)
    sorted_codes, unit_names = pd.factorize(units, sort=True)
    if len(unit_names) < len(SPLITS):
        raise InputError(
            f"Three splits cannot be made from {len(unit_names)} file(s) or group(s); copies and segments of one file "
            "count as one. Add recordings, group them more finely, or add a split column."
        )
    unit_codes = pd.Series(generator.permutation(len(unit_names))[sorted_codes], index=units.index)
    rarest_first = strata.value_counts().sort_index().sort_values(kind="stable").index
    stratum_codes = pd.Series(rarest_first.get_indexer(pd.Index(strata)), index=strata.index)

    rows = pd.DataFrame({"unit": unit_codes, "stratum": stratum_codes.groupby(level=0).min()})
    rows = rows.sort_values(["unit", "stratum"])
    rows["fold"] = _assign_folds(rows["unit"].to_numpy(), rows["stratum"].to_numpy())
    split_of_fold = _held_out_folds(rows, generator)
    splits = rows["fold"].map(split_of_fold).fillna("train")
    splits = splits.reindex(units.index).astype(str)

    # A stratum that train lacks sends one of its units there.
    is_in_train = splits.loc[stratum_codes.index].to_numpy() == "train"
    for stratum in sorted(set(stratum_codes) - set(stratum_codes[is_in_train])):
        members = stratum_codes.index[stratum_codes == stratum]
        if not (splits.loc[members] == "train").any():
            splits[unit_codes == unit_codes.loc[members].min()] = "train"
    return splits


def _held_out_folds(rows: pd.DataFrame, generator: np.random.RandomState) -> dict[int, str]:
    """Choose the folds for test and valid. They should be of ordinary size, and show as many strata as they can."""
    folds = rows.groupby("fold")["stratum"].agg(["size", "nunique"])
    folds = folds.sample(frac=1, random_state=generator)
    folds["oversized"] = folds["size"] > 2 * len(rows) / len(folds)
    best_first = folds.sort_values(["oversized", "nunique"], ascending=[True, False], kind="stable").index
    candidates = best_first[:-1]  # train keeps at least one fold
    return dict(zip(candidates, ("test", "valid"), strict=False))


def _assign_folds(units: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Give each row a fold. Rows arrive sorted by unit, and units are numbered from 0 in a random order."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to load, and often not needed

    _, first_rows = np.unique(units, return_index=True)
    fold_count = min(_FOLDS, len(first_rows))
    # Either all rows are balanced with their units as groups, or each unit is placed by its first row.
    balances_rows = len(first_rows) < len(units) and len(first_rows) <= _MOST_UNITS_TO_BALANCE
    if not balances_rows:
        strata = strata[first_rows]
    largest_stratum = int(np.bincount(strata).max())
    if largest_stratum < len(SPLITS):
        return units % fold_count
    fold_count = min(fold_count, largest_stratum)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a rare label cannot reach every fold, and need not
        if balances_rows:
            partitions = list(StratifiedGroupKFold(fold_count).split(strata, strata, units))
        else:
            partitions = list(StratifiedKFold(fold_count).split(strata, strata))
    folds = np.empty(len(strata), dtype=int)
    for number, (_, members) in enumerate(partitions):
        folds[members] = number
    if balances_rows:
        return folds
    return folds[units]
