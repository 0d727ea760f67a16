"""The default training of a frozen model's gates: removal against adversaries that keep up, safe at every ω."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...labels import UNKNOWN, mean_over_known
from ...runtime.batches import Batch
from ...runtime.clips import Clips
from ...runtime.runner import Outputs, Runner
from ...tasks.base import LabelTask, Task
from ...tasks.classes import Classification
from ...tasks.tags import Tagging
from ...tasks.unlabelled import centred_cosine, relative_distance
from ...training.loop import Objective, Step
from ...training.progress import Meter
from ...training.schedules import cosine_rate
from ...training.updates import adamw, set_rate
from ...wrapper.controls import controller_of, gate_parameters
from .adversary import Adversary
from .muon import Muon
from .narrowing import check_open_channels, shut_channels
from .priors import Prior
from .prototypes import Prototypes
from .start import start_gates
from .weight_schedule import LossWeightSchedule

_MUON_GATES, _MUON_RATE_FACTOR = 2, 15
_PARTLY_ON_SHARE = 0.25
_AUGMENTED_SHARE = 0.3
_RAMP_SHARE = 0.1
_LABEL_SMOOTHING = 0.1
_ADVERSARY_WEIGHT = 1.0
_SPREAD_WEIGHT = 0.5
_DISTANCE_WEIGHT, _COSINE_WEIGHT = 1.0, 10.0
_MOST_TAGS_FOR_PROTOTYPES = 1000  # each step solves a system of tags by tags


class RobustObjective(Objective):
    """One forward and one backward pass a batch, with the domains taking turns.

    Most clips run at ω = 1 and meet the adversaries. The rest get a random ω and only the task, which keeps the
    middle of the dial safe. Without a task, the embedding is held near its value at ω = 0 instead.
    """

    title = "Gates"
    changes_backbone = False

    def __init__(
        self,
        runner: Runner,
        task: Task,
        clips: Clips,
        *,
        lr: float,
        strength: float,
        augment: Mapping[str, Callable[[Tensor], Tensor]],
        conditional: Collection[str],
        open_channels: int | None = None,
    ) -> None:
        super().__init__(runner)
        self.task, self.clips, self.strength, self.augment = task, clips, strength, augment
        self.domains = domains = clips.domains
        if conditional and not (task.is_predicted and isinstance(task, LabelTask)):
            raise InputError("A conditional adversary needs a task head and class labels or tags.")
        if augment and runner.main_input is None:
            raise InputError("augment= found no signal in the batch to change: a float tensor such as the waveforms.")
        check_open_channels(runner, task, clips, open_channels)
        self.open_channels, self.narrowed = open_channels, set[str]()
        controller, hardware = controller_of(runner.model), runner.hardware
        # Each domain's gates alone, and then all, since they must also work as a product.
        self.turns = [(domain,) for domain in domains] + [domains] * (len(domains) > 1)
        # Each turn gives other embeddings, and one adversary for all could be fooled by leaks that cancel out.
        self.adversaries = [
            {domain: Adversary(runner.width, clips.counts(domain), self.updater) for domain in turn}
            for turn in self.turns
        ]
        self.prototypes: list[Prototypes] = []
        self.has_unlabelled = False
        if isinstance(task, LabelTask) and task.outputs and clips.targets is not None:
            tags = isinstance(task, Tagging)
            if not tags or task.outputs <= _MOST_TAGS_FOR_PROTOTYPES:
                self.prototypes = [
                    Prototypes(task.outputs, runner.width, multi_label=tags, hardware=hardware) for _ in self.turns
                ]
            self.has_unlabelled = not bool(self.task.labelled(self.task.targets(clips.targets)).all())
        adversaries = [adversary for turn in self.adversaries for adversary in turn.values()]
        self.schedules = [LossWeightSchedule(hardware) for _ in self.turns]
        self.parts = nn.ModuleList([*adversaries, *self.prototypes, *self.schedules])
        self.to(hardware.device)
        self.priors = {
            domain: Prior(task, clips, hardware.device, domain, conditional=domain in conditional) for domain in domains
        }

        # Muon's steps are costly, and the top gates do most of the removing.
        top = [gate for domain in domains for gate in controller.scaling_gates(domain)[-_MUON_GATES:]]
        matrices = dict.fromkeys(weight for gate in top for weight in gate.parameters() if weight.ndim == 2)
        rest = [
            weight for domain in domains for weight in gate_parameters(runner.model, domain) if weight not in matrices
        ]
        self.gate_optimizers = adamw(rest, lr, 0.0, betas=(0.9, 0.99)), Muon(list(matrices), _MUON_RATE_FACTOR * lr)
        self.optimizers = [*self.gate_optimizers, *(adversary.optimizer for adversary in adversaries)]
        self.meter = Meter(self.task, {domain: 1 / len(clips.values_seen(domain)) for domain in domains})

    def start(self, batches: Iterable[Batch]) -> None:
        start_gates(self.runner, self.task, self.clips, batches, self.open_channels)
        self.narrowed = {domain for domain in self.domains if shut_channels(self.runner, domain).any()}
        for turn in self.adversaries:
            for domain, adversary in turn.items():
                if domain in self.narrowed:
                    adversary.expect_few_directions()

    def step(self, batch: Batch, step: Step) -> None:
        # Shifted each epoch, so that the batches of an unshuffled loader meet every turn.
        turn = (step.batch + step.epoch) % len(self.turns)
        on, device = self.turns[turn], self.runner.hardware.device
        clips = len(batch[on[0]])
        # Shutting channels shifts and rescales the embedding, differently at each ω, so only clips at 1 compare.
        by_cosine = not self.task.is_predicted and not self.narrowed.isdisjoint(on)
        fully_on = clips if by_cosine else clips - int(_PARTLY_ON_SHARE * clips + 0.5)
        order = torch.randperm(clips, device=device)
        omega = {domain: torch.rand(clips, device=device).index_fill_(0, order[:fully_on], 1) for domain in on}
        inputs, codes, clean = self._augmented(batch, on)
        schedule = self.schedules[turn]
        reference = None
        if not self.task.is_predicted or self.has_unlabelled or schedule.needs_reference():
            with torch.no_grad():
                reference = self.runner(batch, {})

        logits, embeddings = self.runner(inputs, omega)
        if not self.task.is_predicted:
            assert reference is not None
            scores = None
            if by_cosine:
                loss = _COSINE_WEIGHT * (1 - centred_cosine(embeddings, reference[1]))
            else:
                loss = _DISTANCE_WEIGHT * relative_distance(embeddings, reference[1])
        else:
            targets = self.task.targets(batch[self.task.key])
            loss, scores = self._task_loss(self.task, logits, targets, reference)
            if reference is not None and schedule.needs_reference():
                schedule.add_reference(_errors(self.task, reference[0], targets), self.task.labelled(targets))
            schedule.update(_errors(self.task, logits, targets), self.task.labelled(targets) & clean)
        self.meter.add_value("loss", loss)

        rows, samples = order[:fully_on], []
        ramp = min(1, step.number / (_RAMP_SHARE * step.total))
        push = self.strength * ramp * schedule.factor
        if scores is not None and self.prototypes:
            loss = loss + _SPREAD_WEIGHT * push * self.prototypes[turn].spread(embeddings[rows], scores[rows])
        for domain, adversary in self.adversaries[turn].items():
            sample = embeddings[rows], codes[domain][rows], self.priors[domain].of(scores, clips)[rows]
            penalty, guesses = adversary.penalty(*sample)
            loss = loss + _ADVERSARY_WEIGHT * push / len(on) * penalty
            self.meter.add_adversary(domain, guesses, sample[1])
            samples.append((adversary, sample))

        for optimizer in self.gate_optimizers:
            set_rate(optimizer, cosine_rate(step.number, step.total))
        self.updater.update(loss, *self.gate_optimizers, clip=1.0)
        for adversary, sample in samples:
            adversary.learn(*sample)

    def _augmented(self, batch: Batch, on: Sequence[str]) -> tuple[Batch, dict[str, Tensor], Tensor]:
        """The batch, its domain codes, and which clips are unchanged.

        An augmented clip stands for a microphone never met, so its value of that domain is unknown.
        """
        codes = {domain: batch[domain].long() for domain in on}
        clean = torch.ones_like(codes[on[0]], dtype=torch.bool)
        key = self.runner.main_input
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
        self, task: Task, logits: Tensor | None, targets: Tensor, reference: Outputs | None
    ) -> tuple[Tensor, Tensor | None]:
        """The loss, and each clip's class scores if there are classes."""
        assert logits is not None
        self.meter.add_task(logits, targets)
        loss = task.loss(logits, targets, _LABEL_SMOOTHING)
        if not isinstance(task, LabelTask):
            return loss, None
        scores = task.indicators(targets, logits.shape[1])
        if self.has_unlabelled:  # such a clip is to keep the answer that it gets at ω = 0
            assert reference is not None and reference[0] is not None
            unlabelled = ~task.labelled(targets)
            scores = torch.where(unlabelled[:, None], task.probabilities(reference[0]), scores)
            loss = loss.lerp(mean_over_known(task.soft_losses(logits, scores), unlabelled), unlabelled.float().mean())
        return loss, scores


@torch.no_grad()
def _errors(task: Task, logits: Tensor | None, targets: Tensor) -> Tensor:
    assert logits is not None
    return (logits.argmax(1) != targets).float() if isinstance(task, Classification) else task.loss(logits, targets)
