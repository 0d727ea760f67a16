"""The task of giving each clip any number of tags."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..labels import mean_over_known
from .base import TASKS, LabelTask, Metric, Prediction

TAG_THRESHOLD = 0.5
"""A clip has a tag when the tag is more likely there than not."""


def average_precisions(logits: Tensor, targets: Tensor) -> dict[int, float]:
    """Return the average precision of each tag that occurs, over the clips where that tag is known."""
    precisions = {}
    for tag, (scores, truth) in enumerate(zip(logits.T.numpy(), targets.T.numpy(), strict=True)):
        has_tag = truth > TAG_THRESHOLD
        if has_tag.any():
            precisions[tag] = _average_precision(np.sort(scores[has_tag]), np.sort(scores[truth >= 0]))
    return precisions


def _average_precision(positive_scores: np.ndarray, all_scores: np.ndarray) -> float:
    """Compute scikit-learn's figure from sorted scores. Its checks would cost a sweep of 500 tags an hour."""
    # Each positive clip's score serves as a threshold.
    hits = len(positive_scores) - positive_scores.searchsorted(positive_scores)
    retrieved = len(all_scores) - all_scores.searchsorted(positive_scores)
    return float((hits / retrieved).mean())


def mean_average_precision(logits: Tensor, targets: Tensor) -> float:
    """Return the mean of the tags' average precisions, or NaN if no tag occurs."""
    precisions = average_precisions(logits, targets)
    if not precisions:
        return math.nan
    return fmean(precisions.values())


@TASKS.register("multi_label")
class Tagging(LabelTask):
    """Each clip has a row with 1 for a tag that it has, 0 for one that it lacks, and -1 if that is unknown.

    `class_weights` weigh each tag's positive clips.
    """

    metrics: ClassVar[Mapping[str, Metric]] = {"mean_average_precision": mean_average_precision}
    constant_name = "always answering the same tags"
    per_label_name = "average_precision"

    @classmethod
    def classifier_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"multi_label": True}

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        prediction = super().decode(windows, shares, labels)
        ranked = sorted(labels, key=prediction.scores.__getitem__, reverse=True)
        tags = [label for label in ranked if prediction.scores[label] > TAG_THRESHOLD]
        return replace(prediction, tags=tags)

    def targets(self, raw: Tensor) -> Tensor:
        return raw.float()

    def labelled(self, targets: Tensor) -> Tensor:
        return (targets >= 0).any(1)

    def clip_losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        known = targets >= 0
        losses = F.binary_cross_entropy_with_logits(logits, targets.clamp(min=0), pos_weight=weights, reduction="none")
        return (losses * known).sum(1) / known.sum(1).clamp(min=1)

    def _built_in_loss(self, logits: Tensor, targets: Tensor, labelled: Tensor, smoothing: float) -> Tensor:
        return mean_over_known(self.clip_losses(logits, targets, self.class_weights), labelled)

    def constant_logits(self, targets: Tensor) -> Tensor:
        # Half a clip on each side keeps the logit of an absent tag finite.
        positives = self.counts(targets) + 0.5
        negatives = (targets == 0).sum(0) + 0.5
        return (positives / negatives).log()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def indicators(self, targets: Tensor, labels: int) -> Tensor:
        return targets.clamp(min=0)

    def counts(self, targets: Tensor) -> Tensor:
        return (targets > TAG_THRESHOLD).sum(0)

    def balanced_weights(self, targets: Tensor) -> Tensor:
        positives = targets.clamp(min=0).sum(0)
        negatives = (targets == 0).sum(0)
        return negatives.clamp(min=1) / positives.clamp(min=1)

    def per_label(self, logits: Tensor, targets: Tensor) -> dict[int, float]:
        return average_precisions(logits, targets)
