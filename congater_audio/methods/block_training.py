"""Training the paper's scaling gates behind the blocks, below a projection that stays fixed.

A projection can only drop whole directions, so some of the domain stays in the open ones. Block gates are not linear.
They learn to move each clip, in those directions, to a target that holds its content and no single value of the
domain: the mean of its neighbours' neighbours. There is no adversary.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ..gates.scaling import ScalingGate
from ..runtime.batches import Batch, Replay
from ..runtime.clips import Clips
from ..runtime.runner import Runner
from ..solvers.erasing import neighbours_of
from ..solvers.neighbours import neighbour_leakage
from ..training.loop import History, Objective, Step
from ..training.meter import Meter
from ..training.schedules import cosine_rate
from ..training.updates import adamw, load_weights, set_rate
from ..wrapper.controls import controller_of, gate_parameters
from .base import FittedPlace
from .erasing import DialGates, LinearMethod, projections_at

Turn: TypeAlias = tuple[str, ...]
"""The domains whose dials are at 1 in a step, in the order in which their projections act."""

_ROWS = "(rows)"  # the key under which a batch holds its clips' rows in the tables of targets

_HELD_OUT_EVERY = 10  # batches; the loss compares each clip with its own target, so a tenth is enough
_PATIENCE = 2  # epochs; a training has only a few
_LEAST_GAIN = 0.02  # the loss is a logarithm, so this is 2% of the squared distance
_MOST_LEAKAGE_LEFT = 0.9  # of the projection's, so that a tie goes to the cheaper model

_TASK_WEIGHT = 0.1  # the neighbours already have the clip's label, and more of the task crowds out all else
_LABEL_SMOOTHING = 0.1  # without it, the task's loss would go on pushing the classes apart
_DISTANCE_FLOOR = 0.003  # keeps the logarithm from pulling hardest at clips that have arrived

_OPEN_BIAS = 2.0  # passes 88%, and lies where the sigmoid still has a slope
_MOSTLY_CLOSED_BIAS = -2.0  # here the sigmoid is close to an exponential
_SHUT_BIAS = -200.0  # passes exactly nothing in float32
_NEGLIGIBLE_CHANGE = 0.1  # of what shutting the gate does to the embedding


class _Goal(NamedTuple):
    """For one turn, every clip's open coordinates without block gates, and where the gates are to move them."""

    start: Tensor
    target: Tensor


class _Pass(NamedTuple):
    loss: Tensor
    coordinates: Tensor
    logits: Tensor | None


