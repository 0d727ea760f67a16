"""Predictions as CSV or JSON Lines, and embeddings as a NumPy archive or a Parquet table."""

import csv
import json
import zipfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from ..classifier import AudioClassifier
from ..data.manifest import Manifest
from ..data.records import RESULTS_MARK, holds_results
from ..data.sources import METADATA
from ..data.table import inert
from ..data.text import is_among
from ..errors import InputError
from ..files import StrPath, atomic_path, check_output, errors_naming, expanded
from ..tasks.base import Prediction
from .results import Result

_KEY_COLUMNS = {"path", "start", "end", "channel", "recorder"}
# A header has a column for each label, and a catalogue of birds has ten thousand.
_LONGEST_FIRST_LINE = 2**20


def check_predictions_file(path: StrPath, inputs: Sequence[StrPath]) -> Path:
    """Return the expanded path, or refuse it if predictions cannot go there without loss."""
    _check_name(expanded(path), (".csv", ".jsonl"), inputs)
    return check_output(path, is_ours=_holds_predictions, inputs=inputs)


def check_embeddings_file(path: StrPath, inputs: Sequence[StrPath]) -> Path:
    """Return the expanded path, or refuse it if embeddings cannot go there without loss."""
    _check_name(expanded(path), (".npz", ".parquet"), inputs)
    return check_output(path, is_ours=_holds_embeddings, inputs=inputs)


def _check_name(target: Path, suffixes: Sequence[str], inputs: Sequence[StrPath]) -> None:
    """Refuse an unknown kind of file, and a name under which a run or a folder of clips would read it as its own."""
    if target.suffix.lower() not in suffixes:
        raise InputError(f"The results need a file that ends in {' or '.join(suffixes)}; got {target}.")
    if target.name.lower() == "split.csv" and target.with_name("gates.json").exists():
        raise InputError(f"{target} would replace or become a part of a run. Name another file.")
    if target.name.lower() not in METADATA:
        return
    for source in map(expanded, inputs):
        folder = source if source.is_dir() else source.parent
        if target.resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{target} would replace or become the table of its folder. Name another file.")


def _holds_predictions(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        first_line = file.readline(_LONGEST_FIRST_LINE)
    try:
        names = list(json.loads(first_line) if path.suffix.lower() == ".jsonl" else next(csv.reader([first_line])))
    except (ValueError, TypeError, csv.Error):
        return False
    if names[:1] != ["path"]:
        return False
    has_scores = any(name == "scores" or str(name).startswith("score[") for name in names)
    return has_scores or set(names) - _KEY_COLUMNS in ({"text"}, {"value"})


def _holds_embeddings(path: Path) -> bool:
    if path.suffix.lower() == ".parquet":
        return holds_results(path)
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        arrays = {name.removesuffix(".npy") for name in archive.namelist()}
    return {"path", "embeddings"} <= arrays <= {*_KEY_COLUMNS, "embeddings", "frames", "lengths"}


def prediction_row(classifier: AudioClassifier, result: Result[Prediction]) -> dict[str, Any]:
    """Give a clip's key and its answer as JSON values. A run with adapted dials also names the recorder."""
    prediction = result.value
    row = dict(result.key)
    if classifier.recorders:
        row["recorder"] = prediction.recorder
    if prediction.text is not None:
        return row | {"text": prediction.text}
    if prediction.value is not None:
        return row | {"value": prediction.value}
    row["label"] = prediction.label
    if classifier.multi_label:
        row["tags"] = prediction.tags
    return row | {"scores": prediction.scores}


def write_predictions(rows: Iterable[dict[str, Any]], path: Path) -> int:
    """Write each row as it comes, so that an interruption loses none, and return their number.

    A file that is already there stays as it is until the first row is ready.
    """
    remaining = iter(rows)
    first_row = next(remaining, None)
    if first_row is None:
        return 0
    is_csv = path.suffix.lower() == ".csv"
    count = 0
    path.parent.mkdir(parents=True, exist_ok=True)
    # A file's name need not be valid Unicode.
    with errors_naming(path), path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if is_csv:
            csv.writer(file).writerow(_csv_cells(first_row))
        for row in chain([first_row], remaining):
            if is_csv:
                csv.writer(file).writerow(_csv_cells(row).values())
            else:
                file.write(json.dumps(row) + "\n")
            file.flush()
            count += 1
    return count


def _csv_cells(row: dict[str, Any]) -> dict[str, Any]:
    """Neither a cell nor a column's name may begin with a user's text that a spreadsheet would run as a formula."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        if name == "scores":
            cells |= {f"score[{label}]": f"{score:.6g}" for label, score in value.items()}
        elif name == "tags":
            cells[name] = inert(";".join(value))
        elif isinstance(value, str):
            cells[name] = inert(value)
        else:
            cells[name] = value
    return cells


def check_column_names(manifest: Manifest, path: Path, *, frames: bool) -> None:
    """Refuse a table that has a column of the name that the embeddings or the frames are to get."""
    if path.suffix.lower() != ".parquet":
        return
    for name in ["embeddings", "frames"] if frames else ["embeddings"]:
        if name in manifest.file_columns:
            raise InputError(f"The table already has a column {name!r}. Rename it, or write an .npz file.")


def write_embeddings(manifest: Manifest, results: Sequence[Result[Tensor]], path: Path) -> None:
    """Write each clip's key and embedding. Where the results are frames, the embedding is their mean.

    A Parquet table also gets the data's own columns.
    """
    values = [result.value for result in results]
    arrays = {"embeddings": torch.stack([torch.atleast_2d(value).mean(0) for value in values]).numpy()}
    if values[0].ndim == 2:
        arrays["frames"] = torch.cat(values).numpy()
        arrays["lengths"] = np.array([len(frames) for frames in values])
    keys = _key_arrays(results)
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, allow_pickle=False, **keys, **arrays)
        else:
            columns = keys | _other_columns(manifest, results) | _list_columns(arrays)
            pq.write_table(pa.table(columns, metadata={RESULTS_MARK: b""}), file)


def _key_arrays(results: Sequence[Result[Tensor]]) -> dict[str, Any]:
    """An end or a channel that is not set becomes NaN."""
    paths = [result.key["path"].encode(errors="backslashreplace").decode() for result in results]
    arrays = {"path": np.array(paths)}
    for name in results[0].key:
        if name != "path":
            arrays[name] = np.array([result.key[name] for result in results], float)
    return arrays


def _other_columns(manifest: Manifest, results: Sequence[Result[Tensor]]) -> dict[str, Any]:
    cells = manifest.file_columns.loc[[result.row for result in results]]
    written = [*results[0].key, manifest.columns.path]
    return {name: cells[name].tolist() for name in cells if not is_among(name, written)}


def _list_columns(arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    columns = {"embeddings": _as_lists(arrays["embeddings"])}
    if "frames" in arrays:
        offsets = [0, *arrays["lengths"].cumsum()]
        columns["frames"] = pa.LargeListArray.from_arrays(offsets, _as_lists(arrays["frames"]))
    return columns


def _as_lists(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
