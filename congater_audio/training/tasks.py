"""What the model is for: its loss and its score, for single labels, tags, or a loss of the user's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..gating.reversal import UNKNOWN, mean_over_known
from .census import balancing_weights

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Metric: TypeAlias = Callable[[Tensor, Tensor], float | Tensor]
ClassWeights: TypeAlias = Literal["balanced"] | Sequence[float] | Tensor | None
Kind: TypeAlias = Literal["single_label", "multi_label", "custom"]


def accuracy(logits: Tensor, targets: Tensor) -> float:
    return (logits.argmax(-1) == targets).double().mean().item()


def recalls(predictions: Tensor, targets: Tensor) -> dict[int, float]:
    """The share of each class's clips that was found, for the classes that occur."""
    totals = torch.bincount(targets)
    hits = torch.bincount(targets[predictions == targets], minlength=len(totals))
    present = totals.nonzero()[:, 0]
    return dict(zip(present.tolist(), (hits[present].double() / totals[present]).tolist(), strict=True))


def mean_recall(predictions: Tensor, targets: Tensor) -> float:
    found = recalls(predictions, targets)
    return sum(found.values()) / len(found) if found else float("nan")


def balanced_accuracy(logits: Tensor, targets: Tensor) -> float:
    return mean_recall(logits.argmax(-1), targets)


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


METRICS: dict[str, tuple[Kind, Metric]] = {
    "accuracy": ("single_label", accuracy),
    "balanced_accuracy": ("single_label", balanced_accuracy),
    "mean_average_precision": ("multi_label", mean_average_precision),
}


