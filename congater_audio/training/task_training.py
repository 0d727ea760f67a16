"""Plain training on the task, for a new head or a backbone without weights."""

from collections.abc import Sequence

from torch import nn

from ..runtime.batches import Batch, Loader
from ..runtime.runner import Runner
from .loop import History, Objective, Step
from .meter import Meter
from .schedules import cosine_rate
from .updates import adamw, set_rate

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
    """Also scores the clips of `valid` after each epoch."""

    def __init__(self, runner: Runner, weights: Sequence[nn.Parameter], valid: Loader, *, lr: float) -> None:
        super().__init__(runner, weights, lr=lr)
        self.valid = valid

    def validate(self, history: History) -> dict[str, float]:
        """Return the loss and the score on `valid`."""
        outputs = self.runner.collect(self.valid, taps=(), columns=[self.task.key], title="Validation")
        logits = outputs.logits[0]
        targets = outputs.columns[self.task.key]
        clip_losses = self.task.clip_losses(logits, targets)
        loss = clip_losses[self.task.labelled(targets)].mean().item()
        return {"valid_loss": loss, f"valid_{self.task.metric_name}": self.task.score(logits, targets)}
