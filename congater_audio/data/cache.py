"""Decoded clips kept on disk for as long as their dataset lives."""

import uuid

import numpy as np
import torch
from torch import Tensor

from .scratch import scratch_folder


class ClipCache:
    """One temporary file a clip, so that loader workers fill and share the cache with no lock."""

    def __init__(self) -> None:
        self.folder = scratch_folder(self)

    def get(self, index: int) -> Tensor | None:
        try:
            return torch.from_numpy(np.fromfile(self.folder / str(index), dtype=np.float32))
        except FileNotFoundError:
            return None

    def put(self, index: int, waveform: Tensor) -> None:
        # Renamed into place so that no reader sees half a clip. A cache needs none of atomic_path's slow syncing.
        scratch = self.folder / uuid.uuid4().hex
        scratch.write_bytes(waveform.numpy().tobytes())
        scratch.replace(self.folder / str(index))
