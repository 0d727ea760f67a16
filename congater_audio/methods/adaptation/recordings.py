"""Adapting an `AudioClassifier` from audio files."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...data.audio import iter_windows
from ...data.dataset import collate_clips
from ...data.folders import find_audio
from ...data.manifest import Manifest, read_manifest
from ...defaults import PATH_COLUMN, SPLIT_COLUMN
from ...errors import InputError
from ...files import StrPath
from .adapting import add_dial, check_name, spectra_of
from .response import Reference
from .spectra import MOST_CLIPS, Spectra

_MOST_NEW_CLIPS = 512
_BATCH_SECONDS = 32


@dataclass(frozen=True)
class _Windows:
    """Batches of about `most` windows in all, from files spread over `paths`."""

    classifier: Any
    paths: Sequence[StrPath]
    most: int

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        rate, samples = self.classifier.sample_rate, self.classifier.window_samples
        paths = self.paths[:: math.ceil(len(self.paths) / self.most)]
        files = (itertools.islice(iter_windows(path, rate, samples), self.most // len(paths)) for path in paths)
        # A file's last scrap says little about its spectrum.
        windows = (one for file in files for number, one in enumerate(file) if not number or 2 * len(one) >= samples)
        while batch := list(itertools.islice(windows, max(1, _BATCH_SECONDS * rate // samples))):
            yield collate_clips([{"waveforms": window, "lengths": torch.tensor(len(window))} for window in batch])


def spectra_of_files(classifier: Any, paths: Sequence[StrPath], most: int = _MOST_NEW_CLIPS) -> Spectra:
    if not paths:
        raise InputError("No audio file was named. Give the new recorder's clips, or their folder.")
    return spectra_of(classifier, _Windows(classifier, paths, most))


def reference_of(classifier: Any, train: Any = None) -> Reference:
    if train is not None:
        if not isinstance(train, Manifest):
            stored = classifier.metadata.get("columns", {})
            names = {"path_column": stored.get("path", PATH_COLUMN), "split_column": stored.get("split", SPLIT_COLUMN)}
            train = read_manifest(train, label=None, seed=None, **names)
        rows = train.select("train") if "train" in train.splits else train
        return Reference.of(spectra_of_files(classifier, rows.table["path"].tolist(), MOST_CLIPS))
    if classifier.training_spectra is None:
        raise InputError(
            "This run keeps no statistics of its training data, as those of version 0.1 do not. Name its table or "
            "folder with --train (in Python, train=)."
        )
    return Reference.from_stored(classifier.training_spectra)


def adapt_to_files(classifier: Any, paths: Any, name: str, train: Any) -> None:
    check_name(classifier, name)
    files = find_audio(paths)
    reference = reference_of(classifier, train)
    add_dial(classifier, name, spectra_of_files(classifier, files), reference)
    classifier.training_spectra = vars(reference)
