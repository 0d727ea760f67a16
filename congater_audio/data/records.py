"""Tables whose cells have types (Parquet, JSON Lines, pandas, datasets) as text cells, with their audio as files."""

import atexit
import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet
import soundfile

from ..errors import InputError
from . import limits
from .audio import as_channels
from .report import quoted
from .table import cell_text, read_text
from .text import same_name

RESULTS_MARK = b"congater-audio results"
"""The key in a Parquet file's metadata that tells the results of `embed` from a shard of a dataset."""

_ROWS_AT_ONCE = 64  # a row may hold a whole recording
_UNPACKED_PREFIX = "congater-audio-unpacked-"

NumberedRows: TypeAlias = Iterable[tuple[int, Mapping[str, Any]]]


def read_parquet(path: Path, path_column: str) -> pd.DataFrame:
    """Read a Parquet file, a few rows at a time. Its rows are numbered from 0."""
    try:
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            limits.check_rows(path, file.metadata.num_rows)
            metadata = file.schema_arrow.metadata or {}
            written_by_datasets = json.loads(metadata.get(b"huggingface", "{}"))
            features = written_by_datasets.get("info", {}).get("features", {})
            rows = _arrow_rows(file.iter_batches(_ROWS_AT_ONCE))
            return _text_cells(enumerate(rows), path_column, features)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} cannot be read as Parquet ({error}). Copy or save it again.") from error


def holds_results(path: Path) -> bool:
    """Tell whether `embed` wrote this Parquet file."""
    try:
        metadata = pyarrow.parquet.read_schema(path).metadata or {}
    except pyarrow.ArrowException:  # this is reported when the file is read
        return False
    return RESULTS_MARK in metadata


def read_json_lines(path: Path, path_column: str) -> pd.DataFrame:
    """Read a file with one JSON object a line. Its rows are numbered by their lines."""
    return _text_cells(_json_rows(path), path_column, {})


def read_frame(frame: pd.DataFrame, path_column: str) -> pd.DataFrame:
    """Read a DataFrame. A named index counts as a column, and one of different integers numbers the rows."""
    limits.check_rows("The DataFrame", len(frame))
    if any(name is not None and name not in frame for name in frame.index.names):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        raise InputError(f"The DataFrame repeats a name among its columns {quoted(frame.columns)}. Rename one.")
    if not frame.index.is_unique or frame.index.dtype.kind != "i":
        frame = frame.reset_index(drop=True)
    rows = zip(frame.index, frame.to_dict("records"), strict=False)
    return _text_cells(rows, path_column, {})


def read_dataset(dataset: Any, path_column: str) -> pd.DataFrame:
    """Read a `datasets.Dataset`. Its rows are numbered from 0."""
    limits.check_rows("The dataset", len(dataset))
    batches = dataset.with_format("arrow").iter(_ROWS_AT_ONCE)  # as Arrow, so that datasets decodes no audio
    return _text_cells(enumerate(_arrow_rows(batches)), path_column, dataset.features.to_dict())


def as_table(rows: Mapping[int, Mapping[str, str]]) -> pd.DataFrame:
    """Make a table of numbered rows of text. A cell that a row lacks is empty."""
    table = pd.DataFrame(list(rows.values()), index=pd.Index(list(rows), name="row"))
    return table.fillna("").astype(str)


def is_unpacked(paths: pd.Series) -> pd.Series:
    """Tell for each path whether its audio lay inside a table, and so is gone when the process ends."""
    return paths.str.contains(os.sep + _UNPACKED_PREFIX, regex=False)


def shown_paths(paths: pd.Series) -> pd.Series:
    """Return the paths as the user knows them. Of unpacked audio, that is only the file's name."""
    unpacked = is_unpacked(paths)
    return paths.mask(unpacked, paths[unpacked].map(os.path.basename))


