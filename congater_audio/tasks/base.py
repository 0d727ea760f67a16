"""The base class of all tasks, and the prediction that a task makes for one recording."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor

from ..errors import InputError
from ..labels import mean_over_known
from ..measures.intervals import Statistic
from ..registry import Registry

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
"""Takes a batch's logits and targets, and returns their loss."""
Metric: TypeAlias = Callable[[Tensor, Tensor], float | Tensor]
"""Takes the logits and targets of many clips, and returns their score."""


@dataclass(frozen=True)
class Prediction:
    """A model's answer for one recording."""

    label: str
    """The label with the highest score. For a regression it is the name of the number."""
    scores: dict[str, float]
    """The score of every label."""
    tags: list[str]
    """For a multi-label task, the labels that score over 0.5, best first."""
    text: str | None = None
    """The transcript. It is all that a speech recogniser gives."""
    value: float | None = None
    """The number that a regression predicts."""
    recorder: str | None = None
    """The adapted recorder that the clip is taken for, or None for any other."""


def _unscored(logits: Tensor, targets: Tensor) -> float:
    return math.nan


@dataclass(frozen=True)
class Task:
    """A kind of target, with its loss and its metric.

    A new task gives `metrics` and `clip_losses`. To serve in an `AudioClassifier`, it must also
    decode its logits and say what a run stores of it.
    """

    kind: ClassVar[str]
    metrics: ClassVar[Mapping[str, Metric]] = {}
    """The metrics that a user can choose by name. The first is the default."""
    constant_name: ClassVar[str] = "a constant answer"
    """What reports call the answer of `constant_logits`."""

    key: str = ""
    """The key of the targets in a batch."""
    outputs: int | None = None
    """The number of logits, or None for a model without a head."""
    metric_name: str = ""
    metric: Metric = _unscored
    custom_loss: Loss | None = None
    class_weights: Tensor | None = None
    device: torch.device | None = None
    """Where the user's loss runs, since it may hold tensors there."""

    @property
    def is_predicted(self) -> bool:
        """Whether there are both targets and a head."""
        return self.outputs is not None

    @property
    def higher_is_better(self) -> bool:
        """Whether a higher score is a better one."""
        return self.metric is not self.custom_loss

    def for_targets(self, key: str, targets: Tensor | None, metric: str | Metric | None) -> Self:
        """Return this task, ready for a loader that has `targets` under `key`."""
        if callable(metric):
            name = getattr(metric, "__name__", "")
            if not name.isidentifier():  # a lambda or a partial
                name = "score"
            return replace(self, key=key, metric_name=name, metric=metric)
        if metric is None and not self.metrics and self.custom_loss is not None:
            return replace(self, key=key, metric_name="task_loss", metric=self.custom_loss)
        name = metric or next(iter(self.metrics), "")
        if name not in self.metrics:
            choices = " or ".join([*self.metrics, "a function"])
            raise InputError(f"The metric {metric!r} does not fit this task. Choose {choices}.")
        return replace(self, key=key, metric_name=name, metric=self.metrics[name])

    def stored(self) -> dict[str, Any]:
        """Return the task's own entries of run.json, beside `task` and `labels`."""
        return {}

    @classmethod
    def classifier_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Read from run.json the keywords that give an `AudioClassifier` this task."""
        return {}

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        """Turn the logits of a recording's windows into one prediction.

        `shares` holds each window's share of the recording's length.
        """
        raise InputError("This model has no labels to predict. Call it on waveforms to get their embeddings.")

    def joined(self, logits: Sequence[Tensor]) -> Tensor:
        """Join several batches' logits into one batch."""
        return torch.cat(list(logits))

    def check_has_loss(self) -> None:
        """Refuse a task that can be scored but not trained."""

    def targets(self, raw: Tensor) -> Tensor:
        """Bring a batch's targets into the form that the other methods take."""
        return raw

    def labelled(self, targets: Tensor) -> Tensor:
        """Return a mask of the clips that have a label."""
        return torch.ones(len(targets), dtype=torch.bool, device=targets.device)

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each clip's unweighted loss. It is 0 for a clip without a label."""
        raise NotImplementedError

    def loss(self, logits: Tensor | None, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """Return the batch's loss over its labelled clips."""
        assert logits is not None
        labelled = self.labelled(targets)
        if self.custom_loss is None:
            return self._built_in_loss(logits, targets, labelled, smoothing)
        if not labelled.any():
            return logits.sum() * 0  # a zero that can still be differentiated
        return self.custom_loss(logits[labelled], targets[labelled])

    def _built_in_loss(self, logits: Tensor, targets: Tensor, labelled: Tensor, smoothing: float) -> Tensor:
        return mean_over_known(self.clip_losses(logits, targets), labelled)

    def error(self, logits: Tensor, targets: Tensor) -> tuple[str, float]:
        """Return the name and the value of the figure that a gate on frames must not raise."""
        return "task's loss", self.loss(logits, targets).item()

    def score(self, logits: Tensor, targets: Tensor) -> float:
        """Return the metric over the labelled clips, or NaN if there are none."""
        labelled = self.labelled(targets)
        if not labelled.any():
            return math.nan
        logits = logits[labelled]
        targets = targets[labelled]
        if self.metric is self.custom_loss:
            logits = logits.to(self.device)
            targets = targets.to(self.device)
        return float(self.metric(logits, targets))

    def scorer(self, logits: Tensor, targets: Tensor) -> Statistic:
        """Return a function that scores any choice of these clips, as a bootstrap needs."""
        return lambda rows: self.score(logits[rows], targets[rows])

    def constant_logits(self, targets: Tensor) -> Tensor | None:
        """Return the best row of logits to give every one of these clips, if the task has one."""
        return None

    def constant_score(self, targets: Tensor) -> float:
        """Return what a head that ignores the audio can score here, or NaN if that is not known."""
        logits = self.constant_logits(targets)
        if logits is None:
            return math.nan
        return self.score(logits.expand(len(targets), -1), targets)


class LabelTask(Task):
    """A task whose logits each stand for one label."""

    per_label_name: ClassVar[str]
    """The name of the figure that `per_label` gives."""

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        by_window = self.probabilities(torch.stack(list(windows)))
        probabilities = shares @ by_window
        scores = dict(zip(labels, probabilities.tolist(), strict=True))
        best_label = max(scores, key=scores.__getitem__)
        return Prediction(best_label, scores, tags=[])

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return each label's probability."""
        raise NotImplementedError

    def indicators(self, targets: Tensor, labels: int) -> Tensor:
        """Return the probabilities that a perfect model would give. An unlabelled clip gets zeros."""
        raise NotImplementedError

    def counts(self, targets: Tensor) -> Tensor:
        """Count the clips of each label."""
        raise NotImplementedError

    def balanced_weights(self, targets: Tensor) -> Tensor:
        """Return the class weights under which a rare label counts as much as a common one."""
        raise NotImplementedError

    def per_label(self, logits: Tensor, targets: Tensor) -> dict[int, float]:
        """Score each label that occurs on its own."""
        raise NotImplementedError


TASKS = Registry[Task]("task")
