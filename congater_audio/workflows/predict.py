"""Predictions as rows, written one by one so that an interruption loses none."""

import csv
import json
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..classifier import AudioClassifier, Prediction
from ..data.table import inert
from ..files import errors_naming

SUFFIXES = (".csv", ".jsonl")


def row_of(classifier: AudioClassifier, names: dict[str, Any], found: Prediction) -> dict[str, Any]:
    if found.text is not None:
        return {**names, "text": found.text}
    if found.value is not None:
        return {**names, "value": found.value}
    tags = {"tags": found.tags} if classifier.multi_label else {}
    return {**names, "label": found.label, **tags, "scores": found.scores}


def write_rows(rows: Iterable[dict[str, Any]], out: Path) -> int:
    """As CSV or JSON Lines. A file that is there stays as it is until the first row is ready."""
    count = 0
    with errors_naming(out), ExitStack() as opened:
        for count, row in enumerate(rows, 1):
            if count == 1:  # a file's name need not be valid Unicode
                file = opened.enter_context(out.open("w", encoding="utf-8", errors="backslashreplace", newline=""))
            if out.suffix.lower() == ".csv":
                cells = _cells(row)
                csv.writer(file).writerows([cells, cells.values()] if count == 1 else [cells.values()])
            else:
                file.write(json.dumps(row) + "\n")
            file.flush()
    return count


def _cells(row: dict[str, Any]) -> dict[str, Any]:
    """No column's name begins with a user's text."""
    cells = {name: ";".join(value) if name == "tags" else value for name, value in row.items() if name != "scores"}
    scores = {f"score[{label}]": f"{score:.6g}" for label, score in row.get("scores", {}).items()}
    return {name: inert(cell) if isinstance(cell, str) else cell for name, cell in cells.items()} | scores
