"""Leakage: how well new probes read a column from embeddings, and what share of that is gone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..errors import InputError
from .folds import Folds, Sources, cross_validation, transfer
from .intervals import Statistic, bootstrap_interval, suffixed
from .probes import PROBES, Probe, ProbeProblem, answers, probes_named
from .scores import mean_recall, r_squared

# Within a point of chance there is nothing to remove, and a share of so little would be noise.
_LEAST_LEAKAGE = 0.01


@dataclass(frozen=True)
class Reading:
    """What each probe answered for the scored clips.

    A reading is a `Statistic`: called with some rows, it scores the best probe on those.
    """

    answers: dict[str, Tensor]
    truth: Tensor
    groups: Tensor
    metric: Callable[[Tensor, Tensor], float]
    chance: float
    seed: int

    @cached_property
    def by_probe(self) -> dict[str, float]:
        """Each probe's score on all the clips."""
        return {name: self.metric(answers, self.truth) for name, answers in self.answers.items()}

    def __call__(self, rows: Tensor) -> float:
        best_probe = max(self.by_probe, key=self.by_probe.__getitem__)
        return self.metric(self.answers[best_probe][rows], self.truth[rows])

    @property
    def value(self) -> float:
        """The best probe's score."""
        return max(self.by_probe.values())

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `value`."""
        return bootstrap_interval(self, self.groups, self.seed)

    @property
    def is_clear(self) -> bool:
        """Whether the probe does clearly better than chance.

        The interval alone is not enough, since a few groups can agree by luck. So the score must
        also exceed chance by three standard errors of guessing.
        """
        guessing_error = math.sqrt(self.chance * (1 - self.chance) / len(self.truth))
        least_lead = max(3 * guessing_error, _LEAST_LEAKAGE)
        return self.value - self.chance > least_lead and self.interval[0] > self.chance

    def removed_of(self, before: "Reading") -> Statistic:
        """Return the share of the leakage in `before` that is gone here. It is NaN unless that was clear."""
        if not before.is_clear:
            return lambda rows: math.nan
        return lambda rows: share_removed(before(rows), self(rows), self.chance)

    def cells(self, column: str) -> dict[str, float]:
        """Return cells of a table's row: for `leakage[d]` that column, its two bounds, and `chance[d]`."""
        low, high = self.interval
        _, bracket, subject = column.partition("[")
        return {
            column: self.value,
            suffixed(column, "_low"): low,
            suffixed(column, "_high"): high,
            f"chance{bracket}{subject}": self.chance,
        }


def run_probes(probes: Mapping[str, Probe], problems: Sequence[tuple[Folds, Tensor]], seed: int) -> Reading:
    """Train the probes on every split of each pair of folds and embeddings, and pool their answers.

    Classes are scored by balanced accuracy, and numbers by R².
    """
    by_split = []
    truths = []
    groups = []
    for folds, embeddings in problems:
        for learnt, scored in folds.splits:
            by_split.append(ProbeProblem(embeddings[learnt], folds.targets[learnt], embeddings[scored]))
            truths.append(folds.targets[scored])
            groups.append(folds.groups[scored])
    answered = answers(probes, by_split, seed)
    truth = torch.cat(truths)
    if truth.ndim > 1:
        return Reading(answered, truth, torch.cat(groups), r_squared, chance=0.0, seed=seed)
    return Reading(answered, truth, torch.cat(groups), mean_recall, _chance(by_split, truths), seed)


def _chance(problems: Sequence[ProbeProblem], truths: Sequence[Tensor]) -> float:
    """Return the balanced accuracy of guessing, where each split may have its own number of values."""
    odds = []
    for problem, truth in zip(problems, truths, strict=True):
        values = torch.cat([problem.targets, truth]).unique()
        odds.append(torch.full(truth.shape, 1 / len(values), dtype=torch.float64))
    codes = torch.cat(list(truths))
    weights = 1 / torch.bincount(codes)[codes].double()
    chance = (weights * torch.cat(odds)).sum() / weights.sum()
    return round(chance.item(), 12)  # so that four values give exactly 0.25


def leakage(
    x: Tensor,
    targets: Tensor,
    *,
    learn: tuple[Tensor, Tensor] | None = None,
    groups: Tensor | None = None,
    probe: str | Sequence[str] = "all",
    seed: int = 0,
) -> Reading:
    """Measure how well probes read `targets` from the embeddings `x`.

    Args:
        x: Embeddings `[clips, width]`.
        targets: Codes `[clips]`, or numbers `[clips, columns]`.
        learn: Other embeddings and targets for the probes to learn from. Without them, they are cross-validated.
        groups: The source of each clip of `x`.
        probe: The name of a set of probes, as in `sweep`, or a list of single probes' names.
        seed: For the folds, the probes and the interval.
    """
    if learn is None:
        folds = cross_validation(targets, Sources.of(x, groups), seed)
    else:
        learnt_x, learnt_targets = learn
        if groups is not None:
            groups = torch.cat([groups, torch.full((len(learnt_x),), -1)])
        is_learnt = torch.arange(len(x) + len(learnt_x)) >= len(x)
        x = torch.cat([x, learnt_x])
        folds = transfer(torch.cat([targets, learnt_targets]), Sources.of(x, groups), is_learnt)
    if folds is None:
        raise InputError("A probe needs two values with two different clips each.")
    return run_probes(_chosen_probes(probe), [(folds, x.float())], seed)


def _chosen_probes(probe: str | Sequence[str]) -> dict[str, Probe]:
    if isinstance(probe, str):
        return probes_named(probe)
    return {name: PROBES["all"][name] for name in probe}


def share_removed(before: float, after: float, chance: float) -> float:
    """Return the share of the leakage above chance that is gone, at most 1. It is NaN if there was none."""
    if before - chance > _LEAST_LEAKAGE:
        return (before - max(after, chance)) / (before - chance)
    return math.nan
