"""Plain training on the task, for a new head or a backbone without weights."""

from collections.abc import Sequence

from torch import nn

from ..runtime.batches import Batch
from ..runtime.runner import Runner
from ..tasks import Task
from .loop import Objective, Step
from .progress import Meter
from .schedules import cosine_rate
from .updates import adamw, set_rate

TASK_RATE = 1e-3
TASK_CLIPS = 72_000
_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.1


class TaskObjective(Objective):
    title = "Task"
    changes_backbone = True

    def __init__(self, runner: Runner, task: Task, weights: Sequence[nn.Parameter], *, lr: float) -> None:
        super().__init__(runner)
        self.task, self.meter = task, Meter(task, {})
        self.optimizers = [adamw(weights, lr, _WEIGHT_DECAY)]

    def step(self, batch: Batch, step: Step) -> None:
        set_rate(self.optimizers[0], cosine_rate(step.number, step.total))
        targets = self.task.targets(batch[self.task.key])
        logits = self.runner(batch, {}).logits
        loss = self.task.loss(logits, targets, _LABEL_SMOOTHING)
        self.meter.add_value("loss", loss)
        self.meter.add_task(logits, targets)
        self.updater.update(loss, self.optimizers[0], clip=1.0)
