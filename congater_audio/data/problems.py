"""What can be wrong with a manifest's rows. Each function returns every problem of its kind, as a sentence."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import pandas as pd

from .audio import AudioFileError, measure_files
from .copies import of_each_file
from .report import abbreviate, name_cells, quote, quoted
from .segments import TIMES, segment_seconds
from .tags import each_label
from .text import fold


def inspect_rows(
    table: pd.DataFrame,
    domains: Sequence[str],
    *,
    multi_label: bool,
    regression: bool,
    segmented: bool,
    for_training: bool,
    one_value: Collection[str] = (),
) -> tuple[pd.Series, list[str]]:
    """Each clip's seconds, and all problems. Cells already reported as unusable are empty, and are passed over."""
    seconds, problems = _inspect_files(table["path"][table["path"] != ""])
    # Real paths, so that a link to a clip cannot pass as another clip.
    files = of_each_file(table["path"][seconds.index], os.path.realpath)
    if segmented:
        seconds, late = segment_seconds(table.loc[files.index], seconds)
        files, problems = (files + " from " + table["start"] + " to " + table["end"]).dropna(), problems + late
    labels = each_label(table["label"], multi_label)
    problems += _twins("label", labels)
    for column in table.columns.drop(["path", "label", "split", *(TIMES if segmented else ())]):
        problems += _twins(column, table[column])
    for column in ["label", *domains]:
        problems += _contradictions(files, column, table[column])
    if for_training:
        problems += _overlaps(files, table[table["split"] != ""])
        if regression:  # a number need not have occurred in train
            labels = labels[table["split"].loc[labels.index] == "train"]
        problems += _gaps_in_train(table, labels, [name for name in domains if name not in one_value], multi_label)
    return seconds.rename("seconds"), problems


def _inspect_files(paths: pd.Series) -> tuple[pd.Series, list[str]]:
    measured = paths.map(measure_files(paths))
    failed = measured.map(lambda outcome: isinstance(outcome, AudioFileError)).astype(bool)
    faults = measured[failed].map(lambda error: (error.cause, error.fix))
    problems = [
        f"The audio file {cause}: {name_cells(faulty)}. {fix}"
        for (cause, fix), faulty in paths[failed].groupby(faults, sort=False)
    ]
    return measured.mask(failed).astype(float), problems


def _twins(column: str, cells: pd.Series) -> list[str]:
    def key(value: str) -> str:
        return re.sub(r"^(-?\d+)\.0$", r"\1", fold(value))  # pandas writes 1 as 1.0 beside an empty cell

    spellings = defaultdict(list)
    for value in cells.unique():
        spellings[key(value)].append(value)
    near_duplicates = [value for values in spellings.values() if len(values) > 1 for value in values]
    if not near_duplicates:
        return []
    found = cells[cells.isin(near_duplicates)].sort_values(key=lambda values: values.map(key), kind="stable")
    ways = "case or spaces"
    ways += ", or a zero-width non-joiner or joiner" if re.search("[\u200c\u200d]", "".join(near_duplicates)) else ""
    ways += ", or a final .0" if any(key(value) != fold(value) for value in near_duplicates) else ""
    return [f"Values of {column} differ only in {ways}: {name_cells(found)}. Spell each one way."]


def _contradictions(files: pd.Series, column: str, cells: pd.Series) -> list[str]:
    rows = pd.DataFrame({"file": files, "value": cells.loc[files.index]})
    firsts = rows[rows["value"] != ""].drop_duplicates()
    disputed = firsts["file"][firsts["file"].duplicated(keep=False)]
    if disputed.empty:
        return []
    return [f"A file is listed more than once, with a different {column}: {name_cells(disputed)}. Give it one row."]


def _overlaps(files: pd.Series, table: pd.DataFrame) -> list[str]:
    members = {"file": files[files.index.isin(table.index)]}
    if "group" in table:
        members["group"] = table["group"][table["group"] != ""]
    problems = []
    for kind, names in members.items():
        rows = pd.DataFrame({"name": names, "split": table["split"].loc[names.index]})
        firsts = rows.drop_duplicates()
        shared = firsts[firsts["name"].duplicated(keep=False)]
        places = defaultdict(list)
        for row, name, split in shared.itertuples():
            places[name].append(f"{split} in row {row}")
        if places:
            listed = abbreviate(
                (f"{quote(name)} ({', '.join(found)})" for name, found in places.items()), separator="; "
            )
            problems.append(f"A {kind} is in two splits, which inflates scores: {listed}. Keep each {kind} in one.")
    return problems


def _gaps_in_train(table: pd.DataFrame, labels: pd.Series, domains: Sequence[str], multi_label: bool) -> list[str]:
    if not (table["split"] == "train").any():
        return ["No row is in the split train. Mark some, or remove the split column to have a split made."]
    # A row whose split could not be read may be meant for train, so it raises no second alarm here.
    train = table[table["split"].isin(["train", ""])]
    learnt = labels[labels.index.isin(train.index)].unique()
    problems = []
    unlearnt = labels[~labels.isin(learnt)]
    if len(unlearnt):
        problems.append(f"No train row has the label {name_cells(unlearnt)}. Add train clips, or remove these rows.")
    elif len(learnt) == 1 and not multi_label:
        problems.append(
            f"Every labelled clip has the label {quoted(learnt)}, so there is no task to learn. "
            "Add another label, or train with --no-labels."
        )
    for domain in domains:
        known = train[domain][train[domain] != ""]
        if known.nunique() < 2:
            found = f"only one value in train, {name_cells(known)}" if len(known) else "no value in train"
            problems.append(
                f"The domain {domain} has {found}. A gate learns from at least two: add clips, or drop the domain. "
                f"If it is the recorder, --augment-domain {domain} fits a dial from this one."
            )
    return problems