@dataclass(frozen=True)
class Task:
    key: str
    kind: Kind
    metric_name: str
    metric: Metric
    custom_loss: Loss | None = None
    class_weights: Tensor | None = None
    """By class for single labels; for tags, the weight of each tag's positive clips."""

    def check_has_loss(self) -> None:
        if self.kind == "custom" and self.custom_loss is None:
            raise InputError(
                f"No built-in loss is known to fit {self.key!r}. Pass loss= beside metric=, "
                "or multi_label= if its rows are classes or tags."
            )

    def targets(self, raw: Tensor) -> Tensor:
        """Class numbers for single labels, even if given one-hot; floats for tags."""
        if self.kind == "single_label":
            return raw.long() if raw.ndim == 1 else torch.where(raw.amax(1) > 0, raw.float().argmax(1), UNKNOWN)
        return raw.float() if self.kind == "multi_label" else raw

    def labelled(self, targets: Tensor) -> Tensor:
        if self.kind == "custom":
            return torch.ones(len(targets), dtype=torch.bool, device=targets.device)
        return targets >= 0 if self.kind == "single_label" else (targets >= 0).any(1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) if self.kind == "single_label" else logits.sigmoid()

    def as_scores(self, targets: Tensor, classes: int) -> Tensor:
        """The scores that a perfect model would give; zeros for an unlabelled clip."""
        if self.kind == "single_label":
            return (targets[:, None] == torch.arange(classes, device=targets.device)).float()
        return targets.clamp(min=0)

    def log_losses(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Each clip's unweighted loss; 0 for an unlabelled one."""
        if self.kind == "custom":
            assert self.custom_loss is not None
            return torch.stack(
                [self.custom_loss(*clip) for clip in zip(logits[:, None], targets[:, None], strict=True)]
            )
        if self.kind == "single_label":
            known = targets.clamp(min=UNKNOWN)
            return F.cross_entropy(logits, known, ignore_index=UNKNOWN, reduction="none", label_smoothing=smoothing)
        return _tag_losses(logits, targets, None)

    def soft_losses(self, logits: Tensor, scores: Tensor) -> Tensor:
        """Each clip's cross-entropy against another model's scores."""
        if self.kind == "single_label":
            return F.cross_entropy(logits, scores, reduction="none")
        return _tag_losses(logits, scores, None)

    def loss(self, logits: Tensor | None, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The batch's loss over its labelled clips."""
        assert logits is not None
        known = self.labelled(targets)
        if self.custom_loss is not None:
            if self.kind == "custom":
                return self.custom_loss(logits, targets)
            return self.custom_loss(logits[known], targets[known]) if known.any() else logits.sum() * 0
        if self.kind == "multi_label":
            return mean_over_known(_tag_losses(logits, targets, self.class_weights), known)
        weights = known if self.class_weights is None else known * self.class_weights[targets.clamp(min=0)]
        return mean_over_known(self.log_losses(logits, targets, smoothing), weights)

    def score(self, logits: Tensor, targets: Tensor) -> float:
        known = self.labelled(targets)
        return float(self.metric(logits[known], targets[known])) if known.any() else float("nan")


def _tag_losses(logits: Tensor, targets: Tensor, positive_weights: Tensor | None) -> Tensor:
    known = targets >= 0
    losses = F.binary_cross_entropy_with_logits(
        logits, targets.clamp(min=0), pos_weight=positive_weights, reduction="none"
    )
    return (losses * known).sum(1) / known.sum(1).clamp(min=1)


def make_task(
    key: str,
    targets: Tensor | None,
    logits: Tensor | None,
    *,
    multi_label: bool | None = None,
    loss: Loss | None = None,
    metric: str | Metric | None = None,
    class_weights: ClassWeights = None,
) -> Task:
    """Work out the task from all `targets` and one batch's `logits`, refusing what could be read two ways."""
    kind = _kind(key, targets, logits, multi_label, is_custom=loss is not None or callable(metric))
    name, score = _metric(kind, metric, loss)
    task = Task(key, kind, name, score, loss)
    if class_weights is None:
        return task
    if loss is not None or targets is None or logits is None:
        raise InputError("class_weights weigh the built-in losses only. Apply them inside your own loss=.")
    weights = _class_weights(task, task.targets(targets), logits.shape[1], class_weights)
    return Task(key, kind, name, score, None, weights.to(logits.device))


def _kind(key: str, targets: Tensor | None, logits: Tensor | None, multi_label: bool | None, is_custom: bool) -> Kind:
    try:
        return _classification_kind(key, targets, logits, multi_label)
    except InputError:
        if is_custom and multi_label is None:
            return "custom"
        raise


def _classification_kind(key: str, targets: Tensor | None, logits: Tensor | None, multi_label: bool | None) -> Kind:
    own = "For any other task, pass loss= and metric=."
    if targets is None or targets.ndim > 2 or (logits is not None and logits.ndim != 2):
        raise InputError(f"{key!r} must hold one class or one row of tags a clip, for logits [batch, classes]. {own}")
    classes = None if logits is None else logits.shape[1]
    if targets.ndim == 1:
        if multi_label or targets.is_floating_point() or classes == 1:
            raise InputError(
                f"{key!r} must hold whole class numbers for two or more logits, or rows of 0 and 1 shaped "
                f"[batch, tags] with multi_label=True. {own}"
            )
        if classes is not None and (largest := int(targets.max())) >= classes:
            raise InputError(f"{key!r} holds class {largest}, but the model has {classes} outputs, counted from 0.")
        return "single_label"
    if classes not in (None, targets.shape[1]) or not ((targets == UNKNOWN) | (targets >= 0) & (targets <= 1)).all():
        raise InputError(f"The rows of {key!r} must hold a 0 or 1 (or -1, unknown) for each of the logits. {own}")
    rows = targets[(targets >= 0).all(1)].float()
    binary = bool(((rows == 0) | (rows == 1)).all())
    one_hot = binary and bool((rows.sum(1) == 1).all())
    if multi_label is None and (one_hot or not binary or targets.shape[1] == 1):
        raise InputError(
            f"The rows of {key!r} could be one class a clip or independent tags. "
            "Say which, with multi_label=False or multi_label=True."
        )
    if multi_label is False and not one_hot:
        raise InputError(f"With multi_label=False each row of {key!r} must hold exactly one 1. {own}")
    return "single_label" if multi_label is False else "multi_label"


def _metric(kind: Kind, metric: str | Metric | None, loss: Loss | None) -> tuple[str, Metric]:
    if callable(metric):
        name = getattr(metric, "__name__", "")
        return name if name.isidentifier() else "score", metric
    if metric is None and kind == "custom" and loss is not None:
        return "task_loss", loss
    fitting = [name for name, (its_kind, _) in METRICS.items() if its_kind == kind]
    if metric is not None and metric not in fitting:
        raise InputError(
            f"The metric {metric!r} does not fit this task. Choose {' or '.join([*fitting, 'a function'])}."
        )
    return metric or fitting[0], METRICS[metric or fitting[0]][1]


def _class_weights(task: Task, targets: Tensor, classes: int, given: ClassWeights) -> Tensor:
    if isinstance(given, str):
        if given != "balanced":
            raise InputError(f'class_weights must be "balanced" or one number a class; got {given!r}.')
        if task.kind == "single_label":
            return balancing_weights(torch.bincount(targets[targets >= 0], minlength=classes))
        return (targets == 0).sum(0).clamp(min=1) / targets.clamp(min=0).sum(0).clamp(min=1)
    weights = torch.as_tensor(given, dtype=torch.float32)
    if weights.shape != (classes,) or not (weights.isfinite() & (weights >= 0)).all():
        raise InputError(f"class_weights must be {classes} numbers, one a class, none negative.")
    return weights
