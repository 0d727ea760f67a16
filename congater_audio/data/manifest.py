"""The one way in: any data is read into a `Manifest`, whose columns get their meaning here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..defaults import LABEL_COLUMN, PATH_COLUMN, SPLIT_COLUMN
from ..errors import InputError
from . import limits, numeric
from .checks import inspect_rows
from .clips import Manifest, codes_of, unit_names
from .columns import CLASSES, NUMBERS, Bins, Columns
from .copies import joined_units, originals
from .folders import parse_paths, portable_path
from .report import quoted, report
from .segments import TIMES, parse_parts
from .sources import Data, Source, read_source
from .splits import make_split, parse_splits, refuse_lone_train_folder, refuse_overlooked_split, strata_of
from .tags import each_label, parse_labels
from .text import find_column, is_among, plain_text, same_name

__all__ = ["Manifest", "read_data", "read_manifest"]

_RESERVED_NAMES = ("waveforms", "lengths", "label", "group", "path", "split")
# A kept column of one of these names would be taken for the task's target, or for the times of a segment.
_TAKEN_KEYS = (*_RESERVED_NAMES, "labels", "target", "targets", *TIMES)
_KEEP_PREFIX = "keep:"

_FIX_FOR_MISSING = {
    "path": "name the column of file paths with path_column=",
    "label": "name the label column with label=, or give label=None",
    "split": "check split_column=",
    "group": "check group=",
}


def read_manifest(
    path: Data,
    domains: Sequence[str] = (),
    *,
    label: str | None = LABEL_COLUMN,
    group: str | None = None,
    path_column: str = PATH_COLUMN,
    split_column: str = SPLIT_COLUMN,
    multi_label: bool | None = None,
    seed: int | None = 0,
    pattern: str | None = None,
    text: str | None = None,
    keep: Sequence[str] = (),
    regression: bool = False,
    bins: Bins | None = None,
    kinds: Mapping[str, str] | None = None,
) -> Manifest:
    """Read a table, a folder of clips, a DataFrame, a dataset of `datasets`, or a list of these and of audio files.

    A table is a CSV, Excel, Parquet or JSON Lines file, and its paths start from its folder. Paths in memory start
    from the working directory. A row with `start` and `end` is that segment of its file, and a row with a `channel`
    is that channel, counted from 0. The audio itself is left to `check_manifest`.

    Args:
        path: The data.
        domains: The columns that gates should remove.
        label: The column of the task's answers, or None to read none.
        group: The column of what must stay in one split, such as the patient.
        path_column: The column of audio files.
        split_column: The column of splits.
        multi_label: Whether a label cell holds several tags. With None, a label with `;`, `|` or `,` is refused.
        seed: Makes the splits of data that has none. They are stratified by label and keep each group whole.
            With None, all rows of such data are `test`.
        pattern: Makes columns from the files' names, as in `"{label}_{speaker}_{take}.wav"`.
        text: A column of transcripts, which take the place of labels.
        keep: Further columns for the batches. They hold numbers if they have decimals, and otherwise classes.
        regression: Whether the label is a number.
        bins: Cuts numeric domains into ranges. `{"age": 5}` cuts at the training rows' quantiles, and
            `{"age": [30, 50]}` at those edges. A count of 0 makes each number a class.
        kinds: Says whether a column holds `"classes"` or `"numbers"`, as in `{"year": "numbers"}`. A label or a kept
            column with many whole numbers that are no codes is refused without it.
    """
    columns = Columns(
        label=label,
        group=group,
        path=path_column,
        split=split_column,
        pattern=pattern,
        text=text,
        keep=keep,
        regression=regression,
        bins=bins or {},
        kinds=kinds or {},
    )
    return read_data(path, columns, domains, multi_label=multi_label, seed=seed)


def read_data(
    data: "Data | Manifest",
    columns: Columns | None = None,
    domains: Sequence[str] = (),
    *,
    multi_label: bool | None = None,
    seed: int | None = 0,
    optional: Collection[str] = (),
    skip_bad_rows: bool = False,
) -> Manifest:
    """Read any data as `read_manifest` does, with one record for its columns. A `Manifest` is returned as it is.

    `optional` names what the data may lack: the roles `"label"`, `"text"`, `"group"` and `"split"`, and domains and
    kept columns. If it holds `"path"`, the usual columns of paths stand in for `columns.path`.

    A row with an unusable path, time, channel or split raises an error. That error also lists what `check_manifest`
    would find, so one round of mending is enough. With `skip_bad_rows`, such a row is left out and reported in
    `Manifest.skipped`, but a row whose split is unknown counts as `test`.
    """
    if isinstance(data, Manifest):
        return data
    columns = _checked_settings(columns or Columns(), domains, multi_label)
    in_use = _columns_in_use(columns, domains)
    source = read_source(
        data,
        in_use,
        pattern=columns.pattern,
        path_column=columns.path,
        other_paths_serve="path" in optional,
    )
    absent = _absent(source, columns, optional)
    columns = columns.without(absent)
    domains = tuple(domain for domain in domains if domain not in absent)

    kept = _kept_columns(columns)
    table = _pick_columns(source, columns, domains, kept)
    if table.empty:
        raise report(source.name, source.problems)
    written_paths = table["path"]
    table["path"], path_problems = parse_paths(written_paths, source.folder)
    parts = parse_parts(source.cells, table["path"], in_use)
    table = table.join(parts.cells)
    problems = [*source.problems, *path_problems, *parts.problems]
    skipped: list[str] = []
    if skip_bad_rows:
        table = table[parts.is_usable & (table["path"] != "")]
        skipped = problems
        problems = []

    numbers = _read_numbers(table, columns, domains, kept, label_is_classes=multi_label is not None)
    for key, column in numbers.items():
        table[key] = numeric.as_cells(column)
    table["label"], label_problems = parse_labels(table["label"], multi_label)
    problems += label_problems

    needs_split = bool((table["split"] == "").all())
    if not needs_split:
        table["split"], split_problems = parse_splits(table["split"])
        if skip_bad_rows:
            table["split"] = table["split"].replace("", "test")
        else:
            problems += split_problems
    elif not skip_bad_rows:
        refuse_overlooked_split(source.cells, in_use)
        if source.is_folder and seed is not None:
            refuse_lone_train_folder(source.cells, written_paths)

    names_in_data = {"label": columns.label or "", **kept}
    manifest = Manifest(
        table,
        domains,
        multi_label=bool(multi_label) and columns.label is not None,
        split_was_made=needs_split,
        file_columns=source.cells,
        folder=source.folder,
        columns=replace(columns, kinds=_kinds_as_read(columns, kept, numbers)),
        text_column=_text_column(source, columns.text),
        keep=tuple(kept),
        numeric={key: names_in_data[key] for key in numbers if key not in domains},
        segmented="start" in parts.cells,
        written_paths=source.written_paths,
        table_name="" if source.is_listing else source.name,
        skipped=tuple(skipped),
    )
    _check_value_counts(manifest, numbers)
    if problems:
        raise report(source.name, problems + _further_problems(manifest, seed))
    manifest = _grouped_and_split(manifest, written_paths.loc[table.index], numbers, seed)
    return _cut_into_bins(manifest, numbers)


def _checked_settings(columns: Columns, domains: Sequence[str], multi_label: bool | None) -> Columns:
    """Refuse settings that contradict each other. Return them with the bins under the domains' own spelling."""
    if columns.text is not None:
        columns = replace(columns, label=None)
    for argument, names in (("domains", domains), ("keep", columns.keep)):
        if isinstance(names, str):
            raise InputError(f"{argument} must be a list of column names. Write [{names!r}].")

    for position, domain in enumerate(domains):
        if is_among(domain, _RESERVED_NAMES):
            reserved = quoted(_RESERVED_NAMES)
            raise InputError(f"A domain cannot be called {domain!r}: {reserved} are reserved. Rename its column.")
        if is_among(domain, domains[:position]):
            raise InputError(f"The domain {domain!r} is named twice. Name it once.")
        if same_name(domain, columns.label or ""):
            raise InputError(f"{domain!r} cannot be both the label and a domain to remove. Choose one role for it.")
        if is_among(domain, columns.keep):
            raise InputError(f"{domain!r} cannot be both kept and removed as a domain. Choose one role for it.")

    for name, kind in columns.kinds.items():
        if kind not in (CLASSES, NUMBERS):
            raise InputError(f"The kind of {name!r} is {kind!r}. A column holds {CLASSES!r} or {NUMBERS!r}.")
    if columns.label is not None and _declared_kind(columns, columns.label) == NUMBERS:
        columns = replace(columns, regression=True)
    if columns.regression and (columns.label is None or multi_label):
        raise InputError("regression=True needs a label that is one number. Name its column with label=.")

    bins = {}
    for name, cuts in columns.bins.items():
        matches = [domain for domain in domains if same_name(domain, name)]
        if not matches:
            raise InputError(f"Bins cut domains, and {name!r} is none. The domains are {quoted(domains)}.")
        bins[matches[0]] = cuts
    return replace(columns, bins=bins, path=columns.path or PATH_COLUMN, split=columns.split or SPLIT_COLUMN)


