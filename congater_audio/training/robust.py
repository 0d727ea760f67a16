"""The default training of a frozen model's gates: removal that holds against a strong probe, safe at every ω."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..gating.controls import controller_of
from ..gating.reversal import UNKNOWN, mean_over_known
from .adversary import Adversary
from .batches import Batch
from .engine import adamw, set_rate
from .gate_start import start_gates
from .job import Job
from .loop import Moment, Objective
from .progress import Meter
from .prototypes import Prototypes
from .restraint import Restraint
from .schedules import cosine_rate
from .tasks import Task

Augmentation: TypeAlias = Callable[[Tensor], Tensor]
Outputs: TypeAlias = tuple[Tensor | None, Tensor]

GATE_RATE = 4e-3
CLIPS_A_TURN = 36_000
_PARTLY_ON_SHARE = 0.25
_AUGMENTED_SHARE = 0.3
_RAMP_SHARE = 0.1
_LABEL_SMOOTHING = 0.1
_ADVERSARY_WEIGHT = 1.0
_SPREAD_WEIGHT = 0.5
_FIDELITY_WEIGHT = 1.0
_MOST_TAGS_FOR_PROTOTYPES = 1000  # each step solves a system of tags by tags


def turns_of(domains: Sequence[str]) -> list[tuple[str, ...]]:
    """Which gates are on in a step: each domain's alone, and then all, since they must also work as a product."""
    return [(domain,) for domain in domains] + ([tuple(domains)] if len(domains) > 1 else [])


