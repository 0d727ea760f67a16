"""Plain training on the task, for a new head or a backbone without weights."""

from collections.abc import Sequence
from contextlib import nullcontext

from torch import nn

from ..gating.controls import controller_of, is_wrapped
from .batches import Batch
from .engine import adamw, set_rate
from .job import Job
from .loop import Moment, Objective
from .progress import Meter
from .schedules import cosine_rate

_WEIGHT_DECAY = 0.05
_LABEL_SMOOTHING = 0.1


class TaskObjective(Objective):
    title = "Task"
    changes_backbone = True

    def __init__(self, job: Job, weights: Sequence[nn.Parameter], *, lr: float) -> None:
        super().__init__()
        assert job.task is not None
        self.job, self.task = job, job.task
        self.dial = controller_of(job.model).dial if is_wrapped(job.model) else None
        self.optimizers = [adamw(weights, lr, _WEIGHT_DECAY)]
        self.meter = Meter(job.task, {})

    def step(self, batch: Batch, moment: Moment) -> None:
        set_rate(self.optimizers[0], cosine_rate(moment.step, moment.steps))
        targets = self.task.targets(batch[self.task.key])
        gates_off = nullcontext() if self.dial is None else self.dial.use(dict.fromkeys(self.dial.domains, 0.0))
        with gates_off, self.job.engine.autocast():
            logits, _ = self.job.call(batch)
        loss = self.task.loss(logits, targets, _LABEL_SMOOTHING)
        self.meter.add_value("loss", loss)
        self.meter.add_task(logits, targets)
        self.job.engine.update(loss, self.optimizers[0], clip=1.0)
