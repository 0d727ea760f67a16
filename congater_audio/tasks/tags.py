"""Any number of tags a clip. `class_weights` weigh each tag's positive clips."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..labels import mean_over_known
from .base import TASKS, LabelTask, Metric, Prediction

TAG_THRESHOLD = 0.5


def average_precisions(logits: Tensor, targets: Tensor) -> dict[int, float]:
    """For each tag that occurs, over the clips where it is known."""
    return {
        tag: _average_precision(np.sort(scores[truth > 0.5]), np.sort(scores[truth >= 0]))
        for tag, (scores, truth) in enumerate(zip(logits.T.numpy(), targets.T.numpy(), strict=True))
        if (truth > 0.5).any()
    }


def _average_precision(positives: np.ndarray, known: np.ndarray) -> float:
    """scikit-learn's figure from sorted scores. Its checks of each call would cost a sweep of 500 tags an hour."""
    hits, taken = (len(scores) - scores.searchsorted(positives) for scores in (positives, known))
    return float((hits / taken).mean())


def mean_average_precision(logits: Tensor, targets: Tensor) -> float:
    found = average_precisions(logits, targets)
    return sum(found.values()) / len(found) if found else float("nan")


@TASKS.register("multi_label")
class Tagging(LabelTask):
    metrics: ClassVar[Mapping[str, Metric]] = {"mean_average_precision": mean_average_precision}
    per_label_name = "average_precision"

    @classmethod
    def classifier_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"multi_label": True}

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        found = super().decode(windows, shares, labels)
        ranked = sorted(labels, key=found.scores.__getitem__, reverse=True)
        return replace(found, tags=[label for label in ranked if found.scores[label] > TAG_THRESHOLD])

    def targets(self, raw: Tensor) -> Tensor:
        return raw.float()

    def labelled(self, targets: Tensor) -> Tensor:
        return (targets >= 0).any(1)

    def clip_losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
        known = targets >= 0
        losses = F.binary_cross_entropy_with_logits(logits, targets.clamp(min=0), pos_weight=weights, reduction="none")
        return (losses * known).sum(1) / known.sum(1).clamp(min=1)

    def _own_loss(self, logits: Tensor, targets: Tensor, known: Tensor, smoothing: float) -> Tensor:
        return mean_over_known(self.clip_losses(logits, targets, self.class_weights), known)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def indicators(self, targets: Tensor, labels: int) -> Tensor:
        return targets.clamp(min=0)

    def counts(self, targets: Tensor) -> Tensor:
        return (targets > 0.5).sum(0)

    def balanced_weights(self, targets: Tensor) -> Tensor:
        return (targets == 0).sum(0).clamp(min=1) / targets.clamp(min=0).sum(0).clamp(min=1)

    def per_label(self, logits: Tensor, targets: Tensor) -> dict[int, float]:
        return average_precisions(logits, targets)
