"""The default: the linear method's projection, and the paper's scaling gates trained below it.

The projection can only drop whole directions, so some of the domain stays in the open ones. Gates behind the blocks are
not linear, and learn to move each clip, in those directions, to a target that holds its content and no one value: the
mean of its neighbours' neighbours.
"""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ..gates.projection import ProjectionGate
from ..gates.recentring import OMEGAS, RecentringGate
from ..gates.scaling import ScalingGate
from ..runtime.batches import Batch, Replay
from ..runtime.clips import SAMPLED_CLIPS, Clips
from ..runtime.runner import Runner, training_mode
from ..solvers.neighbours import neighbour_leakage
from ..solvers.nuisance import content_points
from ..tasks import Task
from ..training.loop import History, LoopOptions, Objective, Step, train
from ..training.meter import Meter
from ..training.schedules import cosine_rate
from ..training.updates import adamw, load_weights, set_rate
from ..wrapper.controls import controller_of, gate_parameters
from ..wrapper.taps import last_gated_block, tapping
from .base import METHODS, FittedPlace, check_numbers, place_of
from .erasing import LinearMethod, projections_at

FEWEST_CLIPS = 1600
"""Block gates are trained by default from this many clips on. On fewer they have not beaten the projection."""
_ROWS = "(rows)"
_FRAMES, _FEWEST_EPOCHS, _MOST_EPOCHS = 500_000, 3, 12
_HELD_OUT_EVERY, _PATIENCE, _LEAST_GAIN = 10, 2, 0.02
_MOST_LEAKAGE_LEFT = 0.9  # of the projection's, so that a tie goes to the cheaper model
_TASK_WEIGHT = 0.1  # the neighbours already have the clip's label, and more of the task crowds out all else
_LABEL_SMOOTHING, _FLOOR = 0.1, 0.003
_OPEN, _MOSTLY_CLOSED, _SHUT = 2.0, -2.0, -200.0
_RECENTRING_CLIPS = 64  # each clip is compared with itself, so few are enough


