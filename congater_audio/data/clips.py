"""The `Manifest`: clips with their labels, domains and splits, in the one form that all data is read into."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from ..defaults import LABEL_COLUMN
from ..errors import InputError
from ..files import StrPath, expanded
from .audio import AudioFileError, measure_files
from .columns import Columns
from .copies import fingerprints
from .numeric import as_cells, as_numbers
from .records import is_unpacked
from .report import quote, quoted, report
from .segments import CHANNEL, Recording, Segment
from .splits import SPLITS, split_called
from .table import cell_text, write_table
from .tags import TAG_SEPARATOR, each_label, parse_labels
from .text import find_column, is_among, plain_text, same_name


@dataclass(frozen=True, eq=False)
class Manifest:
    """A table of clips, one a row. `read_manifest` makes it from any data.

    Every table and series here is indexed by what messages call the row. For a file, that is the number that a
    spreadsheet shows. A selection narrows only `table`, so the others may hold more rows than it.

    Attributes:
        table: Text columns. `path` is absolute, and an empty `label` means unlabelled. Then come `split`, `group` if
            one was asked for, and a column for each of `domains` and `keep`, in which an empty cell is unknown.
            Segments add `start` and `end`, and channels `CHANNEL`.
        domains: The columns that gates should remove.
        multi_label: Whether a label cell holds sorted tags joined by `;`, or `-` where no tag applies.
        split_was_made: Whether the data had no splits of its own.
        file_columns: The data's own columns, under their own names.
        folder: Where the data's relative paths started from.
        columns: How the data was read, with the edges of its bins and the kinds of its kept columns filled in.
            Other data that is read with this record gets the same bins and kinds.
        text_column: The one of `file_columns` that holds transcripts.
        keep: The keys of the kept columns, in `table` and in batches.
        numeric: The keys that hold numbers and not classes, each with its column's name in the data.
        bins: The edges at which each numeric domain was cut.
        segmented: Whether the rows have `start` and `end`.
        unit_codes: A number for each row's group, where there are groups or rows share a file.
        file_codes: A number for the content of each row's file, where some rows share one.
        written_paths: Each row's path as results name it.
        table_name: What messages call the table. It is empty if the clips came from no table.
        skipped: A sentence on each problem for which rows were left out.
    """

    table: pd.DataFrame
    domains: tuple[str, ...] = ()
    multi_label: bool = False
    split_was_made: bool = False
    file_columns: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    folder: Path | None = None
    columns: Columns = field(default_factory=Columns)
    text_column: str | None = None
    keep: tuple[str, ...] = ()
    numeric: Mapping[str, str] = field(default_factory=dict)
    bins: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    segmented: bool = False
    unit_codes: pd.Series | None = field(default=None, repr=False)
    file_codes: pd.Series | None = field(default=None, repr=False)
    written_paths: pd.Series | None = field(default=None, repr=False)
    table_name: str = ""
    skipped: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # Groups are numbered once and handed on to every selection, so that selections agree.
        if "group" in self.table and self.unit_codes is None:
            units = unit_names(self.table["path"], self.table["group"])
            object.__setattr__(self, "unit_codes", codes_of(units))

    def __len__(self) -> int:
        return len(self.table)

    @property
    def splits(self) -> tuple[str, ...]:
        """The splits that have rows."""
        present = set(self.table["split"].unique())
        return tuple(split for split in SPLITS if split in present)

    @property
    def has_labels(self) -> bool:
        """Whether any row has a label."""
        return bool((self.table["label"] != "").any())

    @property
    def has_targets(self) -> bool:
        """Whether any row has a label or a transcript."""
        return self.has_labels or any(self.transcripts())

    @property
    def regression(self) -> bool:
        """Whether the label is a number."""
        return "label" in self.numeric

    def recordings(self) -> list[Recording]:
        """Give each row's path, or its `Segment` if the table names times or channels."""
        if not self.segmented and CHANNEL not in self.table:
            return self.table["path"].tolist()
        return [_segment(*cells) for cells in self.parts().itertuples(index=False, name=None)]

    def parts(self) -> pd.DataFrame:
        """Give each row's `path`, `start`, `end` and `channel` as text. A cell is empty where the table sets none."""
        parts = pd.DataFrame({"path": self.table["path"], "start": "", "end": "", "channel": ""}, dtype=str)
        if self.segmented:
            parts["start"] = self.table["start"]
            parts["end"] = self.table["end"]
        if CHANNEL in self.table:
            parts["channel"] = self.table[CHANNEL]
        return parts

    def names(self) -> pd.Series:
        """Give each row's path as results name it: as its table spells it, or as it was found in a given folder."""
        if self.written_paths is None:
            return self.table["path"]
        return self.written_paths.loc[self.table.index]

    def transcripts(self) -> list[str]:
        """Give each row's transcript, or an empty list if there is no `text_column`."""
        if self.text_column is None:
            return []
        return self.file_columns[self.text_column].loc[self.table.index].tolist()

    def group_codes(self) -> pd.Series | None:
        """Give each row's group as a number, if there are groups. Copies and segments of one file share theirs."""
        if self.unit_codes is None:
            return None
        return self.unit_codes.loc[self.table.index]

    def fingerprints(self, known: Iterable[tuple[str, str]] = ()) -> pd.Series:
        """Give each row a fingerprint of its file's sound, or an empty text if the file cannot be read.

        `known` holds the path and the fingerprint of clips that were met before. A file with the same sound as one
        of them gets that fingerprint, even if it was renamed or converted since.
        """
        return fingerprints(self.table["path"], known)

    def problem(self, row: object, error: Exception) -> str:
        """Word an error of one row, with the row's place if it stands in a table."""
        if not self.table_name:
            return str(error)
        return f"{self.table_name}, row {row}: {error}"

    def take(self, rows: Iterable[Any]) -> Self:
        """Return the manifest of these rows, which are labels of `table.index`, in their order."""
        return replace(self, table=self.table.loc[list(rows)])

    def select(self, split: str | None = None, where: Mapping[str, str] | None = None) -> Self:
        """Return the rows of one split in which each column named in `where` has the given text."""
        conditions = list((where or {}).items())
        if split is not None:
            conditions.insert(0, ("split", split))
        table = self.table
        met: list[str] = []
        for name, value in conditions:
            cells = self._column(name).loc[table.index].map(plain_text)
            wanted = plain_text(str(value).strip())
            if same_name(name, "split"):
                wanted = split_called(wanted) or wanted
            table = table[cells == wanted]
            condition = f"{name}={quote(value)}"
            if table.empty:
                subject = f"No row with {' and '.join(met)}" if met else "No row"
                raise InputError(f"{subject} has {condition}. The values there are {quoted(sorted(cells.unique()))}.")
            met.append(condition)
        return replace(self, table=table)

    def readable(self) -> Self:
        """Return the manifest without the rows whose audio cannot be read. Their problems join `skipped`."""
        measured = measure_files(self.table["path"])
        sound_rows = []
        skipped = list(self.skipped)
        for row, recording in zip(self.table.index, self.recordings(), strict=True):
            segment = Segment.of(recording)
            outcome = measured[str(segment.path)]
            error = outcome if isinstance(outcome, AudioFileError) else outcome.error_for(segment)
            if error is None:
                sound_rows.append(row)
            else:
                skipped.append(self.problem(row, error))
        return replace(self.take(sound_rows), skipped=tuple(skipped))

    def with_labels(self, labels: Iterable[Any], *, regression: bool = False) -> Self:
        """Return the manifest with one given label for each row: a class, a list of tags, a number or None."""
        texts = [plain_text(cell_text(label)) for label in labels]
        if len(texts) != len(self):
            raise InputError(f"There are {len(texts)} labels for {len(self)} clips. Give one each, or None.")
        cells = pd.Series(texts, index=self.table.index, dtype=str)
        numeric = dict(self.numeric)
        if regression:
            numeric.setdefault("label", LABEL_COLUMN)
        if "label" in numeric:
            cells = as_cells(as_numbers(cells, numeric["label"]))
        cells, problems = parse_labels(cells, self.multi_label)
        if problems:
            raise report("The list of labels", problems)
        return replace(self, table=self.table.assign(label=cells), numeric=numeric)

    def with_known_labels(self, known: Collection[str]) -> tuple[Self, pd.Series]:
        """Make every row unlabelled that has a label outside `known`. Also return those labels, under their rows."""
        cells = self.table["label"]
        if self.regression:
            return self, cells.iloc[:0]
        labels = each_label(cells, self.multi_label)
        unknown = labels[~labels.isin(known)]
        cells = cells.mask(cells.index.isin(unknown.index), "")
        return replace(self, table=self.table.assign(label=cells)), unknown

    def counts(self) -> pd.DataFrame:
        """Count the `clips` for each `column` (the label and each domain), `value` and `split`, zeros included.

        The empty value counts unlabelled clips and unknown domains. A clip counts once for each of its tags.
        """
        counted = {}
        if self.has_labels and not self.regression:
            counted["label"] = self.table["label"]
            if self.multi_label:
                counted["label"] = counted["label"].str.split(TAG_SEPARATOR).explode()
        for domain in self.domains:
            counted[domain] = self.table[domain]

        splits = self.splits
        records = []
        for column, cells in counted.items():
            cell_splits = self.table["split"].loc[cells.index]
            clips = cells.groupby([cells.to_numpy(), cell_splits.to_numpy()]).size().to_dict()
            for value in sorted(cells.unique()):
                records += [(column, value, split, clips.get((value, split), 0)) for split in splits]
        return pd.DataFrame(records, columns=["column", "value", "split", "clips"])

    def save(self, path: StrPath) -> None:
        """Write a CSV file with our column names, followed by the other columns of the original data.

        `read_manifest(path, self.domains, multi_label=self.multi_label)` reads it back, with `group="group"` if
        there are groups. Paths inside the new file's folder are written relative to it, and others in full.
        Audio that lay inside a table is copied to the folder `<name>-audio` beside the file.
        """
        path = expanded(path)
        folder = path.parent.resolve()
        paths = self.table["path"].copy()
        for row, unpacked in paths[is_unpacked(paths)].items():
            copy = folder.joinpath(f"{path.stem}-audio", *Path(unpacked).parts[-2:])
            copy.parent.mkdir(parents=True, exist_ok=True)
            paths[row] = str(shutil.copyfile(unpacked, copy))

        ours = self.table.drop(columns=list(self.keep))
        ours["path"] = paths.str.removeprefix(f"{folder}{os.sep}")
        if CHANNEL in ours:
            ours["channel"] = ours.pop(CHANNEL)
        is_other = [not is_among(name, ours.columns) for name in self.file_columns.columns]
        others = self.file_columns.loc[:, is_other].reindex(ours.index)
        write_table(path, pd.concat([ours, others], axis=1))

    def _column(self, name: str) -> pd.Series:
        """Find a column as the data has it, or else as we made it. The split is always ours."""
        tables = [self.table] if same_name(name, "split") else [self.file_columns, self.table]
        for table in tables:
            cells = find_column(table, name)
            if cells is not None:
                return cells
        names = dict.fromkeys([*self.file_columns.columns, *self.table.columns])
        raise InputError(f"The manifest has no column {name!r}. Its columns are {quoted(names)}.")


def unit_names(paths: pd.Series, groups: pd.Series | None) -> pd.Series:
    """Name what each row must share its split with: its group, or else its file."""
    if groups is None:
        return paths
    return ("group " + groups).where(groups != "", "path " + paths)


def codes_of(names: pd.Series) -> pd.Series:
    """Number the names from 0, in their sorted order."""
    codes, _ = pd.factorize(names, sort=True)
    return pd.Series(codes, index=names.index)


def _segment(path: str, start: str, end: str, channel: str) -> Segment:
    return Segment(
        path,
        start=float(start or 0),
        end=float(end) if end else None,
        channel=int(channel) if channel else None,
    )
