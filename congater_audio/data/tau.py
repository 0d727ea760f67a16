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
_FOLDS = {"train": "evaluation_setup/fold1_train.csv", "test": "evaluation_setup/fold1_evaluate.csv"}


def read_tau(folder: StrPath) -> Manifest:
    """The official split, with the domains `device` and `location` (the city) and recording places as groups.

    `folder` is the data set's own or the one that holds it. Row numbers are those of meta.csv, whose clips outside
    both folds are left out. There is no `valid` split.
    """
    root = _find_root(Path(folder).expanduser().resolve())
    missing = [name for name in ("audio/", _META, *_FOLDS.values()) if not (root / name).exists()]
    if missing:
        raise InputError(
            f"{root} is not a whole TAU development set: it lacks {', '.join(missing)}. "
            "Unpack the meta archive and every audio archive into one place."
        )
    meta = _read(root / _META, _META_COLUMNS)
    splits = pd.Series("", index=meta.index, dtype=str)
    for split, name in _FOLDS.items():
        listed = _read(root / name, ["filename"])["filename"]
        members = meta["filename"].isin(listed)
        fix = "Unpack the meta archive again."
        problems = unusable_rows(listed[~listed.isin(meta["filename"])], f"{_META} lacks the clip", fix)
        problems += unusable_rows(listed[listed.isin(meta["filename"][splits != ""])], "The clip is in both folds", fix)
        if problems:
            raise report(str(root / name), problems)
        splits[members] = split
    meta = meta[splits != ""]
    _check_audio(root, meta["filename"])
    table = pd.DataFrame(
        {
            "path": parse_paths(meta["filename"], root)[0],
            "label": meta["scene_label"],
            "split": splits[splits != ""],
            "group": meta["identifier"],
            "device": meta["source_label"],
            "location": meta["identifier"].str.replace(r"-[^-]*$", "", regex=True),
        }
    )
    return Manifest(table, ("device", "location"), file_columns=meta, folder=root)


def _find_root(folder: Path) -> Path:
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
    if missing := [column for column in columns if column not in table]:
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