@METHODS.register("robust")
@dataclass(frozen=True, kw_only=True)
class RobustMethod(LinearMethod):
    epochs: int | None = None
    """By default, held-out clips decide how long the block gates learn, and whether they stay."""
    lr: float = 1e-2
    strength: float = 1.0

    def check(self, domains: Sequence[str]) -> None:
        check_numbers(self.epochs, lr=self.lr, strength=self.strength)
        super().check(domains)

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        place = place_of(runner, self.on_frames)
        gates, frames = self.solve(runner, clips, place, options), _frames_a_clip(runner)
        most = SAMPLED_CLIPS if self.epochs else min(max(_FRAMES // _FEWEST_EPOCHS // frames, 128), SAMPLED_CLIPS)
        # Among few clips the target misses much of the content. Single frames have no target at all.
        is_promising = clips.count >= FEWEST_CLIPS and not self.reads_frames(runner)
        batches = clips.replay(runner, most) if self.epochs or is_promising else []
        if not self.epochs and len(batches) < 2:
            self.place_gates(runner, place, gates)
            return []
        objective = BlockGates(
            self, runner, clips, place, gates, [dict(one) if options.compile else one for one in batches]
        )
        epochs = self.epochs or min(max(_FRAMES // frames // min(most, clips.count), _FEWEST_EPOCHS), _MOST_EPOCHS)
        history = train(objective, replace(clips, loader=objective.learning, transform=None), epochs, options)
        if not self.epochs:
            options.notes.append(objective.keep_best(history))
        _recentre(runner, clips, place, Replay(batches))
        return history


class BlockGates(Objective):
    """Steps go in turn to each domain alone and to all together, since the gates must also work as a product."""

    title = "Gates"
    changes_backbone = False
    best_weights: Tensor

    def __init__(
        self,
        method: RobustMethod,
        runner: Runner,
        clips: Clips,
        place: FittedPlace,
        solved: Mapping[str, ProjectionGate],
        batches: Sequence[Any],
    ) -> None:
        super().__init__(runner)
        self.method, self.clips, self.place, self.solved, self.task = method, clips, place, solved, runner.task
        self.batches, self.controller = batches, controller_of(runner.model)
        self.held_out = [] if method.epochs else batches[1::_HELD_OUT_EVERY]
        self.learning = Replay(one for at, one in enumerate(batches) if method.epochs or at % _HELD_OUT_EVERY != 1)
        self.controller.add_scaling_gates(clips.domains)
        self.weights = [weight for domain in clips.domains for weight in gate_parameters(runner.model, domain)]
        self.were_trained = any(not one.is_untrained() for d in solved for one in self.controller.scaling_gates(d))
        self.optimizers = [adamw(self.weights, method.lr, 0.0, betas=(0.9, 0.99))]
        self.meter = Meter(self.task, clips.chances())
        self.register_buffer("best_weights", parameters_to_vector(self.weights).detach())  # so checkpoints hold it

    @torch.no_grad()
    def start(self, batches: Iterable[Batch]) -> None:
        self.method.place_gates(self.runner, self.place, self.solved, trains_blocks=True)
        self._find_targets()
        placed = self.controller.placed()
        self._remove_block_gates()
        self.loss_without = self.validate([]).get("valid_loss", math.inf)
        self.controller.set_gates(self.controller.domains, placed)
        self.controller.default_to_normalize()
        self._start_biases()

    def step(self, batch: Batch, step: Step) -> None:
        turn = self.turns[step.number % len(self.turns)]
        loss, found, logits = self._loss(batch, turn)
        self.meter.add_value("loss", loss)
        if self.task.is_predicted:
            self.meter.add_task(logits, self.task.targets(batch[self.task.key]))
        # For the report only: each clip's value is guessed from its nearest neighbour among the closed form's clips.
        distances = torch.cdist(found.detach(), self.plain[turn]).scatter(1, batch[_ROWS][:, None], torch.inf)
        for domain in turn:
            self.meter.add_adversary(domain, self.codes[domain][distances.argmin(1)], self.codes[domain][batch[_ROWS]])
        set_rate(self.optimizers[0], cosine_rate(step.number, step.total))
        self.updater.update(loss, *self.optimizers, clip=1.0)

    @torch.no_grad()
    def validate(self, history: History) -> dict[str, float]:
        if not self.held_out:
            return {}
        losses = torch.stack([self._loss(batch, turn)[0] for batch in self.held_out for turn in self.turns])
        loss = statistics.mean(self.runner.hardware.from_all(losses.mean().item()))
        if all(loss < figures["valid_loss"] for figures in history):
            self.best_weights = parameters_to_vector(self.weights)
        return {"valid_loss": loss}

    def is_done(self, history: History) -> bool:
        losses = [figures["valid_loss"] for figures in history if self.held_out]
        return len(losses) > _PATIENCE and min(losses[-_PATIENCE:]) > min(losses[:-_PATIENCE]) - _LEAST_GAIN

    def keep_best(self, history: History) -> str:
        best = min(history, key=itemgetter("valid_loss"))
        load_weights(self.weights, self.best_weights)
        if not (best["valid_loss"] < self.loss_without - _LEAST_GAIN and self._leaks_less()):
            self._remove_block_gates()
            earlier = " Those of an earlier fit, which they started from, are gone too." * self.were_trained
            return f"Block gates did not beat the projection alone, and are left out.{earlier}"
        return (
            f"The block gates keep their weights of epoch {best['epoch']} of {len(history)}, whose loss on held-out "
            f"clips is {best['valid_loss']:.2f}, against {self.loss_without:.2f} for the projection alone."
        )

    def _leaks_less(self) -> bool:
        """With all dials on. The loss also falls when the domain is only made small, so it cannot decide alone."""
        turn = self.turns[-1]
        sample = self.numbered.collect(self.runner, [dict.fromkeys(turn, 1.0)], [self.place], None)
        gated = self._open_coordinates(sample.taps[self.place][0].to(self.runner.hardware.device), turn)
        before, after = (
            sum(neighbour_leakage(x.cpu(), sample.columns[domain], sample.groups()) for domain in turn)
            for x in (self.plain[turn][sample.columns[_ROWS]], gated)
        )
        return after < _MOST_LEAKAGE_LEFT * before

    def _remove_block_gates(self) -> None:
        for domain in self.clips.domains:
            self.controller.remove_gates(domain, ScalingGate.kind)

    def _loss(self, batch: Batch, turn: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor | None]:
        logits, embeddings = self.runner(batch, dict.fromkeys(turn, 1.0), self.place)
        found, targets = self._open_coordinates(embeddings, turn), self.targets[turn][batch[_ROWS]]
        # The logarithm keeps the pull steady as distances shrink, and spares a clip whose neighbours are wrong.
        loss = ((found - targets).square().mean(1) + _FLOOR).log().mean()
        if self.task.is_predicted:
            task_loss = self.task.loss(logits, self.task.targets(batch[self.task.key]), _LABEL_SMOOTHING)
            loss = self.method.strength * loss + _TASK_WEIGHT * task_loss
        return loss, found, logits

    def _open_coordinates(self, x: Tensor, turn: tuple[str, ...]) -> Tensor:
        return self.gates[turn[-1]].coordinates(x)[:, : self.counts[turn[-1]]]

    def _find_targets(self) -> None:
        """Each batch gets its clips' rows in the tables, which hold all processes' clips."""
        runner, hardware = self.runner, self.runner.hardware
        sizes = [len(one[self.clips.domains[0]]) for one in self.batches]
        first = sum(hardware.from_all(sum(sizes))[: hardware.rank])
        for batch, rows in zip(self.batches, torch.arange(first, first + sum(sizes)).split(sizes), strict=True):
            batch[_ROWS] = rows.to(hardware.device)
        self.numbered = replace(self.clips, loader=Replay(self.batches), keep=(*self.clips.keep, _ROWS), transform=None)
        sample = self.numbered.collect(runner, [{}], [self.place], None)
        order, problems = sample.columns[_ROWS].argsort(), self.method.problems(runner, sample, self.place)
        self.gates = {name: gate for name, gate in projections_at(runner, self.place).items() if name in problems}
        self.counts = {name: gate.open_channels for name, gate in self.gates.items()}
        self.turns = [(domain,) for domain in self.clips.domains] + [tuple(self.gates)] * (len(self.gates) > 1)
        problems = {name: problems[name].of(order) for name in self.gates}
        self.codes = {name: one.codes.to(hardware.device) for name, one in problems.items()}
        neighbours = {name: one.neighbours(content_points(one)) for name, one in problems.items()}
        self.plain, self.targets = {}, {}
        for turn in self.turns:
            x = sample.taps[self.place][0][order].to(hardware.device)
            for domain in turn:
                x = self.gates[domain](x, torch.ones(()))
            plain = targets = self._open_coordinates(x, turn)
            for domain in 2 * turn:  # the second hop reaches the clip's own value too
                targets = neighbours[domain].mean(targets.cpu()).to(x.device)
            if not self.task.is_predicted:  # what stands against removal is then the clip's own embedding
                targets = plain.lerp(targets, min(self.method.strength, 1))
            self.plain[turn], self.targets[turn] = plain, targets

    def _start_biases(self) -> None:
        """A new top gate starts mostly closed, provided that a normalisation behind it restores the embedding's size.

        The paper's bias of 5 saturates the sigmoid, where a gate can only lower features, and learns slowly. Below 0
        the sigmoid is close to an exponential, which can raise one feature as far as it lowers another.
        """
        stacks = [self.controller.scaling_gates(domain) for domain in self.clips.domains]
        fresh = [gates for gates in stacks if all(gate.is_untrained() for gate in gates)]

        def embeddings_from(top_bias: float) -> Tensor:
            for gates in fresh:
                for gate in gates:
                    gate.bias.fill_(top_bias if gate is gates[-1] else _OPEN)
            return self.runner(self.batches[0], dict.fromkeys(self.clips.domains, 1.0), self.place).embedding

        if fresh and self.controller.options.init_bias is None:
            half_open, shut = embeddings_from(0.0), embeddings_from(_SHUT)
            if (embeddings_from(_MOSTLY_CLOSED) - half_open).norm() > 0.1 * (shut - half_open).norm():
                embeddings_from(_OPEN)


@torch.no_grad()
def _frames_a_clip(runner: Runner) -> int:
    block = last_gated_block(runner.model)
    with training_mode(runner.model, False), tapping(runner.model, [block]) as tapped:
        runner(runner.example, {})
    return tapped.frames(block).states.shape[1]


def _recentre(runner: Runner, clips: Clips, place: FittedPlace, batches: Replay) -> None:
    """Take out the shift that block gates give to every embedding below ω = 1.

    Training sees only the directions that are open at 1, and moves the mean freely in the others. The shift is taken
    out in front of all projections, so that each reads embeddings like those that it was fitted on.
    """
    controller, projections = controller_of(runner.model), projections_at(runner, place)
    few = Replay(batches[:: 1 + sum(len(one[clips.domains[0]]) for one in batches) // _RECENTRING_CLIPS])
    for domain in projections:
        controller.remove_gates(domain, ProjectionGate.kind)
    try:
        for domain in filter(controller.scaling_gates, clips.domains):
            settings = [{domain: omega} for omega in (0.0, *OMEGAS)]
            plain, *turned = runner.collect(few, settings, [place], logits=False, title="Recentring").taps[place]
            gate = RecentringGate(plain.shape[1])
            gate.drifts.copy_((torch.stack(turned) - plain).mean(1))
            controller.add_gate(domain, gate, place)
    finally:
        for domain, projection in projections.items():
            controller.add_gate(domain, projection, place)