class RobustObjective(Objective):
    """One forward and one backward pass a batch, with the domains taking turns.

    Most clips run at ω = 1 and meet the adversaries. The rest get a random ω and only the task, which keeps the
    middle of the dial safe. Without a task, the embedding is held near its value at ω = 0 instead.
    """

    title = "Gates"
    changes_backbone = False

    def __init__(
        self,
        job: Job,
        domains: Sequence[str],
        *,
        lr: float,
        strength: float,
        augment: Mapping[str, Augmentation],
        conditional: Collection[str],
    ) -> None:
        super().__init__()
        self.job, self.domains, self.strength, self.augment = job, domains, strength, augment
        self.task = job.task if job.classes is not None else None
        self.classifies = self.task is not None and self.task.kind != "custom"
        if conditional and not self.classifies:
            raise InputError("A conditional adversary needs a task head and class labels or tags.")
        if augment and job.call.main_input is None:
            raise InputError("augment= found no signal in the batch to change: a float tensor such as the waveforms.")
        controller, engine = controller_of(job.model), job.engine
        self.dial, self.turns = controller.dial, turns_of(domains)
        # Each turn gives other embeddings, and one adversary for all could be fooled by leaks that cancel out.
        self.adversaries = [
            {domain: Adversary(job.width, job.census.counts(domain), engine) for domain in turn} for turn in self.turns
        ]
        self.prototypes: list[Prototypes] = []
        self.has_unlabelled = False
        if self.task is not None and self.classifies and job.classes and job.census.targets is not None:
            tags = self.task.kind == "multi_label"
            if not tags or job.classes <= _MOST_TAGS_FOR_PROTOTYPES:
                self.prototypes = [
                    Prototypes(job.classes, job.width, multi_label=tags, engine=engine) for _ in self.turns
                ]
            self.has_unlabelled = not bool(self.task.labelled(self.task.targets(job.census.targets)).all())
        adversaries = [adversary for turn in self.adversaries for adversary in turn.values()]
        self.restraints = [Restraint(engine) for _ in self.turns]
        self.parts = nn.ModuleList([*adversaries, *self.prototypes, *self.restraints])
        self.to(engine.device)
        self.values_by_class = {domain: self._values_by_class(domain).to(engine.device) for domain in conditional}
        self.uniform = {domain: _uniform(job.census.counts(domain)).to(engine.device) for domain in domains}

        weights = [weight for domain in domains for weight in controller.gate_parameters(domain)]
        self.gate_optimizer = adamw(weights, lr, 0.0, betas=(0.9, 0.99))
        self.optimizers = [self.gate_optimizer, *(adversary.optimizer for adversary in adversaries)]
        self.meter = Meter(self.task, {domain: 1 / len(job.census.values_seen(domain)) for domain in domains})

    def start(self) -> None:
        start_gates(self.job, self.domains, keep_embedding=self.task is None)

    def step(self, batch: Batch, moment: Moment) -> None:
        # Shifted each epoch, so that the batches of an unshuffled loader meet every turn.
        turn = (moment.batch + moment.epoch) % len(self.turns)
        on, device = self.turns[turn], self.job.engine.device
        clips = len(batch[on[0]])
        fully_on = clips - int(_PARTLY_ON_SHARE * clips + 0.5)
        order = torch.randperm(clips, device=device)
        omega = {domain: torch.rand(clips, device=device).index_fill_(0, order[:fully_on], 1) for domain in on}
        inputs, codes, clean = self._augmented(batch, on)
        restraint = self.restraints[turn]
        unturned = None
        if self.task is None or self.has_unlabelled or restraint.needs_reference():
            with torch.no_grad():
                unturned = self._run(batch, {})

        logits, embeddings = self._run(inputs, omega)
        loss, scores = self._keeping_loss(batch, logits, embeddings, unturned)
        self.meter.add_value("loss", loss)
        if self.task is not None:
            targets = self.task.targets(batch[self.task.key])
            if unturned is not None and restraint.needs_reference():
                restraint.add_reference(_misses(self.task, unturned[0], targets), self.task.labelled(targets))
            restraint.update(_misses(self.task, logits, targets), self.task.labelled(targets) & clean)

        rows, lessons = order[:fully_on], []
        if scores is not None and self.prototypes:
            loss = loss + _SPREAD_WEIGHT * self.strength * self.prototypes[turn].spread(embeddings[rows], scores[rows])
        ramp = min(1, moment.step / (_RAMP_SHARE * moment.steps))
        pressure = _ADVERSARY_WEIGHT * self.strength * ramp * restraint.factor / len(on)
        for domain, adversary in self.adversaries[turn].items():
            lesson = embeddings[rows], codes[domain][rows], self._priors(domain, scores, clips)[rows]
            penalty, guesses = adversary.penalty(*lesson)
            loss = loss + pressure * penalty
            self.meter.add_adversary(domain, guesses, lesson[1])
            lessons.append((adversary, lesson))

        set_rate(self.gate_optimizer, cosine_rate(moment.step, moment.steps))
        self.job.engine.update(loss, self.gate_optimizer, clip=1.0)
        for adversary, lesson in lessons:
            adversary.learn(*lesson)

    def _run(self, batch: Batch, omega: Mapping[str, Tensor]) -> Outputs:
        with self.dial.use({**dict.fromkeys(self.dial.domains, 0.0), **omega}), self.job.engine.autocast():
            return self.job.call(batch)

    def _augmented(self, batch: Batch, on: Sequence[str]) -> tuple[Batch, dict[str, Tensor], Tensor]:
        """The batch, its domain codes, and which clips are unchanged.

        An augmented clip stands for a microphone never met, so its value of that domain is unknown.
        """
        codes = {domain: batch[domain].long() for domain in on}
        clean = torch.ones_like(codes[on[0]], dtype=torch.bool)
        key = self.job.call.main_input
        for domain in on:
            if domain in self.augment and key is not None:
                signal = batch[key]
                count = max(1, round(_AUGMENTED_SHARE * len(signal)))
                rows = torch.randperm(len(signal), device=signal.device)[:count]
                batch = {**batch, key: signal.index_copy(0, rows, self.augment[domain](signal[rows]))}
                codes[domain] = codes[domain].index_fill(0, rows, UNKNOWN)
                clean.index_fill_(0, rows, False)
        return batch, codes, clean

    def _keeping_loss(
        self, batch: Batch, logits: Tensor | None, embeddings: Tensor, unturned: Outputs | None
    ) -> tuple[Tensor, Tensor | None]:
        """The loss for what must survive, and each clip's class scores if there are classes."""
        if self.task is None:
            assert unturned is not None
            variance = unturned[1].var(0, correction=0).mean() + 1e-4 * unturned[1].square().mean() + 1e-12
            return _FIDELITY_WEIGHT * F.mse_loss(embeddings, unturned[1]) / variance, None
        assert logits is not None
        targets = self.task.targets(batch[self.task.key])
        self.meter.add_task(logits, targets)
        loss = self.task.loss(logits, targets, _LABEL_SMOOTHING)
        if not self.classifies:
            return loss, None
        scores = self.task.as_scores(targets, logits.shape[1])
        if self.has_unlabelled:  # such a clip is to keep the answer that it gets at ω = 0
            assert unturned is not None and unturned[0] is not None
            unlabelled = ~self.task.labelled(targets)
            scores = torch.where(unlabelled[:, None], self.task.scores(unturned[0]), scores)
            loss = loss.lerp(
                mean_over_known(self.task.soft_losses(logits, scores), unlabelled), unlabelled.float().mean()
            )
        return loss, scores

    def _priors(self, domain: str, scores: Tensor | None, clips: int) -> Tensor:
        if domain not in self.values_by_class or scores is None:
            return self.uniform[domain].expand(clips, -1)
        weighed = scores @ self.values_by_class[domain] + 1e-3 * self.uniform[domain]
        return weighed / weighed.sum(1, keepdim=True)

    def _values_by_class(self, domain: str) -> Tensor:
        """How each class's clips divide among the domain's values, when all values weigh the same."""
        census = self.job.census
        assert self.task is not None and census.targets is not None and self.job.classes is not None
        known, counts = census.codes[domain] != UNKNOWN, census.counts(domain)
        scores = self.task.as_scores(self.task.targets(census.targets)[known], self.job.classes)
        table = torch.zeros(len(counts), self.job.classes).index_add_(0, census.codes[domain][known], scores)
        return F.normalize((table / counts.clamp(min=1)[:, None]).T, p=1, dim=1)


@torch.no_grad()
def _misses(task: Task, logits: Tensor | None, targets: Tensor) -> Tensor:
    assert logits is not None
    return (logits.argmax(1) != targets).float() if task.kind == "single_label" else task.loss(logits, targets)


def _uniform(counts: Tensor) -> Tensor:
    """Equal shares for the values that occur, and next to nothing for gaps in their numbering."""
    return F.normalize((counts > 0) + 1e-6, p=1, dim=0)
