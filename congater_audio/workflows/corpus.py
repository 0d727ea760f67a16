"""A manifest as a run sees it: read with the run's options, split as in training, and loaded in batches."""

import math
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..classifier import MAX_WINDOW_SECONDS, AudioClassifier
from ..data.checks import check_manifest
from ..data.dataset import Vocabulary, clip_loader
from ..data.manifest import Manifest, read_manifest
from ..data.report import name_rows
from ..data.sources import Data, read_source
from ..data.table import find_column
from ..errors import InputError
from ..files import StrPath
from ..run_storage import SPLIT_WAS_MADE
from .columns import Columns
from .stored_split import with_stored_split

_SECONDS_A_BATCH = 64
_SENTENCES_A_BATCH = 8
_MOST_WORKERS = 8
_USUAL_SECONDS = 10.0
_LONGEST_TRANSCRIBED_SECONDS = 120


def read_columns(
    data: Data, columns: Columns, domains: tuple[str, ...], *, multi_label: bool | None, seed: int | None
) -> Manifest:
    return read_manifest(
        data,
        domains,
        label=columns.label,
        group=columns.group,
        path_column=columns.path or Columns.path,
        split_column=columns.split or Columns.split,
        multi_label=multi_label,
        seed=seed,
        pattern=columns.pattern,
        text=columns.text,
    )


def _columns_of(classifier: AudioClassifier, changes: Mapping[str, str | None]) -> Columns:
    """The run's columns. A change of None keeps one; an empty text drops the label or the group."""
    stored = {"label": Columns.label if classifier.labels else None} | classifier.metadata.get("columns", {})
    changed = {name: value or None for name, value in changes.items() if value is not None}
    return Columns(**{name: value for name, value in (stored | changed).items() if name in asdict(Columns())})


def read_for_run(
    classifier: AudioClassifier,
    run: StrPath,
    path: StrPath,
    domains: tuple[str, ...],
    changes: Mapping[str, str | None],
    optional: Collection[str] = (),
) -> Manifest:
    """Data that is not the training's may lack its split and group columns; only named ones must be there.

    Nor does it need the `optional` domains, or the label if that is among them.
    """
    columns = _columns_of(classifier, changes)
    if columns.text and classifier.alphabet is None:
        raise InputError("This run gives no transcripts, so --text has no use. Leave it out.")
    if columns.label and classifier.alphabet is not None:
        raise InputError("This run gives transcripts, and no labels. Name their column with --text.")
    expected = [*filter(None, (columns.label, columns.text, columns.group, columns.split)), *domains]
    source = read_source(path, expected, path_column=columns.path or Columns.path)
    lacking = [name for name in expected if find_column(source.cells, name) is None]
    if source.is_listing or changes.get("pattern") or any(f"{{{name}}}" in (columns.pattern or "") for name in lacking):
        source = read_source(source, pattern=columns.pattern, path_column=columns.path or Columns.path)
    columns = replace(columns, pattern=None)
    domains = tuple(name for name in domains if name not in optional or find_column(source.cells, name) is not None)
    if columns.text and changes.get("text") is None and "label" in optional:
        columns = replace(columns, text=None if find_column(source.cells, columns.text) is None else columns.text)
    inherited = [name for name in ("group", "split", "label") if changes.get(name) is None and getattr(columns, name)]
    absent = [name for name in inherited if find_column(source.cells, getattr(columns, name)) is None]
    if "label" in absent and "label" in optional:
        columns = replace(columns, label=None)
    if "group" in absent:
        warnings.warn(
            f"{path} has no column {columns.group!r}, so its clips count as independent. "
            "If some belong together, name their column with --group.",
            stacklevel=2,
        )
    columns = replace(columns, **{name: getattr(Columns(), name) for name in absent if name != "label"})
    manifest = read_columns(source, columns, domains, multi_label=classifier.multi_label, seed=None)
    return with_stored_split(manifest, run if classifier.metadata.get(SPLIT_WAS_MADE) else None)


def check_clips(manifest: Manifest, **options: Any) -> pd.Series:
    """`check_manifest`, and a limit on transcribed clips, which are heard whole."""
    lengths = check_manifest(manifest, **options)
    if manifest.text_column is not None and len(long := lengths[lengths > _LONGEST_TRANSCRIBED_SECONDS]):
        raise InputError(
            f"A transcribed clip may last {_LONGEST_TRANSCRIBED_SECONDS} s, and these are longer: "
            f"{name_rows(long.index)}. Cut them into sentences."
        )
    return lengths


def usual_seconds(lengths: pd.Series) -> float:
    """How much of a clip a backbone hears when nobody says."""
    return min(_USUAL_SECONDS, math.ceil(100 * lengths.max()) / 100)


def loader_for(
    classifier: AudioClassifier,
    manifest: Manifest,
    vocabulary: Vocabulary,
    *,
    seconds: float | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    **options: Any,
) -> DataLoader[dict[str, Tensor]]:
    if manifest.text_column is not None:  # a cropped clip would no longer say what its transcript says
        seconds, batch_size = MAX_WINDOW_SECONDS, batch_size or _SENTENCES_A_BATCH
    seconds = seconds or classifier.window_samples / classifier.sample_rate
    if workers is None:  # on a CPU, workers would only take cores from the model
        workers = min(_MOST_WORKERS, (os.cpu_count() or 1) // 2) if torch.cuda.is_available() else 0
    return clip_loader(
        manifest,
        vocabulary,
        classifier.sample_rate,
        seconds=seconds,
        batch_size=batch_size or max(4, min(32, round(_SECONDS_A_BATCH / seconds))),
        workers=workers,
        **options,
    )
