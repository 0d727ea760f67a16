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
"""AdamW's usual rate for weights that start at random."""
TASK_CLIPS = 72_000
"""How many clips a training sees by default, whatever the corpus's size, so that its time is about the same."""
# The usual values for a small vision transformer that is trained from scratch.
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.1
_LARGEST_GRADIENT_NORM = 1.0


class TaskObjective(Objective):
    """Trains `weights` on the task's loss with all dials at 0, at a rate that falls along a cosine from `lr`."""

    title = "Task"
    changes_backbone = True

    def __init__(self, runner: Runner, weights: Sequence[nn.Parameter], *, lr: float) -> None:
        super().__init__(runner)
        self.task = runner.task
        self.meter = Meter(runner.task, {})
        self.optimizers = [adamw(weights, lr, _WEIGHT_DECAY)]

    def step(self, batch: Batch, step: Step) -> None:
        """Take one optimiser step on the task's loss."""
        set_rate(self.optimizers[0], cosine_rate(step.number, step.total))
        targets = self.task.targets(batch[self.task.key])
        logits = self.runner(batch, {}).logits
        loss = self.task.loss(logits, targets, _LABEL_SMOOTHING)
        self.meter.add_value("loss", loss)
        self.meter.add_task(logits, targets)
        self.updater.update(loss, self.optimizers[0], clip=_LARGEST_GRADIENT_NORM)


class ValidatedObjective(TaskObjective):
    """Also scores the clips of `valid` after each epoch. Higher scores must be better.

    With `patience`, it remembers the best weights, and stops once neither the score nor the loss has improved for that
    many epochs. Either one counts, since the loss goes on falling while a score on few clips stands still.
    """

    best_weights: Tensor

    def __init__(
        self, runner: Runner, weights: Sequence[nn.Parameter], valid: Loader, *, lr: float, patience: int | None
    ) -> None:
        super().__init__(runner, weights, lr=lr)
        self.valid = valid
        self.patience = patience
        self.score_name = f"valid_{self.task.metric_name}"
        self.weights = list(weights) if patience else []
        self.register_buffer("best_weights", self._flat_weights())  # a buffer, so that checkpoints hold it

    def validate(self, history: History) -> dict[str, float]:
        """Return the loss and the score on `valid`, and remember the weights if they are the best so far."""
        outputs = self.runner.collect(self.valid, taps=(), columns=[self.task.key], title="Validation")
        logits = outputs.logits[0]
        targets = outputs.columns[self.task.key]
        clip_losses = self.task.clip_losses(logits, targets)
        loss = clip_losses[self.task.labelled(targets)].mean().item()
        figures = {"valid_loss": loss, self.score_name: self.task.score(logits, targets)}
        if self.best([*history, figures]) is figures:
            self.best_weights = self._flat_weights()
        return figures

    def best(self, history: History) -> dict[str, float]:
        """Return the figures of the epoch with the highest score. Among equal scores, the lowest loss wins."""
        return max(history, key=lambda figures: (figures[self.score_name], -figures["valid_loss"]))

    def is_done(self, history: History) -> bool:
        """Tell whether patience has run out."""
        if self.patience is None or not history:
            return False
        lowest_loss = min(history, key=lambda figures: figures["valid_loss"])
        highest_score = max(history, key=lambda figures: figures[self.score_name])
        last_improvement = max(lowest_loss["epoch"], highest_score["epoch"])
        return len(history) - last_improvement >= self.patience

    def restore_best(self, history: History) -> dict[str, float]:
        """Put the best epoch's weights back, and return its figures."""
        load_weights(self.weights, self.best_weights)
        return self.best(history)

    def _flat_weights(self) -> Tensor:
        if not self.weights:
            return torch.empty(0)
        return torch.cat([weight.detach().flatten() for weight in self.weights])
