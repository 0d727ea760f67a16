"""Checking a manifest before any work starts. Each check returns all problems of its kind, as sentences."""

import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection

import pandas as pd

from .audio import PAST_THE_END, measure_files
from .clips import Manifest
from .copies import describe_files
from .decoder import NO_SUCH_CHANNEL, AudioFileError
from .numeric import as_cells, from_cells
from .report import abbreviate, name_cells, name_rows, quote, quoted, report, unusable_rows
from .segments import END_TOLERANCE_SECONDS, TIMES
from .tags import each_label
from .text import fold

_ROUNDING_SECONDS = 0.011  # segments that touch may seem to overlap once their times are rounded to hundredths


def check_manifest(manifest: Manifest, *, for_training: bool = True, one_value: Collection[str] = ()) -> pd.Series:
    """Return each clip's seconds under its row, or raise one `InputError` that lists every problem.

    Evaluation needs sound files and consistent spelling. Training also needs splits that share no audio and no group,
    every label in train, and two values of each domain there. The domains named in `one_value` need only one.
    """
    seconds, problems = inspect_rows(manifest, for_training=for_training, one_value=one_value)
    if problems:
        raise report("The manifest", problems)
    if for_training:
        _warn_of_held_out_copies(manifest)
    return seconds


def inspect_rows(
    manifest: Manifest, *, for_training: bool, one_value: Collection[str] = ()
) -> tuple[pd.Series, list[str]]:
    """Return each clip's seconds and all problems. An empty path or split was reported before, and is passed over."""
    table = manifest.table
    parts = manifest.parts()[table["path"] != ""]
    seconds, problems = _measure(parts)

    labels = each_label(table["label"], manifest.multi_label)
    problems += _near_duplicates("label", labels)
    for column in table.columns.drop(["path", "label", "split", *TIMES], errors="ignore"):
        problems += _near_duplicates(column, table[column])

    # Real paths, so that a link to a clip cannot pass as another clip.
    parts = parts.assign(path=describe_files(parts["path"], os.path.realpath))
    clips = _clip_titles(parts, manifest.segmented)
    for column in ["label", *manifest.domains]:
        problems += _contradictions(clips, column, table[column])

    if for_training:
        splits = table["split"][table["split"] != ""]
        problems += _in_two_splits("file", clips, splits)
        problems += _overlapping_segments(parts[~clips.duplicated()], splits)
        if "group" in table:
            problems += _in_two_splits("group", table["group"][table["group"] != ""], splits)
        problems += _gaps_in_train(manifest, labels, one_value)
    return seconds.rename("seconds"), problems


def _measure(parts: pd.DataFrame) -> tuple[pd.Series, list[str]]:
    """Give each row's seconds, and the problems of files that are unreadable or lack the row's part."""
    paths = parts["path"]
    file_seconds = {}
    file_channels = {}
    faulty_paths = defaultdict(list)
    for path, outcome in measure_files(paths).items():
        if isinstance(outcome, AudioFileError):
            faulty_paths[outcome.fault].append(path)
        else:
            file_seconds[path] = outcome.seconds
            file_channels[path] = outcome.channels

    problems = []
    for fault, faulty in faulty_paths.items():
        problems += unusable_rows(paths[paths.isin(faulty)], f"The audio file {fault.cause}", fault.fix)

    length = paths.map(file_seconds).astype(float)
    start = from_cells(parts["start"]).fillna(0)
    end = from_cells(parts["end"])
    late = parts[(start >= length) | (end > length + END_TOLERANCE_SECONDS)]
    if len(late):
        spans = late["start"] + " to " + late["end"] + " of " + as_cells(length.loc[late.index].round(3)) + " s"
        problems += unusable_rows(spans, f"The segment {PAST_THE_END.cause}", PAST_THE_END.fix)

    lacks_channel = from_cells(parts["channel"]) >= paths.map(file_channels).astype(float)
    problems += unusable_rows(paths[lacks_channel], f"The audio file {NO_SUCH_CHANNEL.cause}", NO_SUCH_CHANNEL.fix)
    return end.fillna(length).clip(upper=length) - start, problems


def _clip_titles(parts: pd.DataFrame, segmented: bool) -> pd.Series:
    """Give each row a text that is equal for rows with the same audio."""
    titles = parts["path"] + (" channel " + parts["channel"]).where(parts["channel"] != "", "")
    if segmented:
        titles += " from " + parts["start"] + " to " + parts["end"]
    return titles


def _near_duplicates(column: str, cells: pd.Series) -> list[str]:
    spellings = defaultdict(list)
    for value in cells.unique():
        spellings[_loose_form(value)].append(value)
    twins = [value for value in cells.unique() if len(spellings[_loose_form(value)]) > 1]
    if not twins:
        return []
    differences = "case or spaces"
    if re.search("[\u200c\u200d]", "".join(twins)):
        differences += ", or a zero-width non-joiner or joiner"
    if any(_loose_form(value) != fold(value) for value in twins):
        differences += ", or a final point or .0"
    side_by_side = cells[cells.isin(twins)].sort_values(key=lambda values: values.map(_loose_form), kind="stable")
    return [f"Values of {column} differ only in {differences}: {name_cells(side_by_side)}. Spell each one way."]


