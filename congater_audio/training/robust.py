"""The default training of a frozen model's gates: removal against adversaries that keep up, safe at every ω."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gating.controls import controller_of
from ..gating.reversal import UNKNOWN, mean_over_known
from .adversary import Adversary
from .batches import Batch
from .engine import adamw, set_rate
from .fidelity import centred_cosine, relative_distance
from .gate_start import start_gates
from .job import Job
from .loop import Moment, Objective
from .muon import Muon
from .narrowing import check_open_channels, shut_channels
from .priors import Prior
from .progress import Meter
from .prototypes import Prototypes
from .restraint import Restraint
from .schedules import cosine_rate
from .tasks import Task

Augmentation: TypeAlias = Callable[[Tensor], Tensor]
Outputs: TypeAlias = tuple[Tensor | None, Tensor]

GATE_RATE = 2e-3
CLIPS_A_TURN = 24_000
_MUON_GATES, _MUON_RATE_FACTOR = 2, 15
_PARTLY_ON_SHARE = 0.25
_AUGMENTED_SHARE = 0.3
_RAMP_SHARE = 0.1
_LABEL_SMOOTHING = 0.1
_ADVERSARY_WEIGHT = 1.0
_SPREAD_WEIGHT = 0.5
_DISTANCE_WEIGHT, _COSINE_WEIGHT = 1.0, 10.0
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
        open_channels: int | None = None,
    ) -> None:
        super().__init__()
        self.job, self.domains, self.strength, self.augment = job, domains, strength, augment
        self.task = job.task if job.classes is not None else None
        self.classifies = self.task is not None and self.task.kind != "custom"
        if conditional and not self.classifies:
            raise InputError("A conditional adversary needs a task head and class labels or tags.")
        if augment and job.call.main_input is None:
            raise InputError("augment= found no signal in the batch to change: a float tensor such as the waveforms.")
        check_open_channels(job, open_channels)
        self.open_channels, self.narrowed = open_channels, set[str]()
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
        self.priors = {domain: Prior(job, domain, conditional=domain in conditional) for domain in domains}

        # Muon's steps are costly, and the top gates do most of the removing.
        top = [gate for domain in domains for gate in controller.gates(domain)[-_MUON_GATES:]]
        matrices = dict.fromkeys(weight for gate in top for weight in gate.parameters() if weight.ndim == 2)
        rest = [weight for domain in domains for weight in controller.gate_parameters(domain) if weight not in matrices]
        self.gate_optimizers = adamw(rest, lr, 0.0, betas=(0.9, 0.99)), Muon(list(matrices), _MUON_RATE_FACTOR * lr)
        self.optimizers = [*self.gate_optimizers, *(adversary.optimizer for adversary in adversaries)]
        self.meter = Meter(self.task, {domain: 1 / len(job.census.values_seen(domain)) for domain in domains})

    def start(self, batches: Iterable[Batch]) -> None:
        start_gates(self.job, self.domains, batches, self.open_channels)
        self.narrowed = {domain for domain in self.domains if shut_channels(self.job, domain).any()}
        for turn in self.adversaries:
            for domain, adversary in turn.items():
                if domain in self.narrowed:
                    adversary.expect_few_directions()

    def step(self, batch: Batch, moment: Moment) -> None:
        # Shifted each epoch, so that the batches of an unshuffled loader meet every turn.
        turn = (moment.batch + moment.epoch) % len(self.turns)
        on, device = self.turns[turn], self.job.engine.device
        clips = len(batch[on[0]])
        # Shutting channels shifts and rescales the embedding, differently at each ω, so only clips at 1 compare.
        by_cosine = self.task is None and not self.narrowed.isdisjoint(on)
        fully_on = clips if by_cosine else clips - int(_PARTLY_ON_SHARE * clips + 0.5)
        order = torch.randperm(clips, device=device)
        omega = {domain: torch.rand(clips, device=device).index_fill_(0, order[:fully_on], 1) for domain in on}
        inputs, codes, clean = self._augmented(batch, on)
        restraint = self.restraints[turn]
        unturned = None
        if self.task is None or self.has_unlabelled or restraint.needs_reference():
            with torch.no_grad():
                unturned = self._run(batch, {})

        logits, embeddings = self._run(inputs, omega)
        if self.task is None:
            assert unturned is not None
            scores = None
            if by_cosine:
                loss = _COSINE_WEIGHT * (1 - centred_cosine(embeddings, unturned[1]))
            else:
                loss = _DISTANCE_WEIGHT * relative_distance(embeddings, unturned[1])
        else:
            targets = self.task.targets(batch[self.task.key])
            loss, scores = self._task_loss(self.task, logits, targets, unturned)
            if unturned is not None and restraint.needs_reference():
                restraint.add_reference(_misses(self.task, unturned[0], targets), self.task.labelled(targets))
            restraint.update(_misses(self.task, logits, targets), self.task.labelled(targets) & clean)
        self.meter.add_value("loss", loss)

        rows, lessons = order[:fully_on], []
        ramp = min(1, moment.step / (_RAMP_SHARE * moment.steps))
        push = self.strength * ramp * restraint.factor
        if scores is not None and self.prototypes:
            loss = loss + _SPREAD_WEIGHT * push * self.prototypes[turn].spread(embeddings[rows], scores[rows])
        for domain, adversary in self.adversaries[turn].items():
            lesson = embeddings[rows], codes[domain][rows], self.priors[domain].of(scores, clips)[rows]
            penalty, guesses = adversary.penalty(*lesson)
            loss = loss + _ADVERSARY_WEIGHT * push / len(on) * penalty
            self.meter.add_adversary(domain, guesses, lesson[1])
            lessons.append((adversary, lesson))

        for optimizer in self.gate_optimizers:
            set_rate(optimizer, cosine_rate(moment.step, moment.steps))
        self.job.engine.update(loss, *self.gate_optimizers, clip=1.0)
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

    def _task_loss(
        self, task: Task, logits: Tensor | None, targets: Tensor, unturned: Outputs | None
    ) -> tuple[Tensor, Tensor | None]:
        """The loss, and each clip's class scores if there are classes."""
        assert logits is not None
        self.meter.add_task(logits, targets)
        loss = task.loss(logits, targets, _LABEL_SMOOTHING)
        if not self.classifies:
            return loss, None
        scores = task.as_scores(targets, logits.shape[1])
        if self.has_unlabelled:  # such a clip is to keep the answer that it gets at ω = 0
            assert unturned is not None and unturned[0] is not None
            unlabelled = ~task.labelled(targets)
            scores = torch.where(unlabelled[:, None], task.scores(unturned[0]), scores)
            loss = loss.lerp(mean_over_known(task.soft_losses(logits, scores), unlabelled), unlabelled.float().mean())
        return loss, scores


@torch.no_grad()
def _misses(task: Task, logits: Tensor | None, targets: Tensor) -> Tensor:
    assert logits is not None
    return (logits.argmax(1) != targets).float() if task.kind == "single_label" else task.loss(logits, targets)
