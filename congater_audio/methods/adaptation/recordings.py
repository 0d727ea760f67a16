"""Adapting an `AudioClassifier` from audio files, folders and tables."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ...data.audio import iter_windows
from ...data.dataset import Annotations, Vocabulary, collate_clips
from ...data.decoder import AudioFileError
from ...data.listing import list_clips
from ...data.manifest import Manifest, read_manifest
from ...data.numeric import as_cells, as_numbers
from ...data.report import quoted
from ...data.segments import Recording
from ...data.tags import NO_TAG, each_label, parse_labels
from ...data.text import find_column, plain_text
from ...defaults import LABEL_COLUMN, PATH_COLUMN, SPLIT_COLUMN
from ...errors import InputError
from ...runtime.hardware import Hardware, measuring
from ...runtime.runner import Runner
from ...solvers.equalizing import Spectra
from .adapting import add_dial, check_name, runner_for
from .method import MOST_CLIPS, blind_setting, collect
from .reference import Reference

_MOST_NEW_CLIPS = 512
_BATCH_SECONDS = 32


def _warn(problem: str) -> None:
    warnings.warn(f"Skipped: {problem}", stacklevel=2)


@dataclass(frozen=True)
class _Windows:
    """Batches of up to `each` windows of every recording, with its row of `columns`."""

    classifier: Any
    recordings: Sequence[Recording]
    columns: Mapping[str, Tensor]
    each: int
    on_skipped: Callable[[str], None]

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        items = (item for row in range(len(self.recordings)) for item in self._items(row))
        size = max(1, _BATCH_SECONDS * self.classifier.sample_rate // self.classifier.window_samples)
        while batch := list(itertools.islice(items, size)):
            yield collate_clips(batch)

    def _items(self, row: int) -> Iterator[dict[str, Tensor]]:
        rate, samples = self.classifier.sample_rate, self.classifier.window_samples
        cells = {key: column[row] for key, column in self.columns.items()}
        try:
            for number, window in zip(
                range(self.each), iter_windows(self.recordings[row], rate, samples), strict=False
            ):
                if not number or 2 * len(window) >= samples:  # a file's last scrap says little
                    yield {"waveforms": window, "lengths": torch.tensor(len(window))} | cells
        except AudioFileError as error:  # damage that its header did not show
            self.on_skipped(str(error))


def _prepared(
    classifier: Any, table: pd.DataFrame, most: int, on_skipped: Callable[[str], None] = _warn
) -> tuple[Runner, _Windows]:
    """`table` has each `recording` with its `label` and `group` as text. Labelled rows come first in a sample."""
    if len(table) > most:
        table = table.sample(frac=1, random_state=0).sort_values("label", key=lambda cells: cells == "", kind="stable")
    table, task = table.iloc[:most], classifier.readout
    groups = table["group"].mask(table["group"] == "", table["recording"].map(str))
    columns = {"group": torch.tensor(pd.factorize(groups)[0])}
    if (table["label"] != "").any():
        numeric = {"label": LABEL_COLUMN} if classifier.task == "regression" else {}
        labelled = Manifest(table[["label"]], multi_label=classifier.multi_label, numeric=numeric)
        columns["label"] = Annotations(labelled, Vocabulary(tuple(classifier.labels), {}))[:]["label"]
        task = task.for_targets("label", columns["label"], None)
    windows = _Windows(classifier, table["recording"].tolist(), columns, most // len(table), cache(on_skipped))
    return runner_for(classifier, windows, Hardware(None, "no")).for_task(task), windows


def _labels(classifier: Any, cells: pd.Series, on_unknown: Callable[[str], None]) -> pd.Series:
    """In a manifest's spelling. A clip with a label that the run does not know counts as unlabelled."""
    if classifier.task == "regression":
        return as_cells(as_numbers(cells, classifier.labels[0]))
    if not classifier.labels:
        return pd.Series("", cells.index, str)
    cells, problems = parse_labels(cells, classifier.multi_label)
    if problems:
        raise InputError(" ".join(problems))
    names = each_label(cells, classifier.multi_label)
    if len(unknown := names[~names.isin(classifier.labels)]):
        on_unknown(f"The run does not know the labels {quoted(unknown.unique())}, only {quoted(classifier.labels)}.")
    return cells.mask(cells.index.isin(unknown.index), "")