def _loose_form(value: str) -> str:
    """Drop what differs between two spellings of one value. Beside an empty cell, pandas writes 1 as 1.0."""
    without_zero = re.sub(r"^(-?\d+)\.0$", r"\1", fold(value))
    return re.sub(r"(?<=\w)\.$", "", without_zero)


def _contradictions(clips: pd.Series, column: str, cells: pd.Series) -> list[str]:
    rows = pd.DataFrame({"clip": clips, "value": cells.loc[clips.index]})
    claims = rows[rows["value"] != ""].drop_duplicates()
    disputed = claims["clip"][claims["clip"].duplicated(keep=False)]
    return unusable_rows(disputed, f"A file is listed more than once, with a different {column}", "Give it one row.")


def _in_two_splits(kind: str, names: pd.Series, splits: pd.Series) -> list[str]:
    """Find the files or groups whose rows lie in several splits."""
    names = names[names.index.isin(splits.index)]
    rows = pd.DataFrame({"name": names, "split": splits.loc[names.index]}).drop_duplicates()
    shared = rows[rows["name"].duplicated(keep=False)]
    if shared.empty:
        return []
    places = defaultdict(list)
    for row, name, split in shared.itertuples():
        places[name].append(f"{split} in row {row}")
    examples = [f"{quote(name)} ({', '.join(its_places)})" for name, its_places in places.items()]
    listed = abbreviate(examples, separator="; ")
    return [f"A {kind} is in two splits, which inflates scores: {listed}. Keep each {kind} in one."]


def _overlapping_segments(parts: pd.DataFrame, splits: pd.Series) -> list[str]:
    """Find the segments that share audio with one of another split, in one pass along each file."""
    parts = parts[parts["path"].duplicated(keep=False) & parts.index.isin(splits.index)]
    segments = parts.assign(
        start=from_cells(parts["start"]).fillna(0),
        end=from_cells(parts["end"]).fillna(math.inf),
        split=splits.loc[parts.index],
    )
    examples = []
    # For each file, and in it for each split and channel, the segment so far that ends last.
    latest_by_file: dict[str, dict] = defaultdict(dict)
    for segment in segments.sort_values("start", kind="stable").itertuples():
        latest = latest_by_file[segment.path]
        for earlier in latest.values():
            shares_channel = earlier.channel == segment.channel or "" in (earlier.channel, segment.channel)
            shares_time = earlier.end - segment.start > _ROUNDING_SECONDS
            if earlier.split != segment.split and shares_channel and shares_time:
                places = f"{earlier.split} in row {earlier.Index}, {segment.split} in row {segment.Index}"
                examples.append(f"{quote(segment.path)} ({places})")
        track = (segment.split, segment.channel)
        if track not in latest or segment.end > latest[track].end:
            latest[track] = segment
    if not examples:
        return []
    listed = abbreviate(examples, separator="; ")
    return [f"Segments of two splits overlap, which inflates scores: {listed}. Part them, or keep them in one split."]


def _gaps_in_train(manifest: Manifest, labels: pd.Series, one_value: Collection[str]) -> list[str]:
    """Find what training needs and the split train lacks."""
    table = manifest.table
    if not (table["split"] == "train").any():
        return ["No row is in the split train. Mark some, or remove the split column to have a split made."]
    # A row whose split could not be read may be meant for train, so it raises no second alarm here.
    train = table[table["split"].isin(["train", ""])]
    problems = []

    train_labels = labels[labels.index.isin(train.index)].unique()
    unlearnt = labels[~labels.isin(train_labels)]
    if len(unlearnt) and not manifest.regression:
        problems.append(f"No train row has the label {name_cells(unlearnt)}. Add train clips, or remove these rows.")
    elif len(train_labels) == 1 and not manifest.multi_label:
        problems.append(
            f"Every labelled clip has the label {quoted(train_labels)}, so there is no task to learn. "
            "Add another label, or train with label=None."
        )

    for domain in manifest.domains:
        values = train[domain][train[domain] != ""]
        if domain in one_value or values.nunique() >= 2:
            continue
        shortage = f"only one value in train, {name_cells(values)}" if len(values) else "no value in train"
        problems.append(
            f"The domain {domain} has {shortage}. A gate learns from at least two: add clips, or drop the domain. "
            f"If it is the recorder, augment_domain={domain!r} fits a dial from this one."
        )
    return problems


def _warn_of_held_out_copies(manifest: Manifest) -> None:
    parts = manifest.parts()
    if manifest.file_codes is None or manifest.segmented or (parts["channel"] != "").any():
        return
    files = manifest.file_codes.loc[manifest.table.index]
    is_train = manifest.table["split"] == "train"
    rows = files.index[~is_train & files.isin(files[is_train])]
    if len(rows):
        message = f"A copy of a training clip is held out, which inflates scores: {name_rows(rows)}."
        warnings.warn(message, stacklevel=3)