def _json_rows(path: Path) -> NumberedRows:
    for number, line in enumerate(io.StringIO(read_text(path)), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError:
            row = None
        if not isinstance(row, dict):
            raise InputError(f'Line {number} of {path} is no JSON object. Write one a line: {{"path": "a.wav"}}')
        yield number, row


def _arrow_rows(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Yield Python values, but keep the type of audio samples: it is all that tells the full scale of integers."""
    for batch in batches:
        sample_types = _sample_types(batch.schema)
        for row in batch.to_pylist():
            for name, sample_type in sample_types.items():
                audio = row[name]
                if audio is not None and audio["array"] is not None:
                    audio["array"] = np.asarray(audio["array"], sample_type)
            yield row


def _sample_types(schema: pyarrow.Schema) -> dict[str, Any]:
    """Give each column that holds an `array` of integers the NumPy type of those."""
    sample_types = {}
    for column in schema:
        if not pyarrow.types.is_struct(column.type) or column.type.get_field_index("array") < 0:
            continue
        element = column.type.field("array").type
        while hasattr(element, "value_type"):  # channels are lists of lists
            element = element.value_type
        if pyarrow.types.is_integer(element):
            sample_types[column.name] = element.to_pandas_dtype()
    return sample_types


def _text_cells(rows: NumberedRows, path_column: str, features: Mapping[str, Any]) -> pd.DataFrame:
    """Turn typed rows into text. `features` describes the columns as datasets does. Audio becomes `path_column`."""
    declared_audio = _declared_audio_column(features, path_column)
    class_names = {name: _class_names(feature) for name, feature in features.items()}
    text_rows = {}
    for number, row in rows:
        audio_column = declared_audio or _audio_column_of(row, path_column)
        cells = {}
        for name, value in row.items():
            if audio_column and (name == audio_column or same_name(str(name), path_column)):
                continue
            if class_names.get(name):
                value = _named(value, class_names[name])
            cells[str(name).strip()] = cell_text(value)
        if audio_column:
            cells[path_column] = _audio_path(row[audio_column], number)
        text_rows[number] = cells
    return as_table(text_rows)


def _declared_audio_column(features: Mapping[str, Any], path_column: str) -> str | None:
    """Find the column with the `Audio` feature. Of several, `path_column` must name one."""
    names = [
        name for name, feature in features.items() if isinstance(feature, dict) and feature.get("_type") == "Audio"
    ]
    for name in names:
        if len(names) == 1 or same_name(name, path_column):
            return name
    if names:
        raise InputError(f"The columns {quoted(names)} all hold audio. Choose one with path_column=.")
    return None


def _audio_column_of(row: Mapping[str, Any], path_column: str) -> str | None:
    """Find the cell that holds audio and not just a path, in a table that does not describe its columns."""
    for name in (path_column, "audio"):
        if isinstance(row.get(name), dict | bytes):
            return name
    return None


def _class_names(feature: Any) -> dict[int, str]:
    """Give the name behind each code of a `ClassLabel`, or of a list of them. Other features have none."""
    if isinstance(feature, list):  # the older way to describe a list
        return _class_names(feature[0])
    if feature.get("_type") == "ClassLabel":
        return dict(enumerate(feature["names"]))
    if "feature" in feature:
        return _class_names(feature["feature"])
    return {}


def _named(codes: Any, names: Mapping[int, str]) -> Any:
    if isinstance(codes, list):
        return [_named(code, names) for code in codes]
    return names.get(codes)  # an unlabelled clip has the code −1, and gets no name


def _audio_path(audio: Any, row: int) -> str:
    """Return the path of a cell's audio, which is unpacked first if it lies inside the table."""
    if isinstance(audio, bytes):
        audio = {"bytes": audio}
    elif not isinstance(audio, dict):
        audio = {"path": audio}
    path = cell_text(audio.get("path"))
    content = audio.get("bytes")
    if not content and audio.get("array") is not None:
        content = _encoded(audio, row)
    if not content:
        return path
    if not isinstance(content, bytes):
        raise InputError(f"The audio in row {row} has text in place of bytes. Save the table as Parquet.")

    # Patterns need the file's name. Its folders are dropped, so that a table cannot choose where it is written.
    name = PureWindowsPath(path).name.strip(". ") or "clip"
    file = _unpacked_folder() / hashlib.sha256(content).hexdigest()[:20] / name
    if not file.exists() or file.stat().st_size != len(content):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    return str(file)


def _encoded(audio: Mapping[str, Any], row: int) -> bytes:
    """Turn an `array` with its `sampling_rate` into the bytes of an audio file."""
    rate = audio.get("sampling_rate")
    if not rate or rate < 1:
        raise InputError(f"The audio in row {row} has an array but no sampling_rate. Add it.")
    channels = as_channels(audio["array"])
    buffer = io.BytesIO()
    # AU and not WAV, since a float WAV holds the time of writing, and the file is named by its content.
    soundfile.write(buffer, channels.T, int(rate), "FLOAT", format="AU")
    return buffer.getvalue()


@cache
def _unpacked_folder() -> Path:
    """Make the folder that holds unpacked audio until the process ends."""
    folder = Path(tempfile.mkdtemp(prefix=_UNPACKED_PREFIX)).resolve()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