def _refuse(problem: str) -> None:
    raise InputError(problem)


def _as_cell(label: Any) -> str:
    if hasattr(label, "tolist"):
        label = label.tolist()
    if isinstance(label, list | tuple | set):
        return ";".join(map(_as_cell, label)) or NO_TAG
    return "" if pd.isna(label) else plain_text(str(label).strip())


def reference_of(classifier: Any, train: Any = None) -> Reference:
    if train is None:
        if classifier.training_spectra is None:
            raise InputError(
                "This run keeps no statistics of its training data, as those of version 0.1 do not. Name its table or "
                "folder with --train (in Python, train=)."
            )
        return Reference.from_stored(classifier.training_spectra)
    stored = classifier.metadata.get("columns", {})
    if not isinstance(train, Manifest):
        names = {"path_column": stored.get("path", PATH_COLUMN), "split_column": stored.get("split", SPLIT_COLUMN)}
        train = read_manifest(train, label=None, seed=None, **names)
    rows = train.select("train") if "train" in train.splits else train
    cells = None if rows.has_labels else find_column(rows.file_columns, stored.get("label") or LABEL_COLUMN)
    cells = rows.table["label"] if cells is None else cells.loc[rows.table.index].map(plain_text)
    table = rows.table.assign(recording=rows.recordings(), label=_labels(classifier, cells, warnings.warn), group="")
    runner, windows = _prepared(classifier, table, MOST_CLIPS)
    return Reference.of(runner, collect(runner, windows, {}, None))


@measuring
def spectra_of_files(classifier: Any, recordings: Sequence[Recording], reference: Reference) -> Spectra:
    table = pd.DataFrame({"recording": recordings, "label": "", "group": ""})
    runner, windows = _prepared(classifier, table, _MOST_NEW_CLIPS)
    return reference.spectra(collect(runner, windows, blind_setting(classifier), None), runner.task)


@measuring
def adapt_to_files(
    classifier: Any,
    paths: Any,
    name: str,
    train: Any = None,
    labels: Any = None,
    on_skipped: Callable[[str], None] = _warn,
    **reading: str | None,
) -> list[str]:
    """Returns the sentences on what was measured. `labels` is a column's name, "" for none, or one for each clip."""
    check_name(classifier, name)
    stored, notes = classifier.metadata.get("columns", {}), list[str]()
    listing = list_clips(paths, trained=stored, **reading)
    column = labels if isinstance(labels, str) else stored.get("label") or LABEL_COLUMN
    cells = [clip.cell(column) for clip in listing.clips] if labels is None or isinstance(labels, str) else list(labels)
    if len(cells) != len(listing.clips):
        raise InputError(f"There are {len(cells)} labels for {len(listing.clips)} clips. Give one each, or None.")
    if isinstance(labels, str) and labels and not any(cells):
        raise InputError(f"No clip has a label in a column {labels!r}. Check its name.")
    texts = pd.Series(map(_as_cell, cells), range(1, len(cells) + 1), str)
    texts = _labels(classifier, texts, notes.append if labels is None else _refuse)
    label_of, listing = dict(zip(map(id, listing.clips), texts, strict=True)), listing.readable()
    for problem in listing.problems:
        on_skipped(problem)
    if not listing.clips:
        raise InputError("There is no audio that can be read. Give the new recorder's clips, their folder or a table.")
    rows = [(clip.recording, label_of[id(clip)], clip.cell(stored.get("group") or "")) for clip in listing.clips]
    table, reference = pd.DataFrame(rows, columns=["recording", "label", "group"]), reference_of(classifier, train)
    runner, windows = _prepared(classifier, table, _MOST_NEW_CLIPS, on_skipped)
    notes += add_dial(runner, windows, name, reference)
    if train is not None:
        classifier.training_spectra = reference.stored()
    return notes
