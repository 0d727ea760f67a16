"""Leakage: how well new probes read a column, against chance, and what share of that is gone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..errors import InputError
from .folds import Folds, Sources, cross_validation, transfer
from .intervals import Statistic, bootstrap_interval
from .probes import Fold, Probe, answers, probes_named
from .scores import mean_recall, r_squared

_LEAST_EXCESS = 0.01


@dataclass(frozen=True)
class Reading:
    """Each probe's answers for the scored clips. Called with some of their rows, it scores the best probe on those."""

    answers: dict[str, Tensor]
    truth: Tensor
    groups: Tensor
    metric: Callable[[Tensor, Tensor], float]
    chance: float
    seed: int

    @cached_property
    def by_probe(self) -> dict[str, float]:
        return {name: self.metric(found, self.truth) for name, found in self.answers.items()}

    def __call__(self, rows: Tensor) -> float:
        return self.metric(self.answers[max(self.by_probe, key=self.by_probe.__getitem__)][rows], self.truth[rows])

    @property
    def value(self) -> float:
        return max(self.by_probe.values())

    @cached_property
    def interval(self) -> tuple[float, float]:
        return bootstrap_interval(self, self.groups, self.seed)

    @property
    def is_clear(self) -> bool:
        """Above chance by its interval, and by three standard errors of guessing: a few groups can agree by luck."""
        noise = (self.chance * (1 - self.chance) / len(self.truth)) ** 0.5
        return self.value - self.chance > max(3 * noise, _LEAST_EXCESS) and self.interval[0] > self.chance

    def removed_of(self, before: "Reading") -> Statistic:
        """The share of `before` that is gone here, or NaN if that was not clearly above chance."""
        is_clear = before.is_clear
        return lambda rows: share_removed(before(rows), self(rows), self.chance) if is_clear else float("nan")

    def figures(self, name: str, column: str) -> dict[str, float]:
        low, high = self.interval
        figures = {name: self.value, f"{name}_low": low, f"{name}_high": high, "chance": self.chance}
        return {f"{figure}[{column}]" if column else figure: value for figure, value in figures.items()}


def read(probes: Mapping[str, Probe], sets: Sequence[tuple[Folds, Tensor]], seed: int) -> Reading:
    """Train the probes on each set's folds of its embeddings, and pool the answers.

    Classes get balanced accuracy, whose chance is one over the values that a fold has. Numbers get R².
    """
    parts = [(folds, x, *rows) for folds, x in sets for rows in folds.parts]
    found = answers(probes, [Fold(x[a], folds.targets[a], x[b]) for folds, x, a, b in parts], seed)
    truth = torch.cat([folds.targets[scored] for folds, _, _, scored in parts])
    groups = torch.cat([folds.groups[scored] for folds, _, _, scored in parts])
    if truth.ndim > 1:
        return Reading(found, truth, groups, r_squared, 0.0, seed)
    values = torch.cat([torch.full_like(b, len(folds.targets[torch.cat([a, b])].unique())) for folds, _, a, b in parts])
    weights = 1 / torch.bincount(truth)[truth].double()
    return Reading(found, truth, groups, mean_recall, round(float((weights / values).sum() / weights.sum()), 12), seed)


def leakage(
    x: Tensor,
    targets: Tensor,
    *,
    learn: tuple[Tensor, Tensor] | None = None,
    groups: Tensor | None = None,
    probe: str | Sequence[str] = "all",
    seed: int = 0,
) -> Reading:
    """Read `targets` from `x`, cross-validated or after learning on the embeddings and targets in `learn`."""
    probes = probes_named(probe) if isinstance(probe, str) else {name: probes_named("all")[name] for name in probe}
    if learn is None:
        folds = cross_validation(targets, Sources.of(x, groups), seed)
    else:
        groups = None if groups is None else torch.cat([groups, torch.full((len(learn[0]),), -1)])
        learning, x = torch.arange(len(x) + len(learn[0])) >= len(x), torch.cat([x, learn[0]])
        folds = transfer(torch.cat([targets, learn[1]]), Sources.of(x, groups), learning)
    if folds is None:
        raise InputError("A probe needs two values with two different clips each.")
    return read(probes, [(folds, x.float())], seed)


def share_removed(before: float, after: float, chance: float) -> float:
    """The share of the above-chance leakage that is gone: 0 for none, 1 for all, NaN if there was none to remove."""
    return (before - max(after, chance)) / (before - chance) if before - chance > _LEAST_EXCESS else float("nan")
