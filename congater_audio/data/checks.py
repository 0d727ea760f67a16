"""Checking a manifest before any work starts."""

import warnings
from collections.abc import Collection

import pandas as pd

from .manifest import Manifest
from .problems import inspect_rows
from .report import name_rows, report


def check_manifest(manifest: Manifest, *, for_training: bool = True, one_value: Collection[str] = ()) -> pd.Series:
    """Each clip's seconds under its row number, or one `InputError` that lists every problem.

    Evaluation needs sound files and consistent spelling. Training also needs splits that share no file or group,
    every label in train, and two values of each domain there, but for those named in `one_value`.
    """
    seconds, problems = inspect_rows(
        manifest.table,
        manifest.domains,
        multi_label=manifest.multi_label,
        regression=manifest.regression,
        segmented=manifest.segmented,
        for_training=for_training,
        one_value=one_value,
    )
    if problems:
        raise report("The manifest", problems)
    if for_training and manifest.file_codes is not None and not manifest.segmented:
        files, learnt = manifest.file_codes.loc[manifest.table.index], manifest.table["split"] == "train"
        if len(rows := files.index[~learnt & files.isin(files[learnt])]):
            warnings.warn(
                f"A copy of a training clip is held out, which inflates scores: {name_rows(rows)}.", stacklevel=2
            )
    return seconds
