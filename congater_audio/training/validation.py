"""Teaching a task while watching clips that it does not learn from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..runtime.batches import Loader
from ..runtime.passes import run_passes
from ..runtime.runner import Runner
from ..tasks import Task
from .loop import History
from .task_training import TaskObjective


class ValidatedObjective(TaskObjective):
    """With `patience`, it stops once neither the score nor the loss on `valid` has improved for that many epochs.

    The loss goes on falling while a score on few clips stands still, so either one counts. Higher scores are better.
    """

    best_weights: Tensor

    def __init__(
        self,
        runner: Runner,
        task: Task,
        weights: Sequence[nn.Parameter],
        valid: Loader,
        *,
        lr: float,
        patience: int | None,
    ) -> None:
        super().__init__(runner, task, weights, lr=lr)
        self.valid, self.patience, self.score_name = valid, patience, f"valid_{task.metric_name}"
        self.weights = list(weights) if patience else []
        self.register_buffer("best_weights", self._flat_weights())  # a buffer, so that checkpoints hold it

    def validate(self, history: History) -> dict[str, float]:
        outputs = run_passes(self.runner, self.task, self.valid, [{}], (), embeddings=False)
        logits, targets = outputs.logits[0], outputs.annotations[self.task.key]
        loss = self.task.clip_losses(logits, targets)[self.task.labelled(targets)].mean().item()
        figures = {"valid_loss": loss, self.score_name: self.task.score(logits, targets)}
        if self.best([*history, figures]) is figures:
            self.best_weights = self._flat_weights()
        return figures

    def best(self, history: History) -> dict[str, float]:
        return max(history, key=lambda figures: (figures[self.score_name], -figures["valid_loss"]))

    def is_done(self, history: History) -> bool:
        if self.patience is None or not history:
            return False
        lowest = min(history, key=lambda figures: figures["valid_loss"])
        highest = max(history, key=lambda figures: figures[self.score_name])
        return len(history) - max(lowest["epoch"], highest["epoch"]) >= self.patience

    def restore_best(self) -> None:
        parts = self.best_weights.split([weight.numel() for weight in self.weights]) if self.weights else ()
        for weight, part in zip(self.weights, parts, strict=True):
            weight.data.copy_(part.view_as(weight))

    def _flat_weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.weights] or [torch.empty(0)])
