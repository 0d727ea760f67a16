"""What the commands print."""

import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ..classifier import AudioClassifier
from ..data.manifest import Manifest
from ..data.segments import Segment
from ..errors import InputError
from ..evaluation.comparison import Comparison
from ..evaluation.results import SweepResult
from ..evaluation.tables import plain_console, print_table, printable
from ..workflows.train import Training
from ..wrapper.controls import is_wrapped

# About one screen. The other values of a column are summed in one row.
_MOST_VALUES_SHOWN = 50


def say(text: str, *, stderr: bool = False) -> None:
    """Print text as it is, with any control characters made visible."""
    plain_console(stderr=stderr).print(printable(text), soft_wrap=True)


def suggest(*words: object) -> None:
    """Print the command to run next, quoted for this system's shell."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join  # cmd.exe takes no single quotes
    say("Next: congater-audio " + join([str(word) for word in words]))


def spell_omega(classifier: AudioClassifier) -> str:
    """Spell the present ω as `--omega` takes it, such as `device=1 phone=0.5`."""
    if not is_wrapped(classifier):
        return "none, since the run has no gates"
    return " ".join(f"{domain}={value:g}" for domain, value in classifier.get_omega().items())


def say_omega(classifier: AudioClassifier, *, stderr: bool = False) -> None:
    """Say at which ω the classifier runs."""
    say(f"ω: {spell_omega(classifier)}", stderr=stderr)


def show_counts(manifest: Manifest) -> None:
    """Print how many clips each split has, in all and for each label and each value of a domain."""
    sizes = manifest.table["split"].value_counts()
    summary = ", ".join(f"{sizes[split]:,} {split}" for split in manifest.splits) + " clips."
    if manifest.split_was_made:
        summary += " The data has no splits, so these were made."
    say(summary + "\n")
    for column, counts in manifest.counts().groupby("column", sort=False):
        clips = counts.pivot(index="value", columns="split", values="clips")[list(manifest.splits)]
        print_table(f"Clips by {column}", [str(column), *manifest.splits], _count_rows(clips))


def _count_rows(clips: pd.DataFrame) -> list[list[str]]:
    shown = clips.iloc[:_MOST_VALUES_SHOWN]
    rows = [[value or "(unknown)", *map(str, counts)] for value, *counts in shown.itertuples()]
    others = clips.iloc[_MOST_VALUES_SHOWN:]
    if len(others):
        rows.append([f"({len(others):,} more)", *map(str, others.sum())])
    return rows


def show_training(training: Training) -> None:
    """Print a finished training's sweep of the valid clips, and its sentences on what it chose and measured."""
    if training.closing_sweep is not None:
        training.closing_sweep.show(brief=True)
    for sentence in training.notes:
        say(sentence)


def show_and_save(result: SweepResult | Comparison, folder: Path, data: Path) -> None:
    """Print a report, and write its files, none of which may replace the `data` that it was made from."""
    try:
        result.show()
    finally:  # a closed pipe, as after `| head`, must not cost the files
        written = result.save(folder, inputs=[data])
    say("Wrote " + ", ".join(map(str, written)))


def show_prediction(row: Mapping[str, Any]) -> None:
    """Print one row of `predict` on one line, whatever its names hold."""
    clip = row["path"]
    if row.get("start") or row.get("end") is not None or row.get("channel") is not None:
        clip = Segment(clip, row.get("start", 0.0), row.get("end"), row.get("channel"))
    if "text" in row:
        answer = row["text"]
    elif "value" in row:
        answer = f"{row['value']:.4g}"
    else:
        labels = row.get("tags", [row["label"]])
        answer = ", ".join(f"{label} ({row['scores'][label]:.1%})" for label in labels) or "no tag"
    if row.get("recorder") is not None:
        answer += f", taken for the recorder {row['recorder']}"
    say(f"{clip}: {answer}".replace("\n", "\\n"))


class SkippedClips:
    """Reports each clip that has no result as it is met, and fails the command once the others have theirs."""

    def __init__(self) -> None:
        self.count = 0

    def report(self, problem: str) -> None:
        """Print one problem."""
        self.count += 1
        say(f"Skipped: {problem}", stderr=True)

    def refuse_if_any(self, results: int) -> None:
        """Raise if there was a problem, or no clip at all. `results` is the number of clips that have one."""
        if self.count and results:
            raise InputError(f"Some clips were skipped, for the reasons above. The other {results:,} have results.")
        if self.count:
            raise InputError("The clips were skipped, for the reasons above. None has a result.")
        if not results:
            raise InputError("There is no clip among these paths. Give audio files, their folder or a table.")
