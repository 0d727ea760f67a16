"""Tables whose cells have types (Parquet, JSON Lines, pandas, datasets) as text cells, with their audio as files."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import soundfile

from ..errors import InputError
from . import limits
from .audio import as_waveform
from .report import quoted
from .scratch import scratch_folder
from .table import cell_text, read_text
from .text import same_name

_ROWS_AT_ONCE = 64  # a row may hold a recording
RESULTS_MARK = b"congater-audio results"


def read_parquet(path: Path, path_column: str) -> pd.DataFrame:
    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            limits.check_rows(path, file.metadata.num_rows)
            written_by_datasets = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
            features = written_by_datasets.get("info", {}).get("features", {})
            return _cells(_arrow_rows(file.iter_batches(_ROWS_AT_ONCE)), path_column, features)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Copy or save it again.") from error


def holds_results(path: Path) -> bool:
    """Whether `embed` wrote this Parquet file."""
    try:
        return RESULTS_MARK in (pyarrow.parquet.read_schema(path).metadata or {})
    except pyarrow.ArrowException:  # reported when it is read
        return False


def read_json_lines(path: Path, path_column: str) -> pd.DataFrame:
    def rows() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(io.StringIO(read_text(path)), 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if not isinstance(record, dict):
                raise InputError(f'Line {number} of {path} is no JSON object. Write one a line: {{"path": "a.wav"}}')
            yield number, record

    return _cells(rows(), path_column, {})


def read_frame(frame: pd.DataFrame, path_column: str) -> pd.DataFrame:
    limits.check_rows("The DataFrame", len(frame))
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        raise InputError(f"The DataFrame repeats a name among its columns {quoted(frame.columns)}. Rename one.")
    numbers = frame.index if frame.index.is_unique and frame.index.dtype.kind == "i" else range(len(frame))
    return _cells(zip(numbers, frame.to_dict("records"), strict=False), path_column, {})


def read_dataset(dataset: Any, path_column: str) -> pd.DataFrame:
    limits.check_rows("The dataset", len(dataset))
    # As Arrow, so that datasets decodes no audio.
    return _cells(
        _arrow_rows(dataset.with_format("arrow").iter(_ROWS_AT_ONCE)), path_column, dataset.features.to_dict()
    )


@cache
def unpacked_folder() -> Path:
    """Where audio that lay inside a table is kept while this process runs."""
    return scratch_folder(unpacked_folder)


def is_unpacked(paths: pd.Series) -> pd.Series:
    return paths.str.startswith(str(unpacked_folder())) if unpacked_folder.cache_info().currsize else paths.isin([])


def _arrow_rows(batches: Iterable[Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    return enumerate(row for batch in batches for row in batch.to_pylist())


def _cells(rows: Iterable[tuple[int, Mapping[str, Any]]], path_column: str, features: dict[str, Any]) -> pd.DataFrame:
    """`features` describes the columns as datasets does. An audio column becomes `path_column`."""
    audio = _audio_column(features, path_column)
    class_names = {name: names for name, feature in features.items() if (names := _class_names(feature))}
    texts = {}
    for number, row in rows:
        cells = {}
        for name, value in row.items():
            named = _named(value, class_names[name]) if name in class_names else value
            cells[str(name).strip()] = cell_text(named)
        holder = audio or (path_column if isinstance(row.get(path_column), dict | bytes) else "audio")
        if holder == audio or isinstance(row.get(holder), dict | bytes):
            cells = {name: text for name, text in cells.items() if name != holder and not same_name(name, path_column)}
            cells[path_column] = _audio_path(row[holder], number)
        texts[number] = cells
    return pd.DataFrame(list(texts.values()), index=pd.Index(list(texts), name="row")).fillna("").astype(str)


def _audio_column(features: dict[str, Any], path_column: str) -> str | None:
    audio = [
        name for name, feature in features.items() if isinstance(feature, dict) and feature.get("_type") == "Audio"
    ]
    named = [name for name in audio if same_name(name, path_column)]
    if len(audio) > 1 and not named:
        raise InputError(f"The columns {quoted(audio)} all hold audio. Choose one with --path-column.")
    return next(iter(named or audio), None)


def _class_names(feature: Any) -> dict[int, str]:
    if isinstance(feature, list):  # the older way to describe a list
        return _class_names(feature[0])
    if feature.get("_type") == "ClassLabel":
        return dict(enumerate(feature["names"]))
    return _class_names(feature["feature"]) if "feature" in feature else {}


def _named(codes: Any, names: dict[int, str]) -> Any:
    """Unlabelled clips have the code -1, and get no name."""
    return [_named(code, names) for code in codes] if isinstance(codes, list) else names.get(codes)


def _audio_path(audio: Any, row: int) -> str:
    if not isinstance(audio, dict):
        audio = {"bytes": audio} if isinstance(audio, bytes) else {"path": audio}
    content, path = audio.get("bytes"), cell_text(audio.get("path"))
    if not content and audio.get("array") is not None:
        if not (rate := audio.get("sampling_rate")):
            raise InputError(f"The audio in row {row} has an array but no sampling_rate. Add it.")
        buffer = io.BytesIO()
        # AU, since a float WAV holds the time of writing, and the file is named by its content.
        soundfile.write(buffer, as_waveform(np.asarray(audio["array"]), rate, rate), int(rate), "FLOAT", format="AU")
        content = buffer.getvalue()
    if not content:
        return path
    if not isinstance(content, bytes):
        raise InputError(f"The audio in row {row} has text in place of bytes. Save the table as Parquet.")
    # The last part alone, so that a table cannot choose where it is written; and kept, for patterns.
    name = PureWindowsPath(path).name.strip(". ") or "clip"
    file = unpacked_folder() / hashlib.sha256(content).hexdigest()[:20] / name
    if not file.exists() or file.stat().st_size != len(content):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    return str(file)
