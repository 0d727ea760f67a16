"""The paper's training: on each batch a task step, then one adversarial step for each domain."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from ..defaults import MODE
from ..errors import TrainingError
from ..hooks.weights import head_modules
from ..runtime.batches import Batch
from ..runtime.clips import Clips
from ..runtime.runner import Runner
from ..tasks import Task
from ..training.freezing import let_learn
from ..training.loop import History, LoopOptions, Objective, Step, train
from ..training.meter import Meter
from ..training.schedules import paper_rate
from ..training.updates import NO_GRADIENT, adamw, parameters_of, set_rate
from ..wrapper.controls import controller_of, gate_parameters
from .base import METHODS, Method, check_numbers
from .reversal import GRLHead, heads_loss

_STEPS_TO_REACH_GATES = 20


@METHODS.register("paper")
@dataclass(frozen=True, kw_only=True)
class PaperMethod(Method):
    needs_labels = True

    mode: str = MODE
    epochs: int = 25
    lr: float = 1e-4
    backbone_lr: float = 1e-5
    weight_decay: float = 1e-3
    strength: float = 1.0

    @property
    def changes_backbone(self) -> bool:
        return self.mode == "joint"

    def check(self, domains: Sequence[str]) -> None:
        check_numbers(self.epochs, lr=self.lr, backbone_lr=self.backbone_lr, strength=self.strength)
        if not self.changes_backbone and self.backbone_lr != PaperMethod.backbone_lr:
            warnings.warn("Frozen training fits its gates without backbone_lr, a setting of joint mode.", stacklevel=3)

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        controller_of(runner.model).add_scaling_gates(clips.domains)
        return train(PaperObjective(runner, task, clips, self), clips, self.epochs, options)


class PaperObjective(Objective):
    """Each step has its own optimiser.

    | step     | ω                   | learns                                     | loss               |
    | task     | all 0               | backbone, head                             | task               |
    | a domain | its own 1, others 0 | its gates, its three adversaries, the head | task + adversarial |

    With a frozen backbone there is no task step, and the head stays as it is.
    """

    title = "Gates"

    def __init__(self, runner: Runner, task: Task, clips: Clips, method: PaperMethod) -> None:
        super().__init__(runner)
        controller, domains, joint = controller_of(runner.model), clips.domains, method.mode == "joint"
        self.task, self.domains, self.changes_backbone = task, domains, joint
        self.adversaries = nn.ModuleList(
            GRLHead(runner.width, len(clips.counts(domain)), strength=method.strength) for domain in domains
        ).to(runner.hardware.device)
        self.meter = Meter(task, clips.chances())

        gates = set(gate_parameters(runner.model))
        # What the user froze stays frozen.
        backbone = [
            weight for weight in runner.model.parameters() if joint and weight.requires_grad and weight not in gates
        ]
        in_head = set(nn.ModuleDict(head_modules(controller.model, controller.head_path)).parameters())
        head = [weight for weight in backbone if weight in in_head]
        self.optimizers = [adamw(backbone, method.backbone_lr, method.weight_decay)] if joint else []
        self.optimizers += [
            adamw(
                [*gate_parameters(runner.model, domain), *head, *adversary.parameters()], method.lr, method.weight_decay
            )
            for domain, adversary in zip(domains, self.adversaries, strict=True)
        ]
        self.steps: list[str | None] = [None, *domains] if joint else [*domains]
        self.model_weights = list(runner.model.parameters())
        self.learning = [set(parameters_of(optimizer)) for optimizer in self.optimizers]
        self.unreached = {domain: set(gate_parameters(runner.model, domain)) for domain in domains}
        self.batches_seen = 0

    def step(self, batch: Batch, step: Step) -> None:
        targets = self.task.targets(batch[self.task.key])
        self.batches_seen += 1
        for domain, optimizer, learning in zip(self.steps, self.optimizers, self.learning, strict=True):
            set_rate(optimizer, paper_rate(step.epoch))
            let_learn(self.model_weights, learning)
            logits, embedding = self.runner(batch, {} if domain is None else {domain: 1.0})
            with self.runner.hardware.autocast():
                loss = self.task.loss(logits, targets)
                if domain == self.steps[0]:
                    self.meter.add_value("loss", loss)
                    self.meter.add_task(logits, targets)
                if domain is not None:
                    guesses = self.adversaries[self.domains.index(domain)](embedding)
                    loss = loss + heads_loss(guesses, batch[domain])
                    self.meter.add_adversary(domain, guesses.detach().mean(0).argmax(-1), batch[domain].long())
            reached = self.updater.update(loss, optimizer)
            if domain in self.unreached and reached & self.unreached[domain]:
                del self.unreached[domain]
        # The adversaries learn even if the gates are cut off from the loss. LayerDrop cuts them off only now and then.
        if self.unreached and self.batches_seen >= min(_STEPS_TO_REACH_GATES, step.total):
            raise TrainingError(NO_GRADIENT)