class BlockGateObjective(Objective):
    """Steps go in turn to each domain alone and to all together, since the gates must also work as a product.

    Args:
        runner: Runs the wrapped model.
        clips: Those that the projections were fitted on.
        place: Where the projections sit.
        batches: This process's share of the clips to train on, already on the device.
        method: It installs `dials` when training starts.
        dials: Each domain's gates from the closed form.
        lr: The peak learning rate.
        strength: The weight of removal against the task.
        holds_out: Whether some batches are held out, to stop early and to judge the gates.
    """

    title = "Gates"
    changes_backbone = False
    best_weights: Tensor

    def __init__(
        self,
        runner: Runner,
        clips: Clips,
        place: FittedPlace,
        *,
        batches: Sequence[Any],
        method: LinearMethod,
        dials: Mapping[str, DialGates],
        lr: float,
        strength: float,
        holds_out: bool,
    ) -> None:
        super().__init__(runner)
        self.task = runner.task
        self.controller = controller_of(runner.model)
        self.domains = clips.domains
        self.place = place
        self.method = method
        self.dials = dials
        self.strength = strength

        self.batches = batches
        self.numbered_clips = replace(clips, loader=Replay(batches), keep=(*clips.keep, _ROWS), transform=None)
        self.training_batches = Replay()
        self.held_out_batches = Replay()
        for position, batch in enumerate(batches):
            if holds_out and position % _HELD_OUT_EVERY == 1:
                self.held_out_batches.append(batch)
            else:
                self.training_batches.append(batch)

        self.controller.add_scaling_gates(self.domains)
        self.had_trained_gates = not all(self._is_untrained(domain) for domain in self.domains)
        self.weights = [weight for domain in self.domains for weight in gate_parameters(runner.model, domain)]
        self.optimizers = [adamw(self.weights, lr, 0.0, betas=(0.9, 0.99))]
        self.meter = Meter(self.task, clips.chances())
        # As a buffer, it is part of each checkpoint.
        self.register_buffer("best_weights", parameters_to_vector(self.weights).detach())

    @torch.no_grad()
    def start(self, batches: Iterable[Batch]) -> None:
        self.method.place_gates(self.runner, self.place, self.dials, trains_blocks=True)
        self._number_clips()
        with without_gates(self.runner, self.domains, ScalingGate.kind):
            self._set_goals()
            self.loss_without_gates = self._held_out_loss() if self.held_out_batches else math.inf
        self.controller.default_to_normalize()
        self._start_biases()

    def step(self, batch: Batch, step: Step) -> None:
        turn = self.turns[step.number % len(self.turns)]
        outcome = self._run(batch, turn)
        self._report(batch, turn, outcome)
        set_rate(self.optimizers[0], cosine_rate(step.number, step.total))
        self.updater.update(outcome.loss, *self.optimizers, clip=1.0)

    @torch.no_grad()
    def validate(self, history: History) -> dict[str, float]:
        if not self.held_out_batches:
            return {}
        loss = self._held_out_loss()
        if all(loss < epoch["valid_loss"] for epoch in history):
            self.best_weights = parameters_to_vector(self.weights)
        return {"valid_loss": loss}

    def is_done(self, history: History) -> bool:
        if not self.held_out_batches or len(history) <= _PATIENCE:
            return False
        losses = [epoch["valid_loss"] for epoch in history]
        recent_best = min(losses[-_PATIENCE:])
        earlier_best = min(losses[:-_PATIENCE])
        return recent_best > earlier_best - _LEAST_GAIN

    def keep_best(self, history: History) -> str:
        """Keep the best epoch's gates if they beat the projection alone, or else none. Give a sentence on that."""
        best = min(history, key=lambda epoch: epoch["valid_loss"])
        load_weights(self.weights, self.best_weights)
        lowers_loss = best["valid_loss"] < self.loss_without_gates - _LEAST_GAIN
        if lowers_loss and self._leaks_less():
            return (
                f"The block gates keep their weights of epoch {best['epoch']} of {len(history)}, whose loss on "
                f"held-out clips is {best['valid_loss']:.2f}, against {self.loss_without_gates:.2f} for the "
                "projection alone."
            )
        for domain in self.domains:
            self.controller.remove_gates(domain, ScalingGate.kind)
        sentence = "Block gates did not beat the projection alone, and are left out."
        if self.had_trained_gates:
            sentence += " Those of an earlier fit, which they started from, are gone too."
        return sentence

    def _run(self, batch: Batch, turn: Turn) -> _Pass:
        logits, embeddings = self.runner(batch, dict.fromkeys(turn, 1.0), self.place)
        coordinates = self._open_coordinates(embeddings, turn)
        targets = self.goals[turn].target[batch[_ROWS]]
        squared_distances = (coordinates - targets).square().mean(1)
        # The logarithm keeps the pull steady as distances shrink, and spares a clip whose neighbours are wrong.
        loss = (squared_distances + _DISTANCE_FLOOR).log().mean()
        if self.task.is_predicted:
            task_loss = self.task.loss(logits, self.task.targets(batch[self.task.key]), _LABEL_SMOOTHING)
            loss = self.strength * loss + _TASK_WEIGHT * task_loss
        return _Pass(loss, coordinates, logits)

    def _open_coordinates(self, embeddings: Tensor, turn: Turn) -> Tensor:
        """The white coordinates that the turn's last projection leaves open."""
        last = turn[-1]
        return self.projections[last].coordinates(embeddings)[:, : self.open_counts[last]]

    def _held_out_loss(self) -> float:
        losses = [self._run(batch, turn).loss for batch in self.held_out_batches for turn in self.turns]
        return statistics.mean(self.runner.hardware.from_all(torch.stack(losses).mean().item()))

    def _report(self, batch: Batch, turn: Turn, outcome: _Pass) -> None:
        """The "adversary" that is shown guesses each clip's value from the nearest other clip without block gates."""
        self.meter.add_value("loss", outcome.loss)
        if self.task.is_predicted:
            self.meter.add_task(outcome.logits, self.task.targets(batch[self.task.key]))
        rows = batch[_ROWS]
        distances = torch.cdist(outcome.coordinates.detach(), self.goals[turn].start)
        nearest_rows = distances.scatter(1, rows[:, None], torch.inf).argmin(1)
        for domain in turn:
            self.meter.add_adversary(domain, self.codes[domain][nearest_rows], self.codes[domain][rows])

    def _leaks_less(self) -> bool:
        """Judge with all dials on. The loss also falls when a domain is only made small, so it cannot decide alone."""
        turn = self.turns[-1]
        sample = self.numbered_clips.collect(self.runner, [dict.fromkeys(turn, 1.0)], [self.place], None)
        embeddings = sample.taps[self.place][0].to(self.runner.hardware.device)

        def leakage(coordinates: Tensor) -> float:
            return sum(neighbour_leakage(coordinates.cpu(), sample.columns[domain], sample.groups()) for domain in turn)

        without_block_gates = leakage(self.goals[turn].start[sample.columns[_ROWS]])
        with_block_gates = leakage(self._open_coordinates(embeddings, turn))
        return with_block_gates < _MOST_LEAKAGE_LEFT * without_block_gates

    def _number_clips(self) -> None:
        """Give each batch its clips' rows in the tables of goals, which hold the clips of all processes."""
        hardware = self.runner.hardware
        sizes = [len(batch[self.domains[0]]) for batch in self.batches]
        clips_by_process = hardware.from_all(sum(sizes))
        first_row = sum(clips_by_process[: hardware.rank])
        for batch, size in zip(self.batches, sizes, strict=True):
            batch[_ROWS] = torch.arange(first_row, first_row + size, device=hardware.device)
            first_row += size

    def _set_goals(self) -> None:
        """Settle the turns and each clip's targets. The block gates must be out of the model meanwhile."""
        device = self.runner.hardware.device
        plain = self.numbered_clips.collect(self.runner, [{}], [self.place], None)
        problems = self.method.problems(self.runner, plain, self.place)
        in_row_order = plain.columns[_ROWS].argsort()

        self.projections = {}
        self.open_counts = {}  # asking a gate would make each step wait for the GPU
        self.codes = {}
        neighbours = {}
        for domain, projection in projections_at(self.runner, self.place).items():
            if domain in problems:
                problem = problems[domain].of(in_row_order)
                self.projections[domain] = projection
                self.open_counts[domain] = projection.open_channels
                self.codes[domain] = problem.codes.to(device)
                neighbours[domain] = neighbours_of(problem)

        self.turns: list[Turn] = [(domain,) for domain in self.domains]
        if len(self.projections) > 1:
            self.turns.append(tuple(self.projections))

        self.goals = {}
        for turn in self.turns:
            start = self._coordinates_of_all_clips(turn)
            target = start.cpu()
            for domain in 2 * turn:  # the second hop reaches the clip's own value too
                target = neighbours[domain].mean(target)
            target = target.to(device)
            if not self.task.is_predicted:  # what stands against removal is then the clip's own embedding
                target = start.lerp(target, min(self.strength, 1))
            self.goals[turn] = _Goal(start, target)

    def _coordinates_of_all_clips(self, turn: Turn) -> Tensor:
        sample = self.numbered_clips.collect(self.runner, [dict.fromkeys(turn, 1.0)], [self.place], None)
        embeddings = sample.taps[self.place][0][sample.columns[_ROWS].argsort()]
        return self._open_coordinates(embeddings.to(self.runner.hardware.device), turn)

    def _is_untrained(self, domain: str) -> bool:
        return all(gate.is_untrained() for gate in self.controller.scaling_gates(domain))

    def _start_biases(self) -> None:
        """Start a new top gate mostly closed, provided that a normalisation behind it restores the embedding's size.

        The paper's bias of 5 saturates the sigmoid, where a gate can only lower features, and learns slowly. Below 0
        the sigmoid is close to an exponential, which can raise one feature as far as it lowers another.
        """
        new_domains = [domain for domain in self.domains if self._is_untrained(domain)]
        if not new_domains or self.controller.options.init_bias is not None:
            return

        def set_biases(top_bias: float) -> None:
            for domain in new_domains:
                *lower_gates, top_gate = self.controller.scaling_gates(domain)
                for gate in lower_gates:
                    gate.bias.fill_(_OPEN_BIAS)
                top_gate.bias.fill_(top_bias)

        def embeddings_with(top_bias: float) -> Tensor:
            set_biases(top_bias)
            return self.runner(self.batches[0], dict.fromkeys(self.domains, 1.0), self.place).embedding

        half_open = embeddings_with(0.0)
        change_when_shut = (embeddings_with(_SHUT_BIAS) - half_open).norm()
        change_when_mostly_closed = (embeddings_with(_MOSTLY_CLOSED_BIAS) - half_open).norm()
        is_normalised = change_when_mostly_closed <= _NEGLIGIBLE_CHANGE * change_when_shut
        set_biases(_MOSTLY_CLOSED_BIAS if is_normalised else _OPEN_BIAS)


@contextmanager
def without_gates(runner: Runner, domains: Sequence[str], kind: str) -> Iterator[None]:
    """Inside the block, `domains` have no gates of this kind. Afterwards all gates are back in their order."""
    controller = controller_of(runner.model)
    gates = controller.placed()
    for domain in domains:
        controller.remove_gates(domain, kind)
    try:
        yield
    finally:
        controller.set_gates(controller.domains, gates)
