"""Training block gates to put each clip where its matches are.

The projection above them can only drop whole directions, so some of the domain stays in the open ones. The block gates
are not linear, and can take that out too.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...hooks.prefix import Tape, shared_prefix
from ...runtime.batches import Batch
from ...runtime.clips import Clips
from ...runtime.runner import Runner
from ...tasks import Task
from ...training.loop import Objective, Step
from ...training.progress import Meter
from ...training.schedules import cosine_rate
from ...training.updates import adamw, set_rate
from ...wrapper.controls import controller_of, gate_parameters
from ..linear.method import Projections
from ..linear.sample import Augmentation, facts_of
from .muon import Muon
from .start import start_gates

_MUON_GATES, _MUON_RATE_FACTOR = 2, 30
_AUGMENTED_SHARE = 0.3
_TASK_WEIGHT = 0.1  # the matches already have the clip's label, and more of the task crowds out all else
_LABEL_SMOOTHING = 0.1
_FLOOR = 0.003
_BATCHES_WATCHED = 32


class RobustObjective(Objective):
    """Each batch runs at ω = 0 to find its matches, and then with one turn's gates at 1."""

    title = "Gates"
    changes_backbone = False

    def __init__(
        self,
        runner: Runner,
        task: Task,
        clips: Clips,
        solved: Projections,
        *,
        install: Callable[[], None],
        lr: float,
        strength: float,
        augment: Mapping[str, Augmentation],
        compiled: bool,
    ) -> None:
        super().__init__(runner)
        self.task, self.clips, self.solved, self.install = task, clips, solved, install
        self.strength, self.augment, self.compiled = strength, augment, compiled
        self.matchers = {domain: matcher.to(runner.hardware.device) for domain, matcher in solved.matchers.items()}
        self.open_channels = {domain: gate.open_channels for domain, gate in solved.gates.items()}
        domains = tuple(self.matchers)
        # Each domain's gates alone, and then all, since they must also work as a product.
        self.turns = [(domain,) for domain in domains] + [domains] * (len(domains) > 1)
        self.aims = [self._sample_aims(turn).to(runner.hardware.device) for turn in self.turns]
        self.watched: dict[tuple[str, ...], list[tuple[Tensor, dict[str, Tensor]]]] = defaultdict(list)

        # Muon's steps are costly, and the top gates do most of the removing.
        top = [gate for domain in domains for gate in controller_of(runner.model).scaling_gates(domain)[-_MUON_GATES:]]
        matrices = dict.fromkeys(weight for gate in top for weight in gate.parameters() if weight.ndim == 2)
        rest = [weight for name in domains for weight in gate_parameters(runner.model, name) if weight not in matrices]
        self.optimizers = [adamw(rest, lr, 0.0, betas=(0.9, 0.99)), Muon(list(matrices), _MUON_RATE_FACTOR * lr)]
        self.meter = Meter(task, {domain: 1 / len(clips.values_seen(domain)) for domain in domains})

    def start(self, batches: Iterable[Batch]) -> None:
        start_gates(self.runner, tuple(self.matchers))
        self.install()

    def step(self, batch: Batch, step: Step) -> None:
        # Shifted each epoch, so that the batches of an unshuffled loader meet every turn.
        turn = (step.batch + step.epoch) % len(self.turns)
        on, controller = self.turns[turn], controller_of(self.runner.model)
        hooks = [hook for place, hook in controller.hooks.items() if place != "input"]
        taping: Any = nullcontext(Tape()) if self.compiled else shared_prefix(self.runner.model, hooks)
        with taping as tape:
            with torch.no_grad():
                reference = self.runner(batch, {})
                facts = facts_of(batch, reference, self.task, self.clips)
                aims = F.embedding_bag(self.matchers[on[-1]](reference.embedding, facts), self.aims[turn])
            inputs = self._augmented(batch, on)
            tape.rewind() if inputs is batch else tape.clear()
            logits, embeddings = self.runner(inputs, dict.fromkeys(on, 1.0))

        found, weight = self._open_coordinates(embeddings, on, gated=True), self.strength
        if not self.task.is_predicted:  # what stands against removal is then the clip's own embedding
            aims, weight = self._open_coordinates(reference.embedding, on).lerp(aims, min(weight, 1)), 1
        # The logarithm keeps the pull steady as distances shrink, and spares a clip whose matches are wrong.
        distances = (found - aims).square().mean(1)
        loss, shown = weight * (distances + _FLOOR).log().mean(), distances.mean()
        if self.task.is_predicted:
            targets = self.task.targets(batch[self.task.key])
            shown = self.task.loss(logits, targets, _LABEL_SMOOTHING)
            loss = loss + _TASK_WEIGHT * shown
            self.meter.add_task(logits, targets)
        self.meter.add_value("loss", shown)
        self._watch(found.detach(), facts, on, new_epoch=step.batch == 0)
        for optimizer in self.optimizers:
            set_rate(optimizer, cosine_rate(step.number, step.total))
        self.updater.update(loss, *self.optimizers, clip=1.0)

    def _sample_aims(self, on: tuple[str, ...]) -> Tensor:
        """A clip's aim is the mean of its matches' matches, which reach its own value too. This is all but one hop."""
        sample = self.solved.sample
        aims = self._open_coordinates(sample.embeddings.float(), on)
        hops = [self.solved.matchers[domain](sample.embeddings, sample.facts) for domain in on]
        for rows in (2 * hops)[:-1]:
            aims = F.embedding_bag(rows, aims)
        return aims

    def _open_coordinates(self, x: Tensor, on: tuple[str, ...], *, gated: bool = False) -> Tensor:
        """Whitened, in the last projection of those that are on. `gated` says that `x` has been through them."""
        *earlier, last = (domain for domain in self.solved.gates if domain in on)
        for domain in () if gated else earlier:
            x = self.solved.gates[domain](x, torch.ones(()))
        return self.solved.gates[last].coordinates(x)[:, : self.open_channels[last]]

    def _augmented(self, batch: Batch, on: tuple[str, ...]) -> Batch:
        """An augmented clip keeps the aim of the clean one."""
        key = str(self.runner.main_input)
        for domain in filter(self.augment.__contains__, on):
            signal = batch[key]
            rows = torch.randperm(len(signal), device=signal.device)[: max(1, round(_AUGMENTED_SHARE * len(signal)))]
            batch = {**batch, key: signal.index_copy(0, rows, self.augment[domain](signal[rows]))}
        return batch

    def _watch(self, found: Tensor, facts: dict[str, Tensor], on: tuple[str, ...], *, new_epoch: bool) -> None:
        """For the report only: guess each clip's domain from its nearest neighbour among the epoch's latest clips."""
        if new_epoch:
            self.watched.clear()
        watched = self.watched[on] = [(found, facts), *self.watched[on][:_BATCHES_WATCHED]]
        distances = torch.cdist(found, torch.cat([points for points, _ in watched])).fill_diagonal_(torch.inf)
        for domain in on:
            codes = torch.cat([known[domain] for _, known in watched])
            self.meter.add_adversary(domain, codes[distances.argmin(1)], facts[domain])
