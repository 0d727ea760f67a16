"""From the columns of a user's file to a manifest's own: which is which, and what their cells mean."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from ..errors import InputError
from . import limits, numeric
from .report import quoted, unusable_rows
from .sources import Source
from .splits import SPLIT_SPELLINGS
from .text import find_column, fold, plain_text, same_name

Bins: TypeAlias = Mapping[str, int | Sequence[float]]

RESERVED_NAMES = ("waveforms", "lengths", "label", "group", "path", "split")
# What `fit` would take for the task's target, or a table of segments for its own.
_TAKEN_KEYS = (*RESERVED_NAMES, "labels", "target", "targets", "start", "end")
KEEP_PREFIX = "keep:"
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\\w")


_NO_DOMAIN = "check --domain; to train on one recorder's clips, give --one-recorder"


def check_domain_names(domains: Sequence[str], label: str | None) -> None:
    if isinstance(domains, str):
        raise InputError(f"domains must be a list of column names. Write [{domains!r}].")
    for position, domain in enumerate(domains):
        if any(same_name(domain, name) for name in RESERVED_NAMES):
            raise InputError(
                f"A domain cannot be called {domain!r}: {quoted(RESERVED_NAMES)} are reserved. Rename its column."
            )
        if any(same_name(domain, earlier) for earlier in domains[:position]):
            raise InputError(f"The domain {domain!r} is named twice. Name it once.")
        if label is not None and same_name(domain, label):
            raise InputError(f"{domain!r} cannot be both the label and a domain to remove. Choose one role for it.")


def keep_key(name: str) -> str:
    """A kept column's name in a manifest's table and in batches: its own, unless that has another meaning there."""
    return KEEP_PREFIX + name if any(same_name(name, taken) for taken in _TAKEN_KEYS) else name


def kept_columns(keep: Sequence[str], domains: Sequence[str], label: str | None) -> dict[str, str]:
    """Each one's key and name. The label is kept anyway, and is left out."""
    if isinstance(keep, str):
        raise InputError(f"keep must be a list of column names. Write [{keep!r}].")
    kept: dict[str, str] = {}
    for name in keep:
        if any(same_name(name, domain) for domain in domains):
            raise InputError(f"{name!r} cannot be both kept and removed as a domain. Choose one role for it.")
        if not any(same_name(name, other) for other in [label or "", *kept.values()]):
            kept[keep_key(name)] = name
    return kept


def bins_by_domain(bins: Bins, domains: Sequence[str]) -> Bins:
    """Under the names that the domains were given."""
    if unknown := [name for name in bins if not any(same_name(name, domain) for domain in domains)]:
        raise InputError(f"--bins cuts domains, and {quoted(unknown)} is none. The domains are {quoted(domains)}.")
    return {domain: cuts for domain in domains for name, cuts in bins.items() if same_name(name, domain)}


def pick_columns(source: Source, wanted: dict[str, str], keep: Collection[str] = ()) -> pd.DataFrame:
    """The file's columns under our names. `wanted` maps each of ours to the name in the file."""
    fixes = {
        "path": "name the column of file paths with --path-column",
        "label": "name the label column with --label, or pass --no-labels",
        "split": "check --split-column",
        "group": "check --group",
        **dict.fromkeys(keep, "check --keep"),
    }
    found = {ours: find_column(source.cells, theirs) for ours, theirs in wanted.items()}
    missing = [
        f"no column {wanted[ours]!r} ({fixes.get(ours, _NO_DOMAIN)})"
        for ours, column in found.items()
        if column is None
    ]
    if missing:
        advice = (
            "A folder gives labels as label/clip.wav or split/label/clip.wav, and any column with --pattern, "
            "such as {label}_{speaker}_{take}.wav or {speaker}/{label}/*.wav. To use a table in it, name that file."
            if source.is_listing
            else "A table needs a header, and as text, commas, tabs or semicolons between its cells."
        )
        raise InputError(
            f"{source.name} has {' and '.join(missing)}. Its columns are {quoted(source.cells.columns)}. {advice}"
        )
    return pd.DataFrame({ours: column for ours, column in found.items() if column is not None})


