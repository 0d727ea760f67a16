"""A manifest as a run sees it: read with the run's options, split as in training, and loaded in batches."""

import math
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..classifier import MAX_WINDOW_SECONDS, AudioClassifier
from ..data.checks import check_manifest
from ..data.dataset import Vocabulary, clip_loader
from ..data.manifest import Manifest, read_manifest
from ..data.report import name_cells, name_rows
from ..data.sources import Data, read_source
from ..data.text import find_column, fold, same_name
from ..errors import InputError
from ..files import StrPath
from ..run_storage import SPLIT_WAS_MADE
from ..wrapper.controls import domains_of
from .columns import Columns
from .stored_split import with_stored_split

UNLEARNT_LABELS = "unlearnt_labels"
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
        keep=columns.keep,
        regression=columns.regression,
        bins=columns.bins,
    )


def read_for_run(
    classifier: AudioClassifier,
    run: StrPath,
    path: StrPath,
    domains: tuple[str, ...],
    changes: Mapping[str, Any],
    optional: Collection[str] = (),
) -> Manifest:
    """Read data with the run's columns. Of `changes` to those, None is none, and "" drops the label or the group.

    `keep` and `bins` add to the run's. Only what `changes` names must be in the data, with the label and the `domains`
    unless they are `optional`.
    """
    stored = {"label": Columns.label if classifier.labels else None} | classifier.metadata.get("columns", {})
    trained = Columns(**{field.name: stored[field.name] for field in fields(Columns) if field.name in stored})
    given = {name: value for name, value in changes.items() if value is not None and value is not False}
    keep, bins = given.pop("keep", ()), given.pop("bins", {})
    changed: dict[str, Any] = {name: value or None for name, value in given.items()}
    columns = replace(trained, **changed)
    if columns.text and classifier.task != "transcript":
        raise InputError("This run gives no transcripts, so --text has no use. Leave it out.")
    if columns.label and classifier.task == "transcript":
        raise InputError("This run gives transcripts, and no labels. Name their column with --text.")

    def lacks(name: str | None) -> bool:
        return name is not None and find_column(source.cells, name) is None

    expected = [*filter(None, (columns.label, columns.text, columns.group, columns.split)), *domains, *keep]
    source = read_source(path, expected, path_column=columns.path or Columns.path)
    made = [name for name in (*expected, *trained.keep) if f"{{{name}}}" in (columns.pattern or "")]
    if source.is_listing or given.get("pattern") or any(map(lacks, made)):
        source = read_source(source, pattern=columns.pattern, path_column=columns.path or Columns.path)
    dispensable = ["group", "split", *(["label", "text"] if "label" in optional else [])]
    absent = [role for role in dispensable if role not in given and lacks(getattr(columns, role))]
    if "group" in absent:
        warnings.warn(
            f"{path} has no column {columns.group!r}, so its clips count as independent. "
            "If some belong together, name their column with --group.",
            stacklevel=2,
        )
    columns = replace(columns, pattern=None, **dict.fromkeys(absent))  # type: ignore[arg-type]
    domains = tuple(name for name in domains if name not in optional or not lacks(name))
    inherited = [name for name in trained.keep if not lacks(name) and not any(same_name(name, d) for d in domains)]
    # A domain that the run has not cut holds classes, whatever their names look like.
    cuts = {name: trained.bins.get(name, 0) for name in domains_of(classifier) if name in domains}
    regression = columns.regression and columns.label is not None
    columns = replace(columns, keep=(*inherited, *keep), bins=cuts | bins, regression=regression)
    manifest = read_columns(source, columns, domains, multi_label=classifier.multi_label, seed=None)
    manifest = unlabelled(manifest, classifier.metadata.get(UNLEARNT_LABELS, ()))
    return with_stored_split(manifest, run if classifier.metadata.get(SPLIT_WAS_MADE) else None)


def unlearnt_labels(manifest: Manifest) -> list[str]:
    """The classes that only held-out clips have. Another spelling of a training class is left for the checks."""
    table = manifest.table
    learnt = set(table["label"][table["split"] == "train"].map(fold)) - {""}
    if manifest.multi_label or manifest.regression or len(learnt) < 2:
        return []
    return sorted(label for label in table["label"].unique() if label and fold(label) not in learnt)


def unlabelled(manifest: Manifest, labels: Collection[str]) -> Manifest:
    """Clips of a class that the head never learnt cannot be scored, but they still show what is removed and kept."""
    cells = manifest.table["label"]
    if len(lost := cells[cells.isin(labels)]):
        warnings.warn(
            f"No train row has the label {name_cells(lost)}, so those clips count as unlabelled.", stacklevel=2
        )
    return replace(manifest, table=manifest.table.assign(label=cells.mask(cells.isin(labels), "")))


def check_clips(manifest: Manifest, **options: Any) -> pd.Series:
    """`check_manifest`, and a limit on transcribed clips, which are never cropped."""
    lengths = check_manifest(manifest, **options)
    if manifest.text_column is not None and len(long := lengths[lengths > _LONGEST_TRANSCRIBED_SECONDS]):
        raise InputError(
            f"A transcribed clip may last {_LONGEST_TRANSCRIBED_SECONDS} s, and these are longer: "
            f"{name_rows(long.index)}. Cut them into sentences."
        )
    return lengths


def usual_seconds(lengths: pd.Series) -> float:
    """How much of a clip a backbone reads when nobody says."""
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
