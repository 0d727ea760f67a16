"""The paper's training: on each batch a task step, and then one adversarial step for each domain."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..defaults import MODE
from ..errors import TrainingError
from ..runtime.batches import Batch
from ..runtime.clips import Clips
from ..runtime.runner import Runner
from ..tasks import Task
from ..training.freezing import head_of, let_learn
from ..training.loop import History, LoopOptions, Objective, Step, train
from ..training.meter import Meter
from ..training.schedules import paper_rate
from ..training.updates import NO_GRADIENT, adamw, parameters_of, set_rate
from ..wrapper.controls import controller_of, gate_parameters
from .base import METHODS, Method, check_numbers
from .reversal import GRLHead, heads_loss

# LayerDrop cuts a gate off from the loss now and then, but hardly ever for this many batches in a row.
_BATCHES_TO_REACH_GATES = 20


@METHODS.register("paper")
@dataclass(frozen=True, kw_only=True)
class PaperMethod(Method):
    """Trains a scaling gate behind each gated block against adversaries. The defaults are the paper's.

    Attributes:
        mode: "joint" also trains the backbone and the head, as the paper does. "frozen" trains only the gates.
        epochs: How often each clip is seen.
        lr: The peak rate of the domains' steps.
        backbone_lr: The peak rate of the task step.
        weight_decay: AdamW's, in all steps.
        strength: The factor on the adversaries' reversed gradient.
    """

    needs_labels = True

    mode: str = MODE
    epochs: int = 25
    lr: float = 1e-4
    backbone_lr: float = 1e-5
    weight_decay: float = 1e-3
    strength: float = 1.0

    @property
    def changes_backbone(self) -> bool:
        """Whether the model at ω = 0 is another one afterwards."""
        return self.mode == "joint"

    def check(self, domains: Sequence[str]) -> None:
        """Refuse numbers that are out of range, and warn of a setting that the mode has no use for."""
        check_numbers(self.epochs, lr=self.lr, backbone_lr=self.backbone_lr, strength=self.strength)
        if not self.changes_backbone and self.backbone_lr != PaperMethod.backbone_lr:
            warnings.warn("Frozen training fits its gates without backbone_lr, a setting of joint mode.", stacklevel=3)

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        """Train the scaling gates of the clips' domains, after adding them where an earlier fit removed them."""
        controller_of(runner.model).add_scaling_gates(clips.domains)
        return train(PaperObjective(runner, task, clips, self), clips, self.epochs, options)


class PaperObjective(Objective):
    """The steps on one batch, each with an optimiser of its own.

    | step     | ω                   | learns                                     | loss               |
    | task     | all 0               | backbone, head                             | task               |
    | a domain | its own 1, others 0 | its gates, its three adversaries, the head | task + adversarial |

    With a frozen backbone there is no task step, and the head stays as it is.
    """

    title = "Gates"

    def __init__(self, runner: Runner, task: Task, clips: Clips, method: PaperMethod) -> None:
        super().__init__(runner)
        model = runner.model
        self.task = task
        self.domains = clips.domains
        self.changes_backbone = method.changes_backbone
        self.meter = Meter(task, clips.chances())
        self.adversaries = nn.ModuleList()
        for domain in self.domains:
            self.adversaries.append(GRLHead(runner.width, len(clips.counts(domain)), strength=method.strength))
        self.adversaries.to(runner.hardware.device)

        # The optimisers in the order of their steps, under their domain. None stands for the task step.
        self.optimizer_of: dict[str | None, torch.optim.Optimizer] = {}
        head_weights = []
        if self.changes_backbone:
            gates = set(gate_parameters(model))
            # What the user froze stays frozen.
            task_weights = [weight for weight in model.parameters() if weight.requires_grad and weight not in gates]
            whole_head = set(head_of(model).parameters())
            head_weights = [weight for weight in task_weights if weight in whole_head]
            self.optimizer_of[None] = adamw(task_weights, method.backbone_lr, method.weight_decay)
        for domain, adversary in zip(self.domains, self.adversaries, strict=True):
            domain_weights = [*gate_parameters(model, domain), *head_weights, *adversary.parameters()]
            self.optimizer_of[domain] = adamw(domain_weights, method.lr, method.weight_decay)
        self.optimizers = list(self.optimizer_of.values())

        self.model_weights = list(model.parameters())
        self.unreached_gates = {domain: set(gate_parameters(model, domain)) for domain in self.domains}
        self.batches_seen = 0

    def step(self, batch: Batch, step: Step) -> None:
        """Take the task step, if there is one, and then each domain's step."""
        for domain, optimizer in self.optimizer_of.items():
            set_rate(optimizer, paper_rate(step.epoch))
            let_learn(self.model_weights, set(parameters_of(optimizer)))
            loss = self._loss(batch, domain, report_task=optimizer is self.optimizers[0])
            reached = self.updater.update(loss, optimizer)
            if domain in self.unreached_gates and reached & self.unreached_gates[domain]:
                del self.unreached_gates[domain]
        self.batches_seen += 1
        # The adversaries learn even if the gates are cut off from the loss, so nothing else would show it.
        if self.unreached_gates and self.batches_seen >= min(_BATCHES_TO_REACH_GATES, step.total):
            raise TrainingError(NO_GRADIENT)

    def _loss(self, batch: Batch, domain: str | None, *, report_task: bool) -> Tensor:
        targets = self.task.targets(batch[self.task.key])
        omega = {} if domain is None else {domain: 1.0}
        logits, embedding = self.runner(batch, omega)
        with self.runner.hardware.autocast():
            task_loss = self.task.loss(logits, targets)
            if report_task:
                self.meter.add_value("loss", task_loss)
                self.meter.add_task(logits, targets)
            if domain is None:
                return task_loss
            return task_loss + self._adversarial_loss(domain, embedding, batch[domain])

    def _adversarial_loss(self, domain: str, embedding: Tensor, codes: Tensor) -> Tensor:
        adversary = self.adversaries[self.domains.index(domain)]
        logits_by_head = adversary(embedding)
        guesses = logits_by_head.detach().mean(0).argmax(-1)
        self.meter.add_adversary(domain, guesses, codes.long())
        return heads_loss(logits_by_head, codes)
