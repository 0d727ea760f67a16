"""Embeddings as a NumPy archive or a Parquet table."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from ..errors import InputError
from ..files import atomic_path
from .listing import ListedClip

SUFFIXES = (".npz", ".parquet")


def check_columns(clips: Sequence[ListedClip], out: Path) -> None:
    if out.suffix.lower() == ".parquet" and any("embeddings" in clip.cells for clip in clips):
        raise InputError("The table already has a column 'embeddings'. Rename it, or write an .npz file.")


def write_embeddings(results: Sequence[tuple[ListedClip, Tensor]], out: Path) -> None:
    clips, embeddings = [clip for clip, _ in results], torch.stack([row for _, row in results]).numpy()
    paths = [clip.path.encode(errors="backslashreplace").decode() for clip in clips]
    with atomic_path(out) as scratch, scratch.open("wb") as file:
        if out.suffix.lower() == ".npz":
            np.savez(file, embeddings=embeddings, path=np.array(paths))
            return
        names = dict.fromkeys(name for clip in clips for name in clip.cells)
        columns = {"path": paths} | {name: [clip.cells.get(name, "") for clip in clips] for name in names}
        pq.write_table(pa.table(columns | {"embeddings": _rows(embeddings)}), file)


def _rows(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
