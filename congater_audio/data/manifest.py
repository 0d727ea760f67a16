"""A manifest: the table that says which clips there are, with their labels, domains and splits."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from ..defaults import LABEL_COLUMN, PATH_COLUMN, SPLIT_COLUMN
from ..errors import InputError
from ..files import StrPath
from . import columns, numeric
from .copies import joined_units, originals
from .problems import inspect_rows
from .records import is_unpacked
from .report import quote, quoted, report
from .segments import Recording, parse_times, recordings_of
from .sources import Data, read_source
from .splits import SPLIT_SPELLINGS, SPLITS, make_split, strata_of
from .table import write_table
from .tags import each_label, parse_labels
from .text import find_column, fold, plain_text, same_name


@dataclass(frozen=True, eq=False)
class Manifest:
    """Clips, one a row, indexed by what messages call the row: for a file, the number that a spreadsheet shows.

    `table` holds text: `path` (absolute), `label` (empty: unlabelled), `split`, `group` if one was asked for, one
    column for each of `domains` and `keep` (empty: unknown), and `start` and `end` if it is `segmented`. A multi-label
    cell holds sorted tags joined by `;`, or `-` for a clip to which no tag applies. `file_columns` holds the file's own
    columns under their own names, and `folder` is where its relative paths started from.
    """

    table: pd.DataFrame
    domains: tuple[str, ...] = ()
    multi_label: bool = False
    split_was_made: bool = False
    file_columns: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    # Numbered once and handed on to every selection, so that selections agree.
    _group_codes: pd.Series | None = field(default=None, repr=False)
    folder: Path | None = None
    text_column: str | None = None
    """The one of `file_columns` that holds transcripts."""
    keep: tuple[str, ...] = ()
    """The kept columns' keys in `table` and in batches."""
    numeric: Mapping[str, str] = field(default_factory=dict)
    """The keys that hold numbers and no classes, each with its column's name in the file."""
    bins: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    """The edges at which each numeric domain was cut."""
    segmented: bool = False
    file_codes: pd.Series | None = field(default=None, repr=False)
    """A number for each row's file by its content, if some rows share one."""

    def __post_init__(self) -> None:
        if "group" in self.table and self._group_codes is None:
            object.__setattr__(self, "_group_codes", _codes(_units(self.table["path"], self.table["group"])))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits that have rows."""
        present = set(self.table["split"].unique())
        return tuple(split for split in SPLITS if split in present)

    @property
    def has_labels(self) -> bool:
        return bool((self.table["label"] != "").any())

    @property
    def has_targets(self) -> bool:
        return self.has_labels or any(self.transcripts())

    @property
    def regression(self) -> bool:
        return "label" in self.numeric

    def recordings(self) -> list[Recording]:
        """Each row's path, or its `Segment`."""
        return recordings_of(self.table, segmented=self.segmented)

    def transcripts(self) -> list[str]:
        """Each row's, if there is a `text_column`."""
        return [] if self.text_column is None else self.file_columns[self.text_column].loc[self.table.index].tolist()

    def group_codes(self) -> pd.Series | None:
        """A number for each row's group, if there are groups. Copies and segments of one file always share theirs."""
        return None if self._group_codes is None else self._group_codes.loc[self.table.index]

    def select(self, split: str | None = None, where: Mapping[str, str] | None = None) -> "Manifest":
        """The rows of one split in which each column named in `where` has the given text."""
        table = self.table
        conditions = [*([] if split is None else [("split", split)]), *(where or {}).items()]
        for position, (name, value) in enumerate(conditions):
            cells = self._column(name).loc[table.index].map(plain_text)
            wanted = plain_text(str(value).strip())
            if same_name(name, "split"):
                wanted = SPLIT_SPELLINGS.get(fold(wanted), wanted)
            table = table[cells == wanted]
            if table.empty:
                scope = " and ".join(f"{column}={quote(text)}" for column, text in conditions[:position])
                raise InputError(
                    f"No row {f'with {scope} ' if scope else ''}has {name}={quote(value)}. "
                    f"The values there are {quoted(sorted(cells.unique()))}."
                )
        return replace(self, table=table)

    def counts(self) -> pd.DataFrame:
        """The number of `clips` for each `column` (the label and each domain), `value` and `split`, zeros included.

        The empty value counts unlabelled clips and unknown domains. A clip counts once for each of its tags.
        """
        counted = {domain: self.table[domain] for domain in self.domains}
        if self.has_labels and not self.regression:
            labels = self.table["label"]
            counted = {"label": labels.str.split(";").explode() if self.multi_label else labels, **counted}
        splits = self.splits
        records = []
        for column, cells in counted.items():
            clips = cells.groupby([cells.to_numpy(), self.table["split"].loc[cells.index].to_numpy()]).size().to_dict()
            records += [
                (column, value, split, clips.get((value, split), 0))
                for value in sorted(cells.unique())
                for split in splits
            ]
        return pd.DataFrame(records, columns=["column", "value", "split", "clips"])

    def save(self, path: StrPath) -> None:
        """Write a CSV file with our column names, followed by the other columns of the original file.

        `read_manifest(path, self.domains, multi_label=self.multi_label)` reads it back, with `group="group"` if
        there are groups. Paths inside the new file's folder are written relative to it, and others in full.
        Audio that lay inside a table is copied to the folder `<name>-audio` beside the file.
        """
        path = Path(path).expanduser()
        folder = path.parent.resolve()
        paths = self.table["path"].copy()
        for row, unpacked in paths[is_unpacked(paths)].items():
            copy = folder.joinpath(f"{path.stem}-audio", *Path(unpacked).parts[-2:])
            copy.parent.mkdir(parents=True, exist_ok=True)
            paths[row] = str(shutil.copyfile(unpacked, copy))
        ours = self.table.drop(columns=list(self.keep)).assign(path=paths.str.removeprefix(f"{folder}{os.sep}"))
        kept = [not any(same_name(name, column) for column in ours.columns) for name in self.file_columns.columns]
        write_table(path, pd.concat([ours, self.file_columns.loc[:, kept].reindex(ours.index)], axis=1))

    def _column(self, name: str) -> pd.Series:
        sources = [self.table] if same_name(name, "split") else [self.file_columns, self.table]
        for source in sources:
            if (cells := find_column(source, name)) is not None:
                return cells
        known = dict.fromkeys([*self.file_columns.columns, *self.table.columns])
        raise InputError(f"The manifest has no column {name!r}. Its columns are {quoted(known)}.")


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
    bins: columns.Bins | None = None,
) -> Manifest:
    """Read a table (CSV, Excel, Parquet, JSON Lines), a folder of clips, a DataFrame, or a dataset of `datasets`.

    A table's paths start from its folder, and those in memory from the working directory. `pattern`, such as
    `"{label}_{speaker}_{take}.wav"`, makes columns from the files' names.

    `text` names a column of transcripts, which take the place of labels.

    `keep` names further columns for the batches: classes, or numbers if they hold decimals. With `regression` the
    label is a number. `bins` cuts numeric domains, as in `{"age": 5}` at the training rows' quantiles, or as in
    `{"age": [30, 50]}` at given edges; a count of 0 makes each number a class.

    Rows with `start` and `end`, or `offset` and `duration`, are those segments of their files, in seconds.

    `label=None` reads no task labels. With `multi_label=None`, a label that holds `;`, `|` or `,` is refused.
    A file without splits gets them from `seed`, stratified by label and with each `group` in one split;
    with `seed=None` all its rows are `test`.

    The audio is left to `check_manifest`, unless some row cannot be read: the error then lists what those checks
    find too, so that one round of mending is enough.
    """
    label = label if text is None else None
    columns.check_domain_names(domains, label)
    domains, kept = tuple(domains), columns.kept_columns(keep, domains, label)
    bins = columns.bins_by_domain(bins or {}, domains)
    if regression and (label is None or multi_label):
        raise InputError("--regression needs a label that is one number. Name its column with --label.")
    named = {"path": path_column, "label": label, "group": group, **{domain: domain for domain in domains}, **kept}
    wanted = {ours: theirs for ours, theirs in named.items() if theirs is not None}
    source = read_source(
        path, [*wanted.values(), *filter(None, [text]), split_column], pattern=pattern, path_column=path_column
    )
    cells, problems = source.cells, list(source.problems)
    if split_column != "split" or find_column(cells, split_column) is not None:
        wanted["split"] = split_column
    text_column = None if text is None else columns.text_column(source, text)
    order = ["path", "label", "split", *(["group"] if group is not None else []), *domains, *kept]
    table = columns.pick_columns(source, wanted, kept).reindex(columns=order, fill_value="").astype(str)
    if table.empty:
        raise report(source.name, problems)
    for name in order[1:]:
        table[name] = table[name].map(plain_text)

    written_paths = table["path"]
    table["path"], path_problems = columns.parse_paths(written_paths, source.folder)
    times, _, time_problems = parse_times(cells, table["path"], wanted.values())
    table, segmented = table.join(times), not times.empty
    is_told = multi_label is not None
    numbers = columns.numeric_columns(table, wanted, kept, bins, regression=regression, says_classes=is_told)
    table = table.assign(**{key: numeric.as_cells(column) for key, column in numbers.items()})
    table["label"], label_problems = parse_labels(table["label"], multi_label)
    problems += path_problems + time_problems + label_problems
    multi_label = bool(multi_label) and label is not None
    classes = [key for key in (*domains, *kept) if key not in numbers]
    labels = {} if regression else {"label": each_label(table["label"], multi_label)}
    columns.check_value_counts(labels | {key: table[key][table[key] != ""] for key in classes})

    needs_split = bool((table["split"] == "").all())
    if needs_split:
        columns.refuse_overlooked_split(cells, list(wanted.values()))
    else:
        table["split"], split_problems = columns.parse_splits(table["split"])
        problems += split_problems
    if problems:
        for_training = seed is not None if needs_split else bool((table["split"] == "train").any())
        placed = table.assign(split="train") if needs_split else table
        kinds: dict[str, Any] = {"multi_label": multi_label, "regression": regression, "segmented": segmented}
        raise report(source.name, problems + inspect_rows(placed, domains, for_training=for_training, **kinds)[1])

    files = originals(table["path"])
    units = joined_units(_units(written_paths.map(columns.portable_path), table.get("group")), files)
    if needs_split:
        strata = strata_of(table, domains, multi_label, numbers)
        table["split"] = "test" if seed is None else make_split(units, strata, seed)
    learnt = table["split"] == "train" if (table["split"] == "train").any() else slice(None)
    edges = {name: numeric.bin_edges(numbers[name][learnt], bins[name], name) for name in domains if name in numbers}
    return Manifest(
        table.assign(**{domain: numeric.bin_names(numbers[domain], cuts) for domain, cuts in edges.items()}),
        domains,
        multi_label,
        needs_split,
        cells,
        _codes(units) if group is not None or not files.is_unique else None,
        source.folder,
        text_column,
        keep=tuple(kept),
        numeric={key: wanted[key] for key in numbers if key not in edges},
        bins=edges,
        segmented=segmented,
        file_codes=None if files.is_unique else _codes(files),
    )


def _units(paths: pd.Series, groups: pd.Series | None) -> pd.Series:
    """What must stay in one split: a row's group, or else its file."""
    return paths if groups is None else ("group " + groups).where(groups != "", "path " + paths)


def _codes(names: pd.Series) -> pd.Series:
    return pd.Series(pd.factorize(names, sort=True)[0], index=names.index)