def _columns_in_use(columns: Columns, domains: Sequence[str]) -> list[str]:
    """List every column that has a role or a declared kind."""
    names = [columns.path, columns.label, columns.group, *domains, *columns.keep, columns.text, columns.split]
    return [name for name in [*names, *columns.kinds] if name]


def _absent(source: Source, columns: Columns, optional: Collection[str]) -> set[str]:
    """Return those of the optional roles and columns that the data lacks."""
    name_of_role = {"label": columns.label, "text": columns.text, "group": columns.group, "split": columns.split}
    absent = set()
    for role in optional:
        name = name_of_role.get(role, role)
        if name is not None and find_column(source.cells, name) is None:
            absent.add(role)
    return absent


def _kept_columns(columns: Columns) -> dict[str, str]:
    """Map each kept column's key in batches to its name. The label is kept anyway, so it is left out."""
    kept: dict[str, str] = {}
    for name in columns.keep:
        if is_among(name, [columns.label or "", *kept.values()]):
            continue
        key = _KEEP_PREFIX + name if is_among(name, _TAKEN_KEYS) else name
        kept[key] = name
    return kept


def _pick_columns(source: Source, columns: Columns, domains: Sequence[str], kept: Mapping[str, str]) -> pd.DataFrame:
    """Return the columns that have a role, under our keys. A label or split that the data lacks is empty."""
    name_of_key = {"path": source.path_column, "label": columns.label, "split": columns.split}
    if columns.split == SPLIT_COLUMN and find_column(source.cells, SPLIT_COLUMN) is None:
        name_of_key["split"] = None
    if columns.group is not None:
        name_of_key["group"] = columns.group
    name_of_key |= {domain: domain for domain in domains}
    name_of_key |= kept
    fixes = _FIX_FOR_MISSING | dict.fromkeys(kept, "check keep=")
    fixes |= dict.fromkeys(domains, "check domains=; to train on one recorder's clips, give one_recorder=True")

    table = pd.DataFrame("", index=source.cells.index, columns=list(name_of_key), dtype=str)
    missing = []
    for key, name in name_of_key.items():
        if name is None:
            continue
        cells = find_column(source.cells, name)
        if cells is None:
            missing.append(f"no column {name!r} ({fixes[key]})")
        elif key == "path":
            table[key] = cells.astype(str)
        else:
            table[key] = cells.map(plain_text).astype(str)
    if not missing:
        return table

    advice = "A table needs a header, and as text, commas, tabs or semicolons between its cells."
    if source.is_listing:
        advice = (
            "A folder gives labels as label/clip.wav or split/label/clip.wav, and any column with pattern=, "
            "such as {label}_{speaker}_{take}.wav or {speaker}/{label}/*.wav. To use a table in it, name that file."
        )
    present = quoted(source.cells.columns)
    raise InputError(f"{source.name} has {' and '.join(missing)}. Its columns are {present}. {advice}")


