"""A manifest as one model sees it: with the model's front end, its codes for the labels, and its batches."""

import math
import os
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ..backbones.loading import load_backbone
from ..classifier import MAX_WINDOW_SECONDS, AudioClassifier
from ..data.dataset import Vocabulary, clip_loader
from ..data.manifest import Manifest
from ..data.report import name_cells
from ..defaults import SCORED_SPLIT, SEED
from ..hooks.discovery import find_head
from .known_clips import with_known_splits, without_learnt_clips
from .own_model import as_classifier, labels_in
from .reading import Reading, check_clips, read_for_model

UNLEARNT_LABELS_KEY = "unlearnt_labels"
"""Where a run's metadata lists the classes that only its held-out clips had."""

# A batch holds about a minute of audio, which a laptop's memory takes with any of the usual backbones.
_SECONDS_A_BATCH = 64
_SMALLEST_BATCH = 4
_LARGEST_BATCH = 32
_SENTENCES_A_BATCH = 8
# More workers than this only cost memory, since one GPU cannot take their clips any faster.
_MOST_WORKERS = 8
# The length of AudioSet's and DCASE's clips, which most backbones were trained on.
_USUAL_SECONDS = 10.0


@dataclass(frozen=True)
class Corpus:
    """A manifest together with the classifier that its clips go through."""

    classifier: AudioClassifier
    manifest: Manifest
    reading: Reading

    @classmethod
    def read(
        cls,
        model: nn.Module,
        data: Any,
        domains: Sequence[str],
        reading: Reading,
        *,
        optional: Collection[str] = (),
        seed: int | None = None,
    ) -> Self:
        """Read `data` for a model. The arguments are those of `read_for_model`."""
        manifest = read_for_model(model, data, domains, reading, optional=optional, seed=seed)
        if manifest.split_was_made and not isinstance(data, Manifest):
            manifest = with_known_splits(manifest, model)
        classifier = as_classifier(model, manifest, reading.feature_extractor)
        manifest = without_labels(manifest, classifier.metadata.get(UNLEARNT_LABELS_KEY, ()))
        return cls(classifier, manifest, reading)

    @classmethod
    def of_backbone(cls, name: str, manifest: Manifest, reading: Reading, revision: str | None = None) -> Self:
        """Load a backbone as it is: with its own head if that knows the manifest's labels, and otherwise with none."""
        seconds = check_clips(manifest)
        torch.manual_seed(SEED)
        task: dict[str, Any] = {"multi_label": manifest.multi_label, "regression": manifest.regression}
        transcribes = manifest.text_column is not None
        backbone = load_backbone(name, labels_in(manifest) or None, revision=revision, ctc=transcribes, **task)
        if backbone.head_is_trained:
            classifier = AudioClassifier(
                backbone.frontend, backbone.model, backbone.labels, alphabet=backbone.alphabet, **task
            )
        else:
            head_path = find_head(backbone.model, None) or ""
            backbone.model.set_submodule(head_path, nn.Identity())  # a new head's guesses would mean nothing
            classifier = AudioClassifier(backbone.frontend, backbone.model, [], window_seconds=usual_seconds(seconds))
        return cls(classifier, manifest, reading)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The names behind the codes in the batches."""
        return Vocabulary.of(self.manifest, self.classifier.labels or labels_in(self.manifest))

    @property
    def names(self) -> dict[str, Sequence[str]]:
        """The same names by the batches' keys, as `sweep` and `audit` take them."""
        return {"label": self.vocabulary.labels, **self.vocabulary.domains}

    def held_out(self, split: str | None) -> Manifest:
        """Select a split to score, without the clips that the model has learnt from.

        By default that is `test`, or `valid` for data that consists of that split alone.
        """
        if split is None:
            split = "valid" if self.manifest.splits == ("valid",) else SCORED_SPLIT
        return without_learnt_clips(self.manifest.select(split), self.classifier)

    def loader(self, rows: Manifest, **options: Any) -> DataLoader[dict[str, Tensor]]:
        """Give these rows of the manifest as batches, in their order. `options` are those of `clip_loader`."""
        return self._loader(rows, self._window_seconds, **options)

    def training_loader(self, seconds: pd.Series) -> DataLoader[dict[str, Tensor]]:
        """Give the `train` split as shuffled batches. `seconds` holds each clip's length."""
        longest = float(seconds.max()) + 0.01  # resampling may add a sample or two
        train = self.manifest.select("train")
        return self._loader(train, min(self._window_seconds, longest), shuffle=True, cache=True)

    @property
    def _window_seconds(self) -> float:
        return self.classifier.window_samples / self.classifier.sample_rate

    def _loader(self, rows: Manifest, seconds: float, **options: Any) -> DataLoader[dict[str, Tensor]]:
        batch_size = max(_SMALLEST_BATCH, min(_LARGEST_BATCH, round(_SECONDS_A_BATCH / seconds)))
        if rows.text_column is not None:  # a cropped clip would no longer say what its transcript says
            seconds = MAX_WINDOW_SECONDS
            batch_size = _SENTENCES_A_BATCH
        if self.classifier.window_seconds is None:  # the model's own feature extractor keeps a clip's beginning
            options["crop"] = "start"
        return clip_loader(
            rows,
            self.vocabulary,
            self.classifier.sample_rate,
            seconds=seconds,
            batch_size=self.reading.batch_size or batch_size,
            workers=_worker_count(self.reading.workers),
            **options,
        )


def with_unknown_domains(manifest: Manifest, domains: Sequence[str]) -> Manifest:
    """Give each of these domains an unknown value in every row."""
    table = manifest.table.assign(**dict.fromkeys(domains, ""))
    all_domains = dict.fromkeys([*manifest.domains, *domains])
    return replace(manifest, table=table, domains=tuple(all_domains))


def task_keywords(manifest: Manifest) -> dict[str, Any]:
    """Say what the manifest's labels are, in the keywords of `sweep`, `audit` and `tune_omega`."""
    if not manifest.has_targets:
        return {"target": None}
    if manifest.regression:
        return {"target": "label", "task": "regression"}
    return {"target": "label", "multi_label": manifest.multi_label}


def without_labels(manifest: Manifest, labels: Collection[str]) -> Manifest:
    """Make the clips of these classes unlabelled. They cannot be scored, but they still show what is removed."""
    cells = manifest.table["label"]
    is_affected = cells.isin(labels)
    if not is_affected.any():
        return manifest
    warnings.warn(
        f"No train row has the label {name_cells(cells[is_affected])}, so those clips count as unlabelled.",
        stacklevel=2,
    )
    return replace(manifest, table=manifest.table.assign(label=cells.mask(is_affected, "")))


def usual_seconds(seconds: pd.Series) -> float:
    """Choose how much of a clip a backbone reads when nobody says: the longest clip, up to ten seconds."""
    longest = math.ceil(100 * seconds.max()) / 100
    return min(_USUAL_SECONDS, longest)


def _worker_count(asked: int | None) -> int:
    if asked is not None:
        return asked
    if not torch.cuda.is_available():
        return 0  # workers would only take cores from the model
    return min(_MOST_WORKERS, (os.cpu_count() or 1) // 2)
