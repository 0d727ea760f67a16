"""What the commands print."""

import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..classifier import AudioClassifier
from ..data.manifest import Manifest
from ..evaluation.comparison import Comparison
from ..evaluation.results import SweepResult
from ..evaluation.tables import cell, plain_console, print_table, printable
from ..evaluation.tuning import Tuning
from ..workflows.tune import Match
from ..wrapper.controls import is_wrapped

_MOST_VALUES_SHOWN = 50


def say(text: str, *, stderr: bool = False) -> None:
    plain_console(stderr=stderr).print(printable(text), soft_wrap=True)


def suggest(*words: object) -> None:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join  # cmd.exe takes no single quotes
    say("Next: congater-audio " + join([str(word) for word in words]))


def show_counts(manifest: Manifest) -> None:
    sizes = manifest.table["split"].value_counts()
    made = " The manifest has no splits, so these were made." if manifest.split_was_made else ""
    say(", ".join(f"{sizes[split]:,} {split}" for split in manifest.splits) + f" clips.{made}\n")
    for column, counts in manifest.counts().groupby("column", sort=False):
        table = counts.pivot(index="value", columns="split", values="clips")[list(manifest.splits)]
        rows = [
            [value or "(unknown)", *map(str, clips)] for value, *clips in table.head(_MOST_VALUES_SHOWN).itertuples()
        ]
        if len(table) > len(rows):
            rows.append([f"({len(table) - len(rows):,} more)", *map(str, table.iloc[len(rows) :].sum())])
        print_table(f"Clips by {column}", [str(column), *manifest.splits], rows)


def show_sweep(result: SweepResult | Comparison, folder: Path) -> None:
    try:
        result.show()
    finally:  # a closed pipe, as after `| head`, must not cost the files
        written = result.save(folder)
    say("Wrote " + ", ".join(map(str, written)))


def show_closing(result: SweepResult) -> None:
    result.show(brief=True)


def _setting(omega: Mapping[str, float]) -> str:
    return " ".join(f"{domain}={value:g}" for domain, value in omega.items())


def _show_match(match: Match, *, stored: bool) -> None:
    say(f"These {match.clips} clips have no labels, so only the dials of adapt were tuned, by the clips' spectra.")
    if match.needing_labels:
        say(f"Tuning {', '.join(match.needing_labels)} needs labels.")
    if match.doubt:
        say(f"Warning: the choice may be wrong, since {match.doubt}.")
    say(f"Chosen: {_setting(match.omega)}" + (" (stored in the run)" if stored else " (--store saves it)"))


def show_tuning(tuning: Tuning | Match, split: str, *, stored: bool) -> None:
    if isinstance(tuning, Match):
        _show_match(tuning, stored=stored)
        return
    low, high = tuning.interval
    scores = (cell(tuning.metric, score) for score in (tuning.score_before, tuning.score_after))
    say(f"Tuned on {tuning.clips} {split} clips in {tuning.groups} groups. Lowest log-loss: {_setting(tuning.best)}")
    say(f"Cross-validated gain in log-loss: {tuning.gain:+.3f} (95% interval {low:+.3f} to {high:+.3f})")
    say(f"Cross-validated {tuning.metric.replace('_', ' ')}: {' to '.join(scores)}")
    if not tuning.changed:
        say(f"No evidence for a change. Keeping {_setting(tuning.current)}")
    else:
        say(f"Chosen: {_setting(tuning.omega)}" + (" (stored in the run)" if stored else " (--store saves it)"))
    if split == "test":
        say("These clips chose ω, so report results on others.")


def at_omega(classifier: AudioClassifier) -> str:
    return f", at ω: {_setting(classifier.get_omega())}" if is_wrapped(classifier) else ""


def skipped(problem: str) -> None:
    say(f"Skipped: {problem}", stderr=True)


def show_predictions(rows: Iterable[Mapping[str, Any]]) -> int:
    count = 0
    for row in rows:
        if "scores" in row:
            labels = row.get("tags", [row["label"]])
            shown = ", ".join(f"{label} ({row['scores'][label]:.1%})" for label in labels) or "no tag"
        else:
            shown = row["text"] if "text" in row else f"{row['value']:.4g}"
        say(f"{row['path']}: {shown}".replace("\n", "\\n"))  # one line a file, whatever the names hold
        count += 1
    return count