def _text_column(source: Source, name: str | None) -> str | None:
    """Find the column of transcripts, and return its name as the data spells it."""
    if name is None:
        return None
    cells = find_column(source.cells, name)
    if cells is None:
        present = quoted(source.cells.columns)
        raise InputError(f"{source.name} has no column {name!r} (check text=). Its columns are {present}.")
    return str(cells.name)


def _declared_kind(columns: Columns, name: str) -> str | None:
    for declared, kind in columns.kinds.items():
        if same_name(declared, name):
            return kind
    return None


def _kinds_as_read(columns: Columns, kept: Mapping[str, str], numbers: Collection[str]) -> dict[str, str]:
    """Add the kind of each kept column, so that a smaller table of the same corpus is not judged anew."""
    kinds = dict(columns.kinds)
    for key, name in kept.items():
        if not is_among(name, kinds):
            kinds[name] = NUMBERS if key in numbers else CLASSES
    return kinds


def _read_numbers(
    table: pd.DataFrame,
    columns: Columns,
    domains: Sequence[str],
    kept: Mapping[str, str],
    *,
    label_is_classes: bool,
) -> dict[str, pd.Series]:
    """Read the columns that hold numbers, by their keys. One that could hold either classes or numbers is refused."""
    numbers = {}
    for domain in domains:
        cells = table[domain]
        if domain in columns.bins:
            if not np.array_equal(columns.bins[domain], 0):
                numbers[domain] = numeric.as_numbers(cells, domain)
            continue
        kind = _declared_kind(columns, domain)
        if kind == NUMBERS or (kind is None and _are_decimal_measurements(cells)):
            fix = f"Cut it into ranges with bins={{{domain!r}: 5}}. If these are names, give bins={{{domain!r}: 0}}."
            raise _unclear_kind(cells, domain, fix)

    label = columns.label or ""
    if columns.regression:
        numbers["label"] = numeric.as_numbers(table["label"], label)
    elif not label_is_classes and not _declared_kind(columns, label) and _are_decimal_measurements(table["label"]):
        fix = "To predict the number, give regression=True. If these are names, give multi_label=False."
        raise _unclear_kind(table["label"], label, fix)

    for key, name in kept.items():
        cells = table[key]
        kind = _declared_kind(columns, name)
        if kind == NUMBERS or (kind is None and numeric.has_decimals(cells)):
            numbers[key] = numeric.as_numbers(cells, name)
        elif kind is None and numeric.may_be_measurements(cells):
            fix = f"Give kinds={{{name!r}: 'numbers'}} for a quantity, or kinds={{{name!r}: 'classes'}} for names."
            raise _unclear_kind(cells, name, fix)
    return numbers


