"""What every task is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self, TypeAlias

import torch
from torch import Tensor

from ..errors import InputError
from ..labels import mean_over_known
from ..registry import Registry

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Metric: TypeAlias = Callable[[Tensor, Tensor], float | Tensor]


@dataclass(frozen=True)
class Prediction:
    """The best label, every label's score, and for a multi-label task the labels that score over 0.5, best first.

    A speech recogniser gives only `text`. A regression gives `value`, and the name of that number as `label`.
    """

    label: str
    scores: dict[str, float]
    tags: list[str]
    text: str | None = None
    value: float | None = None
    recorder: str | None = None
    """The adapted recorder that the clip is taken for, or None for any other."""


def _unscored(logits: Tensor, targets: Tensor) -> float:
    return float("nan")


@dataclass(frozen=True)
class Task:
    """A new task gives `metrics`, whose first is the default, and `clip_losses`.

    One that an `AudioClassifier` can have also decodes its logits, and says what a run stores of it.
    """

    kind: ClassVar[str]
    metrics: ClassVar[Mapping[str, Metric]] = {}

    key: str = ""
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
        return self.metric is not self.custom_loss

    def for_targets(self, key: str, targets: Tensor | None, metric: str | Metric | None) -> Self:
        """This task, ready to be trained and scored on a loader that has `targets` under `key`."""
        if callable(metric):
            name = getattr(metric, "__name__", "")
            return replace(self, key=key, metric_name=name if name.isidentifier() else "score", metric=metric)
        if metric is None and not self.metrics and self.custom_loss is not None:
            return replace(self, key=key, metric_name="task_loss", metric=self.custom_loss)
        if (name := metric or next(iter(self.metrics), "")) not in self.metrics:
            fitting = " or ".join([*self.metrics, "a function"])
            raise InputError(f"The metric {metric!r} does not fit this task. Choose {fitting}.")
        return replace(self, key=key, metric_name=name, metric=self.metrics[name])

    def stored(self) -> dict[str, Any]:
        """Its entries in run.json, beside `task` and `labels`."""
        return {}

    @classmethod
    def classifier_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        """From run.json, the keywords that give an `AudioClassifier` this task."""
        return {}

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        """One recording's answer, from its windows' logits and their shares of its length."""
        raise InputError("This model has no labels to predict. Call it on waveforms to get their embeddings.")

    def joined(self, logits: Sequence[Tensor]) -> Tensor:
        """Several batches' logits as one batch."""
        return torch.cat(list(logits))

    def check_has_loss(self) -> None:
        """Refuse a task that can be scored but not trained."""

    def targets(self, raw: Tensor) -> Tensor:
        """A batch's entry in the form that the other methods take."""
        return raw

    def labelled(self, targets: Tensor) -> Tensor:
        return torch.ones(len(targets), dtype=torch.bool, device=targets.device)

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each clip's unweighted loss; 0 for an unlabelled one."""
        raise NotImplementedError

    def loss(self, logits: Tensor | None, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        """The batch's loss over its labelled clips."""
        assert logits is not None
        known = self.labelled(targets)
        if self.custom_loss is None:
            return self._own_loss(logits, targets, known, smoothing)
        return self.custom_loss(logits[known], targets[known]) if known.any() else logits.sum() * 0

    def _own_loss(self, logits: Tensor, targets: Tensor, known: Tensor, smoothing: float) -> Tensor:
        return mean_over_known(self.clip_losses(logits, targets), known)

    def error(self, logits: Tensor, targets: Tensor) -> tuple[str, float]:
        """The figure that a gate on frames must not raise, and its name."""
        return "task's loss", self.loss(logits, targets).item()

    def score(self, logits: Tensor, targets: Tensor) -> float:
        known = self.labelled(targets)
        logits, targets = logits[known], targets[known]
        if self.metric is self.custom_loss:
            logits, targets = logits.to(self.device), targets.to(self.device)
        return float(self.metric(logits, targets)) if known.any() else float("nan")

    def scorer(self, logits: Tensor, targets: Tensor) -> Callable[[Tensor], float]:
        """The score of any choice of rows."""
        return lambda rows: self.score(logits[rows], targets[rows])


class LabelTask(Task):
    """A task whose logits each stand for one label."""

    per_label_name: ClassVar[str]

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        scores = dict(zip(labels, (shares @ self.probabilities(torch.stack(list(windows)))).tolist(), strict=True))
        return Prediction(max(scores, key=scores.__getitem__), scores, [])

    def probabilities(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def indicators(self, targets: Tensor, labels: int) -> Tensor:
        """The probabilities that a perfect model would give; zeros for an unlabelled clip."""
        raise NotImplementedError

    def counts(self, targets: Tensor) -> Tensor:
        """The clips of each label."""
        raise NotImplementedError

    def balanced_weights(self, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def per_label(self, logits: Tensor, targets: Tensor) -> dict[int, float]:
        raise NotImplementedError


TASKS = Registry[Task]("task")
