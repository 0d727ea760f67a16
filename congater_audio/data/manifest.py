"""A manifest: the table that says which clips there are, with their labels, domains and splits."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from ..defaults import LABEL_COLUMN, PATH_COLUMN, SPLIT_COLUMN
from ..errors import InputError
from ..files import StrPath
from . import columns
from .problems import inspect_rows
from .records import is_unpacked
from .report import quote, quoted, report
from .sources import Data, read_source
from .splits import SPLIT_SPELLINGS, SPLITS, make_split
from .table import find_column, write_table
from .tags import each_label, parse_labels
from .text import fold, plain_text, same_name


@dataclass(frozen=True, eq=False)
class Manifest:
    """Clips, one a row, indexed by what messages call the row: for a file, the number that a spreadsheet shows.

    `table` holds text: `path` (absolute), `label` (empty: unlabelled), `split`, `group` if one was asked for, and
    one column for each of `domains` (empty: unknown). A multi-label cell holds sorted tags joined by `;`, or `-`
    for a clip to which no tag applies. `file_columns` holds the file's own columns under their own names, and
    `folder` is where its relative paths started from.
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

    def __post_init__(self) -> None:
        if "group" in self.table and self._group_codes is None:
            codes, _ = pd.factorize(_units(self.table["path"], self.table["group"]), sort=True)
            object.__setattr__(self, "_group_codes", pd.Series(codes, index=self.table.index))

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

    def transcripts(self) -> list[str]:
        """Each row's, if there is a `text_column`."""
        return [] if self.text_column is None else self.file_columns[self.text_column].loc[self.table.index].tolist()

    def group_codes(self) -> pd.Series | None:
        """A number for each row's group, if there are groups. A file whose group is empty is a group of its own."""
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
        if self.has_labels:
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
        ours = self.table.assign(path=paths.str.removeprefix(f"{folder}{os.sep}"))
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
) -> Manifest:
    """Read a table (CSV, Excel, Parquet, JSON Lines), a folder of clips, a DataFrame, or a dataset of `datasets`.

    A table's paths start from its folder, and those in memory from the working directory. `pattern`, such as
    `"{label}_{speaker}_{take}.wav"`, makes columns from the files' names.

    `text` names a column of transcripts, which take the place of labels.

    `label=None` reads no task labels. With `multi_label=None`, a label that holds `;`, `|` or `,` is refused.
    A file without splits gets them from `seed`, stratified by label and with each `group` in one split;
    with `seed=None` all its rows are `test`.

    The audio is left to `check_manifest`, unless some row cannot be read: the error then lists what those checks
    find too, so that one round of mending is enough.
    """
    label = label if text is None else None
    columns.check_domain_names(domains, label)
    domains = tuple(domains)
    named = {"path": path_column, "label": label, "group": group, **{domain: domain for domain in domains}}
    wanted = {ours: theirs for ours, theirs in named.items() if theirs is not None}
    source = read_source(
        path, [*wanted.values(), *filter(None, [text]), split_column], pattern=pattern, path_column=path_column
    )
    cells, problems = source.cells, list(source.problems)
    if split_column != "split" or find_column(cells, split_column) is not None:
        wanted["split"] = split_column
    text_column = None if text is None else columns.text_column(source, text)
    order = ["path", "label", "split", *(["group"] if group is not None else []), *domains]
    table = columns.pick_columns(source, wanted).reindex(columns=order, fill_value="").astype(str)
    if table.empty:
        raise report(source.name, problems)
    for name in order[1:]:
        table[name] = table[name].map(plain_text)

    written_paths = table["path"]
    table["path"], path_problems = columns.parse_paths(written_paths, source.folder)
    table["label"], label_problems = parse_labels(table["label"], multi_label)
    problems += path_problems + label_problems
    multi_label = bool(multi_label) and label is not None
    columns.check_value_counts(each_label(table["label"], multi_label), table[list(domains)])

    needs_split = bool((table["split"] == "").all())
    if needs_split:
        columns.refuse_overlooked_split(cells, list(wanted.values()))
    else:
        table["split"], split_problems = columns.parse_splits(table["split"])
        problems += split_problems
    if problems:
        for_training = seed is not None if needs_split else bool((table["split"] == "train").any())
        placed = table.assign(split="train") if needs_split else table
        _, further = inspect_rows(placed, domains, multi_label=multi_label, for_training=for_training)
        raise report(source.name, problems + further)
    if needs_split and seed is None:
        table["split"] = "test"
    elif needs_split and seed is not None:
        units = _units(written_paths.map(columns.portable_path), table.get("group"))
        table["split"] = make_split(units, _strata(table, domains, multi_label), seed)
    return Manifest(table, domains, multi_label, needs_split, cells, folder=source.folder, text_column=text_column)


def _units(paths: pd.Series, groups: pd.Series | None) -> pd.Series:
    """What must stay in one split: a row's group, or else its file."""
    return paths if groups is None else ("group " + groups).where(groups != "", "path " + paths)


def _strata(table: pd.DataFrame, domains: Sequence[str], multi_label: bool) -> pd.Series:
    if domains and (table["label"] == "").all():
        return table[domains[0]]
    return table["label"].str.split(";").explode() if multi_label else table["label"]
