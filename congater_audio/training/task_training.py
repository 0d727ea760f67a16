"""Plain training on the task, for a new head or a backbone without weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..runtime.batches import Batch, Loader
from ..runtime.runner import Runner
from .loop import History, Objective, Step
from .meter import Meter
from .schedules import cosine_rate
from .updates import adamw, load_weights, set_rate

TASK_RATE = 1e-3
TASK_CLIPS = 72_000
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.1


class TaskObjective(Objective):
    title = "Task"
    changes_backbone = True

    def __init__(self, runner: Runner, weights: Sequence[nn.Parameter], *, lr: float) -> None:
        super().__init__(runner)
        self.task, self.meter = runner.task, Meter(runner.task, {})
        self.optimizers = [adamw(weights, lr, _WEIGHT_DECAY)]

    def step(self, batch: Batch, step: Step) -> None:
        set_rate(self.optimizers[0], cosine_rate(step.number, step.total))
        targets = self.task.targets(batch[self.task.key])
        logits = self.runner(batch, {}).logits
        loss = self.task.loss(logits, targets, _LABEL_SMOOTHING)
        self.meter.add_value("loss", loss)
        self.meter.add_task(logits, targets)
        self.updater.update(loss, self.optimizers[0], clip=1.0)


class ValidatedObjective(TaskObjective):
    """With `patience`, it stops once neither the score nor the loss on `valid` has improved for that many epochs.

    The loss goes on falling while a score on few clips stands still, so either one counts. Higher scores are better.
    """

    best_weights: Tensor

    def __init__(
        self, runner: Runner, weights: Sequence[nn.Parameter], valid: Loader, *, lr: float, patience: int | None
    ) -> None:
        super().__init__(runner, weights, lr=lr)
        self.valid, self.patience, self.score_name = valid, patience, f"valid_{self.task.metric_name}"
        self.weights = list(weights) if patience else []
        self.register_buffer("best_weights", self._flat_weights())  # a buffer, so that checkpoints hold it

    def validate(self, history: History) -> dict[str, float]:
        outputs = self.runner.collect(self.valid, taps=(), columns=[self.task.key], title="Validation")
        logits, targets = outputs.logits[0], outputs.columns[self.task.key]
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

    def restore_best(self, history: History) -> dict[str, float]:
        load_weights(self.weights, self.best_weights)
        return self.best(history)

    def _flat_weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.weights] or [torch.empty(0)])
