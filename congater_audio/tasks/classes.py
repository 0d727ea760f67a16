"""One class a clip."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..labels import UNKNOWN, balancing_weights, mean_over_known
from ..measures.scores import mean_recall, recalls
from .base import TASKS, LabelTask, Metric


def accuracy(logits: Tensor, targets: Tensor) -> float:
    return (logits.argmax(-1) == targets).double().mean().item()


def balanced_accuracy(logits: Tensor, targets: Tensor) -> float:
    return mean_recall(logits.argmax(-1), targets)


@TASKS.register("single_label")
class Classification(LabelTask):
    metrics: ClassVar[Mapping[str, Metric]] = {"accuracy": accuracy, "balanced_accuracy": balanced_accuracy}
    per_label_name = "recall"

    def targets(self, raw: Tensor) -> Tensor:
        return raw.long() if raw.ndim == 1 else torch.where(raw.amax(1) > 0, raw.float().argmax(1), UNKNOWN)

    def labelled(self, targets: Tensor) -> Tensor:
        return targets >= 0

    def clip_losses(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        known = targets.clamp(min=UNKNOWN)
        return F.cross_entropy(logits, known, ignore_index=UNKNOWN, reduction="none", label_smoothing=smoothing)

    def _own_loss(self, logits: Tensor, targets: Tensor, known: Tensor, smoothing: float) -> Tensor:
        weights = known if self.class_weights is None else known * self.class_weights[targets.clamp(min=0)]
        return mean_over_known(self.clip_losses(logits, targets, smoothing), weights)

    def scorer(self, logits: Tensor, targets: Tensor) -> Callable[[Tensor], float]:
        if self.metric not in (accuracy, balanced_accuracy):
            return super().scorer(logits, targets)
        guesses = logits.argmax(-1)  # once, since copying thousands of logits a clip for every resample takes minutes

        def score(rows: Tensor) -> float:
            known = targets[rows] >= 0
            guessed, true = guesses[rows][known], targets[rows][known]
            return (guessed == true).double().mean().item() if self.metric is accuracy else mean_recall(guessed, true)

        return score

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def indicators(self, targets: Tensor, labels: int) -> Tensor:
        return (targets[:, None] == torch.arange(labels, device=targets.device)).float()

    def counts(self, targets: Tensor) -> Tensor:
        return torch.bincount(targets[targets >= 0], minlength=self.outputs or 0)

    def balanced_weights(self, targets: Tensor) -> Tensor:
        return balancing_weights(self.counts(targets))

    def per_label(self, logits: Tensor, targets: Tensor) -> dict[int, float]:
        return recalls(logits.argmax(-1), targets)
