"""The paper's training: on each batch a task step, then one adversarial step for each domain."""

from collections.abc import Sequence

from torch import nn

from ..errors import TrainingError
from ..gating.controls import controller_of
from ..gating.reversal import GRLHead, heads_loss
from ..gating.weights import head_modules
from .batches import Batch
from .engine import NO_GRADIENT, adamw, parameters_of, set_rate
from .job import Job
from .loop import Moment, Objective, let_learn
from .progress import Meter
from .schedules import paper_rate

EPOCHS = 25
GATE_RATE, BACKBONE_RATE = 1e-4, 1e-5
_WEIGHT_DECAY = 1e-3
_STEPS_TO_REACH_GATES = 20


class PaperObjective(Objective):
    """Each step has its own optimiser.

    | step     | ω                   | learns                                     | loss               |
    | task     | all 0               | backbone, head                             | task               |
    | a domain | its own 1, others 0 | its gates, its three adversaries, the head | task + adversarial |

    With a frozen backbone there is no task step, and the head stays as it is.
    """

    title = "Gates"

    def __init__(
        self, job: Job, domains: Sequence[str], *, joint: bool, lr: float, backbone_lr: float, strength: float
    ) -> None:
        super().__init__()
        assert job.task is not None
        self.job, self.task, self.changes_backbone = job, job.task, joint
        controller = controller_of(job.model)
        self.dial, self.domains = controller.dial, domains
        self.adversaries = nn.ModuleList(
            GRLHead(job.width, len(job.census.counts(domain)), strength=strength) for domain in domains
        ).to(job.engine.device)
        self.meter = Meter(job.task, {domain: 1 / len(job.census.values_seen(domain)) for domain in domains})

        gates = set(controller.gate_parameters())
        # What the user froze stays frozen.
        backbone = [
            weight for weight in job.model.parameters() if joint and weight.requires_grad and weight not in gates
        ]
        in_head = set(nn.ModuleDict(head_modules(controller.model, controller.head_path)).parameters())
        head = [weight for weight in backbone if weight in in_head]
        self.optimizers = [adamw(backbone, backbone_lr, _WEIGHT_DECAY)] if joint else []
        self.optimizers += [
            adamw([*controller.gate_parameters(domain), *head, *adversary.parameters()], lr, _WEIGHT_DECAY)
            for domain, adversary in zip(domains, self.adversaries, strict=True)
        ]
        self.steps: list[str | None] = [None, *domains] if joint else [*domains]
        self.model_weights = list(job.model.parameters())
        self.learning = [set(parameters_of(optimizer)) for optimizer in self.optimizers]
        self.unreached = {domain: set(controller.gate_parameters(domain)) for domain in domains}
        self.batches_seen = 0

    def step(self, batch: Batch, moment: Moment) -> None:
        targets = self.task.targets(batch[self.task.key])
        self.batches_seen += 1
        for domain, optimizer, learning in zip(self.steps, self.optimizers, self.learning, strict=True):
            set_rate(optimizer, paper_rate(moment.epoch))
            let_learn(self.model_weights, learning)
            omega = {name: float(name == domain) for name in self.dial.domains}
            with self.dial.use(omega), self.job.engine.autocast():
                logits, embedding = self.job.call(batch)
                loss = self.task.loss(logits, targets)
                if domain == self.steps[0]:
                    self.meter.add_value("loss", loss)
                    self.meter.add_task(logits, targets)
                if domain is not None:
                    guesses = self.adversaries[self.domains.index(domain)](embedding)
                    loss = loss + heads_loss(guesses, batch[domain])
                    self.meter.add_adversary(domain, guesses.detach().mean(0).argmax(-1), batch[domain].long())
            reached = self.job.engine.update(loss, optimizer)
            if domain in self.unreached and reached & self.unreached[domain]:
                del self.unreached[domain]
        # The adversaries learn even if the gates are cut off from the loss. LayerDrop cuts them off only now and then.
        if self.unreached and self.batches_seen >= min(_STEPS_TO_REACH_GATES, moment.steps):
            raise TrainingError(NO_GRADIENT)
