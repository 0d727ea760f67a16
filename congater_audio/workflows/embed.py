"""Embeddings as a NumPy archive or a Parquet table."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from ..data.listing import ListedClip, Listing
from ..data.records import RESULTS_MARK
from ..data.segments import TIMES
from ..data.text import same_name
from ..errors import InputError
from ..files import atomic_path
from .results import namer_of

SUFFIXES = (".npz", ".parquet")


def check_columns(clips: Sequence[ListedClip], out: Path, *, frames: bool) -> None:
    for name in ("embeddings", "frames") if frames else ("embeddings",):
        if out.suffix.lower() == ".parquet" and any(name in clip.cells for clip in clips):
            raise InputError(f"The table already has a column {name!r}. Rename it, or write an .npz file.")


def write_embeddings(listing: Listing, results: Sequence[tuple[ListedClip, Tensor]], out: Path) -> None:
    """Each result is an embedding, or frames whose mean is the embedding."""
    clips, found = [clip for clip, _ in results], [result for _, result in results]
    arrays: dict[str, Any] = {"embeddings": torch.stack([torch.atleast_2d(one).mean(0) for one in found]).numpy()}
    if found[0].ndim == 2:
        arrays |= {"frames": torch.cat(found).numpy(), "lengths": np.array([len(frames) for frames in found])}
    named = list(map(namer_of(listing), clips))
    keys: dict[str, Any] = {"path": np.array([clip.path.encode(errors="backslashreplace").decode() for clip in clips])}
    keys |= {time: np.array([names[time] for names in named], float) for time in TIMES if time in named[0]}
    with atomic_path(out) as scratch, scratch.open("wb") as file:
        if out.suffix.lower() == ".npz":
            np.savez(file, **keys, **arrays)
            return
        others = dict.fromkeys(name for clip in clips for name in clip.cells)
        columns: dict[str, Any] = {
            name: [clip.cells.get(name, "") for clip in clips]
            for name in others
            if not any(same_name(name, key) for key in keys)
        }
        columns["embeddings"] = _rows(arrays["embeddings"])
        if "frames" in arrays:
            columns["frames"] = pa.LargeListArray.from_arrays([0, *arrays["lengths"].cumsum()], _rows(arrays["frames"]))
        pq.write_table(pa.table(keys | columns, metadata={RESULTS_MARK: b""}), file)


def _rows(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])
