"""What every task is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import torch
from torch import Tensor

from ..labels import mean_over_known
from ..registry import Registry

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Metric: TypeAlias = Callable[[Tensor, Tensor], float | Tensor]


@dataclass(frozen=True)
class Task:
    """A new task gives `metrics`, whose first is the default, and `clip_losses`."""

    kind: ClassVar[str]
    metrics: ClassVar[Mapping[str, Metric]] = {}

    key: str
    outputs: int | None
    """The number of logits, or None for a model without a head."""
    metric_name: str
    metric: Metric
    custom_loss: Loss | None = None
    class_weights: Tensor | None = None
    device: torch.device | None = None
    """Where the user's loss runs, since it may hold tensors there."""

    @property
    def is_predicted(self) -> bool:
        """Whether there are both targets and a head."""
        return self.outputs is not None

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

    def probabilities(self, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def indicators(self, targets: Tensor, labels: int) -> Tensor:
        """The probabilities that a perfect model would give; zeros for an unlabelled clip."""
        raise NotImplementedError

    def soft_losses(self, logits: Tensor, probabilities: Tensor) -> Tensor:
        """Each clip's cross-entropy against another model's probabilities."""
        raise NotImplementedError

    def counts(self, targets: Tensor) -> Tensor:
        """The clips of each label."""
        raise NotImplementedError

    def balanced_weights(self, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def per_label(self, logits: Tensor, targets: Tensor) -> dict[int, float]:
        raise NotImplementedError


TASKS = Registry[Task]("task")