def _are_decimal_measurements(cells: pd.Series) -> bool:
    """Whole numbers in a label or a domain are taken for names, as pitches and the ids of speakers are."""
    return numeric.has_decimals(cells) and numeric.may_be_measurements(cells)


def _unclear_kind(cells: pd.Series, name: str, fix: str) -> InputError:
    count = cells[cells != ""].nunique()
    sort = "decimal" if numeric.has_decimals(cells) else "whole"
    return InputError(f"The column {name!r} holds {count:,} different {sort} numbers, which may be no classes. {fix}")


def _check_value_counts(manifest: Manifest, numbers: Collection[str]) -> None:
    table = manifest.table
    if "label" not in numbers:
        limits.check_values("label", each_label(table["label"], manifest.multi_label).nunique(), limits.MAX_LABELS)
    for key in (*manifest.domains, *manifest.keep):
        if key not in numbers:
            limits.check_values(key, table[key][table[key] != ""].nunique(), limits.MAX_DOMAIN_VALUES)


def _further_problems(manifest: Manifest, seed: int | None) -> list[str]:
    """Run the checks on a manifest that is about to be refused, so that its error lists every problem."""
    for_training = "train" in manifest.splits
    if manifest.split_was_made:
        for_training = seed is not None
        manifest = replace(manifest, table=manifest.table.assign(split="train"))
    _, problems = inspect_rows(manifest, for_training=for_training)
    return problems


def _grouped_and_split(
    manifest: Manifest, written_paths: pd.Series, numbers: Mapping[str, pd.Series], seed: int | None
) -> Manifest:
    """Put the rows that share a group or a file into one unit, and split the units if the data has no splits."""
    table = manifest.table
    if table.empty:
        return manifest
    files = originals(table["path"])
    # Units are named by the paths as written, so that moving the corpus does not change its split.
    units = joined_units(unit_names(written_paths.map(portable_path), table.get("group")), files)
    if "group" in table or not files.is_unique:
        manifest = replace(manifest, unit_codes=codes_of(units))
    if not files.is_unique:
        manifest = replace(manifest, file_codes=codes_of(files))

    if not manifest.split_was_made:
        return manifest
    if seed is None:
        return replace(manifest, table=table.assign(split="test"))
    strata = strata_of(table, manifest.domains, manifest.multi_label, numbers)
    return replace(manifest, table=table.assign(split=make_split(units, strata, seed)))


def _cut_into_bins(manifest: Manifest, numbers: Mapping[str, pd.Series]) -> Manifest:
    """Replace each numeric domain by its bins. Quantiles are those of the training rows, or of all if none is."""
    table = manifest.table.copy()
    is_train = table["split"] == "train"
    edges = {}
    for domain in manifest.domains:
        if domain not in numbers:
            continue
        sample = numbers[domain][is_train] if is_train.any() else numbers[domain]
        edges[domain] = numeric.bin_edges(sample, manifest.columns.bins[domain], domain)
        table[domain] = numeric.bin_names(numbers[domain], edges[domain])
    columns = replace(manifest.columns, bins={**manifest.columns.bins, **edges})
    return replace(manifest, table=table, bins=edges, columns=columns)
