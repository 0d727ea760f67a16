"""Reading data as it lies into a manifest, with the columns that the caller names or that a run was trained with."""

import os
import sys
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import nn

from ..backbones.head_matching import name_in_head
from ..classifier import AudioClassifier
from ..data.checks import check_manifest
from ..data.columns import CLASSES, Columns
from ..data.manifest import Manifest, read_data
from ..data.report import name_rows
from ..data.segments import Segment
from ..data.sources import Source, read_source
from ..data.tags import TAG_SEPARATOR, each_label, tags_of
from ..data.text import find_column, same_name
from ..errors import InputError
from ..tasks.choice import AUTO, TaskOptions
from ..wrapper.controls import domains_of
from .own_model import columns_for_head, gives_tags, is_bare_encoder

COLUMNS_KEY = "columns"
"""Where a run's metadata holds the columns that it was trained with."""

# The keywords of `read_manifest`, each with the field of `Columns` that it sets.
_COLUMN_FIELDS = {
    "label": "label",
    "text": "text",
    "group": "group",
    "path_column": "path",
    "split_column": "split",
    "pattern": "pattern",
    "regression": "regression",
    "keep": "keep",
    "bins": "bins",
    "kinds": "kinds",
}
_LOADING_KEYWORDS = ("feature_extractor", "batch_size", "workers")

# A transcribed clip is never cropped, and attention's memory grows with the square of its length.
_LONGEST_TRANSCRIBED_SECONDS = 120


@dataclass(frozen=True)
class Reading:
    """What a caller said about reading the data. Whatever it leaves open comes from the model."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Columns` that the caller gave."""
    multi_label: bool | None = None
    feature_extractor: Any = None
    batch_size: int | None = None
    workers: int | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """Take the keywords that concern the data, and return them as a record beside all the others."""
        others = dict(keywords)
        columns = {}
        for keyword, name in _COLUMN_FIELDS.items():
            if keyword in others:
                columns[name] = others.pop(keyword)
        if isinstance(columns.get("keep"), str):
            columns["keep"] = [columns["keep"]]
        loading = {name: others.pop(name) for name in _LOADING_KEYWORDS if name in others}
        task = TaskOptions(others.pop("target", AUTO), others.get("task"), others.pop("multi_label", None))
        return cls(columns, **loading).for_task(task), others

    def for_task(self, task: TaskOptions) -> Self:
        """Take in what the caller said of the task. In a table, the target is the label's column."""
        columns = dict(self.columns)
        if task.target != AUTO:
            columns.setdefault("label", task.target)
        if task.kind == "regression":
            columns["regression"] = True
        return replace(self, columns=columns, multi_label=task.multi_label)

    def applied_to(self, columns: Columns) -> Columns:
        """Return `columns` with the caller's changes. Kept columns, bins and kinds are added to those there."""
        changes = dict(self.columns)
        changes["keep"] = tuple(dict.fromkeys([*columns.keep, *(changes.get("keep") or ())]))
        changes["bins"] = {**columns.bins, **(changes.get("bins") or {})}
        changes["kinds"] = {**columns.kinds, **(changes.get("kinds") or {})}
        changed = replace(columns, **changes)
        if changed.text is not None and "label" not in changes:
            changed = replace(changed, label=None)
        if changed.label is None and "regression" not in changes:
            changed = replace(changed, regression=False)
        return changed


def is_loader(data: Any) -> bool:
    """Tell whether `data` gives batches, or is something that clips have yet to be read from."""
    if isinstance(data, list | tuple) and data:
        return is_loader(data[0])
    datasets = sys.modules.get("datasets")  # whoever has a dataset has imported the library
    if datasets is not None and isinstance(data, datasets.Dataset | datasets.DatasetDict):
        return False
    if isinstance(data, pd.DataFrame | pd.Series | np.ndarray):
        return False
    return not isinstance(data, str | os.PathLike | Segment | Source | Manifest)


def refuse_reading_keywords(keywords: Mapping[str, Any], **selection: Any) -> None:
    """Refuse the keywords that say how to read a table, when the data is a loader."""
    names = [name for name in keywords if name in (*_COLUMN_FIELDS, *_LOADING_KEYWORDS) and name != "keep"]
    names += [name for name, value in selection.items() if value is not None]
    if names:
        raise InputError(
            f"{names[0]}= says how to read a table or a folder, but the data is a loader, whose batches are taken "
            "as they are. Leave it out, or pass the table itself."
        )


def read_for_model(
    model: nn.Module,
    data: Any,
    domains: Sequence[str],
    reading: Reading,
    *,
    optional: Collection[str] = (),
    seed: int | None = None,
    skip_bad_rows: bool = False,
) -> Manifest:
    """Read `data` with the columns that the model was trained with, as far as the caller does not name others.

    Args:
        domains: The columns to read as domains.
        optional: What the data may lack: "label", or some of `domains`. It may always lack a column that only the
            training named, such as the group.
        seed: Makes a split for data that has none. With None, all such rows are `test`.
        skip_bad_rows: Move a bad row to the manifest's `skipped`, instead of refusing the data.
    """
    if isinstance(data, Manifest):
        _check_manifest_has(data, [domain for domain in domains if domain not in optional], reading)
        return data
    trained = trained_columns(model, domains)
    columns = reading.applied_to(trained)
    _check_task_fits(model, columns)
    if "pattern" not in reading.columns and columns.pattern is not None:
        data, columns = _with_trained_pattern(data, columns, domains)

    roles = ["path", "group", "split"]
    if "label" in optional or is_bare_encoder(model):
        roles += ["label", "text"]
    may_lack = [role for role in roles if role not in reading.columns]
    may_lack += [name for name in trained.keep if name not in (reading.columns.get("keep") or ())]
    may_lack += [domain for domain in domains if domain in optional]
    multi_label = gives_tags(model) if reading.multi_label is None else reading.multi_label
    manifest = read_data(
        data, columns, domains, multi_label=multi_label, seed=seed, optional=may_lack, skip_bad_rows=skip_bad_rows
    )
    if columns.group is not None and manifest.columns.group is None and not skip_bad_rows:
        warnings.warn(
            f"The data has no column {columns.group!r}, so its clips count as independent. "
            "If some belong together, name their column with group=.",
            stacklevel=4,
        )
    if isinstance(model, AudioClassifier) and not manifest.regression:
        return _spelt_as(model.labels, manifest)
    return manifest


