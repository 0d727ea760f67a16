"""The development sets of TAU Urban Acoustic Scenes 2022 Mobile and 2020 Mobile as a manifest."""

import os
from pathlib import Path

import pandas as pd

from ..errors import InputError
from ..files import StrPath
from .clips import Manifest
from .folders import parse_paths
from .report import abbreviate, quoted, report, unusable_rows
from .table import read_table

_META = "meta.csv"
_META_COLUMNS = ["filename", "scene_label", "identifier", "source_label"]
_FOLD_FILES = {"train": "evaluation_setup/fold1_train.csv", "test": "evaluation_setup/fold1_evaluate.csv"}


def read_tau(folder: StrPath) -> Manifest:
    """Read the official split, with the domains `device` and `location` (the city) and recording places as groups.

    `folder` is the data set's own, or the one that holds it. Rows are numbered as in meta.csv, and clips outside both
    folds are left out. There is no `valid` split.
    """
    root = _find_root(Path(folder).expanduser().resolve())
    missing = [name for name in ("audio/", _META, *_FOLD_FILES.values()) if not (root / name).exists()]
    if missing:
        raise InputError(
            f"{root} is not a whole TAU development set: it lacks {', '.join(missing)}. "
            "Unpack the meta archive and every audio archive into one place."
        )
    meta = _read(root / _META, _META_COLUMNS)
    splits = _official_splits(root, meta["filename"])
    meta = meta.loc[splits.index]
    _check_audio(root, meta["filename"])
    paths, _ = parse_paths(meta["filename"], root)
    table = pd.DataFrame(
        {
            "path": paths,
            "label": meta["scene_label"],
            "split": splits,
            "group": meta["identifier"],
            "device": meta["source_label"],
            "location": meta["identifier"].str.replace(r"-[^-]*$", "", regex=True),  # as in lisbon-1000
        }
    )
    return Manifest(table, ("device", "location"), file_columns=meta, folder=root)


def _official_splits(root: Path, filenames: pd.Series) -> pd.Series:
    """Give the split of each clip that is in one of the two folds."""
    splits = pd.Series("", index=filenames.index, dtype=str)
    fix = "Unpack the meta archive again."
    for split, fold_file in _FOLD_FILES.items():
        listed = _read(root / fold_file, ["filename"])["filename"]
        already_placed = filenames[splits != ""]
        problems = unusable_rows(listed[~listed.isin(filenames)], f"{_META} lacks the clip", fix)
        problems += unusable_rows(listed[listed.isin(already_placed)], "The clip is in both folds", fix)
        if problems:
            raise report(str(root / fold_file), problems)
        splits[filenames.isin(listed)] = split
    return splits[splits != ""]


def _find_root(folder: Path) -> Path:
    """Return the folder itself, or the one TAU set that was unpacked into it."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Name the one that the TAU archives were unpacked into.")
    inside = sorted(path for path in folder.glob("TAU-urban-acoustic-scenes-*-development") if path.is_dir())
    if (folder / _META).exists() or not inside:
        return folder
    if len(inside) > 1:
        raise InputError(f"{folder} holds several TAU sets: {quoted(path.name for path in inside)}. Name one of them.")
    return inside[0]


def _read(path: Path, columns: list[str]) -> pd.DataFrame:
    table, problems = read_table(path, columns)
    missing = [column for column in columns if column not in table]
    if missing:
        problems.append(f"It lacks the column {quoted(missing)}. Unpack the meta archive of the mobile set again.")
    if problems:
        raise report(str(path), problems)
    return table


def _check_audio(root: Path, filenames: pd.Series) -> None:
    # One listing, since asking for each file in turn takes minutes on a network drive.
    with os.scandir(root / "audio") as entries:
        present = {f"audio/{entry.name}" for entry in entries}
    absent = filenames[~filenames.isin(present)]
    if len(absent):
        raise InputError(
            f"{root} lacks {len(absent):,} of its {len(filenames):,} audio files: {abbreviate(absent, shown=3)}. "
            "Unpack every audio archive into the same place."
        )