def numeric_columns(
    table: pd.DataFrame,
    names: Mapping[str, str],
    keep: Collection[str],
    bins: Bins,
    *,
    regression: bool,
    says_classes: bool,
) -> dict[str, pd.Series]:
    """The numbers of the columns that hold some. Decimals that would silently become classes are refused."""
    if not regression and not says_classes:
        fix = "To predict the number, give --regression. If these are names, give --single-label or --multi-label."
        numeric.refuse_measurement(table["label"], names.get("label", ""), fix)
    for domain in (key for key in names if key not in (*RESERVED_NAMES, *keep, *bins)):
        fix = f"Cut it into ranges with --bins {domain}=5. If these are names, give --bins {domain}=0."
        numeric.refuse_measurement(table[domain], domain, fix)
    keys = [domain for domain, cuts in bins.items() if not np.array_equal(cuts, 0)] + ["label"] * regression
    keys += [key for key in keep if numeric.has_decimals(table[key])]
    return {key: numeric.as_numbers(table[key], names[key]) for key in keys}


def text_column(source: Source, name: str) -> str:
    """As the file spells it."""
    if (found := find_column(source.cells, name)) is None:
        raise InputError(
            f"{source.name} has no column {name!r} (check --text). Its columns are {quoted(source.cells.columns)}."
        )
    return str(found.name)


def parse_paths(cells: pd.Series, folder: Path) -> tuple[pd.Series, list[str]]:
    """Absolute paths, empty where a cell is unusable, and the problems found."""
    foreign = cells.str.match(_WINDOWS_ROOT.pattern) & (os.name != "nt")
    problems = unusable_rows(cells[cells == ""], "The path is empty", "Fill it in, or remove the row.")
    problems += unusable_rows(
        cells[foreign], "The path starts at a Windows drive or share", "Make it relative to the manifest."
    )
    root = str(folder)
    return cells.mask(foreign, "").map(lambda cell: cell and _locate(root, cell)), problems


def portable_path(cell: str) -> str:
    """A path as written, but the same whichever system wrote it."""
    return posixpath.normpath(unicodedata.normalize("NFC", cell).replace("\\", "/"))


def parse_splits(cells: pd.Series) -> tuple[pd.Series, list[str]]:
    """Our names of the splits, empty where a cell is unusable, and the problems found."""
    splits = cells.map({cell: SPLIT_SPELLINGS.get(fold(cell), "") for cell in cells.unique()})
    fix = "Write train, valid or test."
    problems = unusable_rows(cells[cells == ""], "The split is empty", fix)
    return splits, problems + unusable_rows(cells[(splits == "") & (cells != "")], "The split is unknown", fix)


def refuse_overlooked_split(cells: pd.DataFrame, in_use: Sequence[str]) -> None:
    """Making a split would silently mix up one that the user gave under another name."""
    for name, column in cells.items():
        splits = {SPLIT_SPELLINGS.get(fold(cell)) for cell in column.unique() if cell}
        if None not in splits and len(splits) > 1 and not any(same_name(str(name), used) for used in in_use):
            raise InputError(
                f"There is no column 'split', but {name!r} holds the names of splits. "
                f"Use it with --split-column {name!r}, or remove it to have a new split made."
            )


def check_value_counts(classes: Mapping[str, pd.Series]) -> None:
    for name, cells in classes.items():
        limit = limits.MAX_LABELS if name == "label" else limits.MAX_DOMAIN_VALUES
        if cells.nunique() > limit:
            raise InputError(
                f"The column {name!r} has {cells.nunique():,} different values, above the limit of {limit:,}. "
                "Check that it holds categories and not an id or a measurement."
            )


def _locate(root: str, cell: str) -> str:
    # Strings and not Path objects, which would take seconds on a large corpus.
    def absolute(text: str) -> str:
        return os.path.normpath(os.path.join(root, text.replace("\\", "/")))  # noqa: PTH118

    if cell.isascii():
        return absolute(cell)
    spellings = [cell, unicodedata.normalize("NFC", cell), unicodedata.normalize("NFD", cell), plain_text(cell)]
    return next(filter(os.path.exists, map(absolute, spellings)), absolute(spellings[1]))