def _spelt_as(head_names: list[str], manifest: Manifest) -> Manifest:
    """Give the labels the head's spelling, so that a run which knows Dog takes a table that says dog."""
    cells = manifest.table["label"]
    others = set(each_label(cells, manifest.multi_label)) - set(head_names)
    if not others:
        return manifest
    name_of = {label: name_in_head(label, head_names) for label in others}

    def respelt(cell: str) -> str:
        if not manifest.multi_label:
            return name_of.get(cell, cell)
        tags = {name_of.get(tag, tag) for tag in tags_of(cell)}
        return TAG_SEPARATOR.join(sorted(tags)) or cell

    return replace(manifest, table=manifest.table.assign(label=cells.map(respelt)))


def read_without_model(data: Any, domains: Sequence[str], reading: Reading) -> Manifest:
    """Read `data` with the usual columns and the caller's. It needs a label only if the caller names one."""
    if isinstance(data, Manifest):
        _check_manifest_has(data, domains, reading)
        return data
    usual = Columns()
    if usual.label in domains:
        usual = replace(usual, label=None)
    optional = [] if "label" in reading.columns else ["label"]
    columns = reading.applied_to(usual)
    return read_data(data, columns, domains, multi_label=reading.multi_label, seed=None, optional=optional)


def check_clips(manifest: Manifest, *, for_training: bool = False, one_value: Collection[str] = ()) -> pd.Series:
    """Do the checks of `check_manifest`, refuse a transcribed clip that is too long, and return each clip's seconds."""
    seconds = check_manifest(manifest, for_training=for_training, one_value=one_value)
    too_long = seconds[seconds > _LONGEST_TRANSCRIBED_SECONDS]
    if manifest.text_column is not None and len(too_long):
        raise InputError(
            f"A transcribed clip may last {_LONGEST_TRANSCRIBED_SECONDS} s, and these are longer: "
            f"{name_rows(too_long.index)}. Cut them into sentences."
        )
    return seconds


def _check_manifest_has(manifest: Manifest, domains: Sequence[str], reading: Reading) -> None:
    named = [keyword for keyword, name in _COLUMN_FIELDS.items() if reading.columns.get(name) and name != "regression"]
    if named:
        raise InputError(f"A Manifest has been read already, so {named[0]}= comes too late. Give it to read_manifest.")
    missing = [domain for domain in domains if domain not in manifest.domains]
    if missing:
        raise InputError(f"The Manifest was read without the domain {missing[0]!r}. Name it in read_manifest.")


def trained_columns(model: nn.Module, domains: Sequence[str]) -> Columns:
    """Return the columns that the model was trained with, or else the usual ones, for reading these domains."""
    # Declared, a domain that is called `channel` or `onset` is not taken for a part of the file where it is not read.
    kinds = {domain: CLASSES for domain in domains_of(model) if domain not in domains}
    if not isinstance(model, AudioClassifier) or COLUMNS_KEY not in model.metadata:
        return replace(columns_for_head(model), kinds=kinds)
    stored = Columns.from_stored(model.metadata[COLUMNS_KEY])
    # A domain that the training did not cut into bins holds classes, whatever its values look like.
    bins = {domain: stored.bins.get(domain, 0) for domain in domains if domain in domains_of(model)}
    keep = [name for name in stored.keep if not any(same_name(name, domain) for domain in domains)]
    return replace(stored, bins=bins, keep=tuple(keep), kinds={**kinds, **stored.kinds})


def _check_task_fits(model: nn.Module, columns: Columns) -> None:
    transcribes = isinstance(model, AudioClassifier) and model.task == "transcript"
    if columns.text is not None and not transcribes:
        raise InputError("This model gives no transcripts, so text= has no use. Leave it out.")
    if columns.label is not None and transcribes:
        raise InputError("This model gives transcripts, and no labels. Name their column with text=.")


def _with_trained_pattern(data: Any, columns: Columns, domains: Sequence[str]) -> tuple[Source, Columns]:
    """The training's pattern serves a folder, and a table that lacks a column which the pattern makes."""
    named = [columns.label, columns.text, columns.group, columns.split, *domains, *columns.keep]
    wanted = [name for name in named if name]
    source = read_source(data, wanted, path_column=columns.path)
    made = [name for name in wanted if f"{{{name}}}" in str(columns.pattern)]
    if source.is_listing or any(find_column(source.cells, name) is None for name in made):
        return source, columns
    return source, replace(columns, pattern=None)
