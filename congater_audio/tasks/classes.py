"""The task of giving each clip one class."""

from collections.abc import Mapping
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..labels import UNKNOWN, balancing_weights, mean_over_known
from ..measures.intervals import Statistic
from ..measures.scores import mean_recall, recalls
from .base import TASKS, LabelTask, Metric

# Two classes reach this at 70 to 30. Below it, plain accuracy is the figure that people expect.
_NOTABLE_SKEW = 0.2


def accuracy(logits: Tensor, targets: Tensor) -> float:
    """Return the share of clips whose class has the highest logit."""
    return (logits.argmax(-1) == targets).double().mean().item()


def balanced_accuracy(logits: Tensor, targets: Tensor) -> float:
    """Return the accuracy with every class counted equally, however many clips it has."""
    return mean_recall(logits.argmax(-1), targets)


def is_skewed(classes: Tensor) -> bool:
    """Say whether some classes are so much commoner than others that plain accuracy would mislead.

    The skew is the share of the clips that would have to change class to make all classes equal.
    It is also the most by which plain and balanced accuracy can differ.
    """
    _, counts = classes[classes >= 0].unique(return_counts=True)
    if len(counts) < 2:
        return False
    surplus = (counts - counts.double().mean()).clamp(min=0)
    skew = surplus.sum() / counts.sum()
    return skew.item() >= _NOTABLE_SKEW


@TASKS.register("single_label")
class Classification(LabelTask):
    """Each clip has one class. Skewed classes are scored by balanced accuracy unless a metric is named."""

    metrics: ClassVar[Mapping[str, Metric]] = {"accuracy": accuracy, "balanced_accuracy": balanced_accuracy}
    constant_name = "always answering the commonest class"
    per_label_name = "recall"

    def for_targets(self, key: str, targets: Tensor | None, metric: str | Metric | None) -> Self:
        if metric is None and targets is not None and is_skewed(self.targets(targets)):
            metric = "balanced_accuracy"
        return super().for_targets(key, targets, metric)

    def targets(self, raw: Tensor) -> Tensor:
        if raw.ndim == 1:
            return raw.long()
        has_class = raw.amax(1) > 0  # the rows are one-hot
        return torch.where(has_class, raw.float().argmax(1), UNKNOWN)

    def labelled(self, targets: Tensor) -> Tensor:
        return targets >= 0

    def clip_losses(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        classes = targets.clamp(min=UNKNOWN)  # any negative class is unknown, such as transformers' -100
        return F.cross_entropy(logits, classes, ignore_index=UNKNOWN, reduction="none", label_smoothing=smoothing)

    def _built_in_loss(self, logits: Tensor, targets: Tensor, labelled: Tensor, smoothing: float) -> Tensor:
        weights = labelled
        if self.class_weights is not None:
            weights = labelled * self.class_weights[targets.clamp(min=0)]
        return mean_over_known(self.clip_losses(logits, targets, smoothing), weights)

    def scorer(self, logits: Tensor, targets: Tensor) -> Statistic:
        if self.metric not in (accuracy, balanced_accuracy):
            return super().scorer(logits, targets)
        # Done once, since copying thousands of logits a clip for every resample takes minutes.
        all_guesses = logits.argmax(-1)

        def score(rows: Tensor) -> float:
            labelled = targets[rows] >= 0
            guesses = all_guesses[rows][labelled]
            classes = targets[rows][labelled]
            if self.metric is balanced_accuracy:
                return mean_recall(guesses, classes)
            return (guesses == classes).double().mean().item()

        return score

    def constant_logits(self, targets: Tensor) -> Tensor:
        counts = self.counts(targets) + 0.5  # keeps the logit of an absent class finite
        return (counts / counts.sum()).log()

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def indicators(self, targets: Tensor, labels: int) -> Tensor:
        classes = torch.arange(labels, device=targets.device)
        return (targets[:, None] == classes).float()

    def counts(self, targets: Tensor) -> Tensor:
        return torch.bincount(targets[targets >= 0], minlength=self.outputs or 0)

    def balanced_weights(self, targets: Tensor) -> Tensor:
        return balancing_weights(self.counts(targets))

    def per_label(self, logits: Tensor, targets: Tensor) -> dict[int, float]:
        return recalls(logits.argmax(-1), targets)
