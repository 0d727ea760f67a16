"""A manifest as a run sees it: read with the run's options, split as in training, and loaded in batches."""

import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..classifier import AudioClassifier
from ..data.dataset import Vocabulary, clip_loader
from ..data.manifest import Manifest, read_manifest
from ..data.table import read_table, write_table
from ..files import StrPath

SPLIT_FILE = "split.csv"
_SECONDS_A_BATCH = 64
_MOST_WORKERS = 8


@dataclass(frozen=True)
class Columns:
    """Which of a manifest's columns mean what. A run stores these, so later commands need not be told again."""

    label: str | None = "label"
    group: str | None = None
    path: str = "path"
    split: str = "split"

    @classmethod
    def of(cls, classifier: AudioClassifier, **changes: str | None) -> "Columns":
        """The run's columns. A change of None keeps one; an empty text drops the label or the group."""
        stored = {"label": "label" if classifier.labels else None} | classifier.metadata.get("columns", {})
        changed = {name: value or None for name, value in changes.items() if value is not None}
        return cls(**{name: value for name, value in (stored | changed).items() if name in asdict(cls())})

    def read(self, path: StrPath, domains: tuple[str, ...], *, multi_label: bool | None, seed: int = 0) -> Manifest:
        return read_manifest(
            path,
            domains,
            label=self.label,
            group=self.group,
            path_column=self.path or "path",
            split_column=self.split or "split",
            multi_label=multi_label,
            seed=seed,
        )


def _relative_paths(manifest: Manifest, manifest_path: StrPath) -> pd.Series:
    """Paths that stay the same when the corpus is moved."""
    folder = f"{Path(manifest_path).expanduser().parent.resolve()}{os.sep}"
    return manifest.table["path"].str.removeprefix(folder).str.replace(os.sep, "/")


def save_split(manifest: Manifest, manifest_path: StrPath, run: Path) -> None:
    table = pd.DataFrame({"path": _relative_paths(manifest, manifest_path), "split": manifest.table["split"]})
    write_table(run / SPLIT_FILE, table)


def with_stored_split(manifest: Manifest, manifest_path: StrPath, run: StrPath) -> Manifest:
    """A manifest without splits gets those that the run made. Clips that the run never met count as `test`."""
    if not manifest.split_was_made:
        return manifest
    stored = {}
    if Path(run, SPLIT_FILE).is_file():
        cells, _ = read_table(Path(run, SPLIT_FILE), ["path", "split"])
        stored = dict(zip(cells["path"], cells["split"], strict=True))
    splits = _relative_paths(manifest, manifest_path).map(lambda path: stored.get(path, "test"))
    return replace(manifest, table=manifest.table.assign(split=splits))


def loader_for(
    classifier: AudioClassifier,
    manifest: Manifest,
    vocabulary: Vocabulary,
    *,
    seconds: float | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    **options: Any,
) -> DataLoader[dict[str, Tensor]]:
    seconds = seconds or classifier.window_samples / classifier.sample_rate
    if workers is None:  # on a CPU, workers would only take cores from the model
        workers = min(_MOST_WORKERS, (os.cpu_count() or 1) // 2) if torch.cuda.is_available() else 0
    return clip_loader(
        manifest,
        vocabulary,
        classifier.sample_rate,
        seconds=seconds,
        batch_size=batch_size or max(4, min(32, round(_SECONDS_A_BATCH / seconds))),
        workers=workers,
        **options,
    )
