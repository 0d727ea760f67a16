"""What a sweep warns about."""

from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from ..labels import UNKNOWN
from ..tasks.base import LabelTask, Task
from .leakage import choose_folds
from .probes import linear_probe
from .results import SweepResult
from .tables import is_share

_LEAST_REMOVAL = 0.25
_NOTABLE_COST = 0.01
_CLEARLY_ABOVE_CHANCE = 0.1
# The commonest classes and values show a tie as well as all of them, and keep its probe small.
_MOST_CLIPS, _MOST_CLASSES, _MOST_VALUES = 20_000, 500, 100


def doubts_about(result: SweepResult, domain: str, *, erases: bool) -> list[str]:
    """What the headline of a domain's line would leave unsaid, at its highest ω."""
    first, last = result.line(domain).iloc[0], result.line(domain).iloc[-1]
    if not last[f"omega[{domain}]"] > 0:
        return []
    found = [_cost(first, last, domain, result.metric or "")]
    if erases and f"leakage[{domain}]" in last:
        found += [_weak_removal(first, last, domain), _hiding(last, domain)]
    return [message for message in found if message is not None]


def _weak_removal(first: pd.Series, last: pd.Series, domain: str) -> str | None:
    before, after, chance = first[f"leakage[{domain}]"], last[f"leakage[{domain}]"], first[f"chance[{domain}]"]
    omega = last[f"omega[{domain}]"]
    reads = f"a probe reads {after:.1%} at ω = {omega:g}, against {before:.1%} at ω = 0 and {chance:.1%} by chance"
    if not first[f"leakage_low[{domain}]"] > chance:
        return f"The leakage of {domain} is within noise of chance even at ω = 0: {reads}. Removal cannot be judged."
    if omega == 1 and after - chance >= _CLEARLY_ABOVE_CHANCE / 2 and last[f"removed[{domain}]"] < _LEAST_REMOVAL:
        return f"Removal of {domain} has failed: {reads}. Leave fewer channels open, or fit on more clips."
    if not last[f"removed_low[{domain}]"] > 0:
        return f"Removal of {domain} is within noise: {reads}. Sweep more clips to tell."
    return None


def _hiding(last: pd.Series, domain: str) -> str | None:
    plain = max(last.get(f"leakage_{probe}[{domain}]", 1.0) for probe in ("linear", "two_layer"))
    if not last[f"leakage_low[{domain}]"] > plain + _CLEARLY_ABOVE_CHANCE / 2:
        return None
    return (
        f"The gates partly hide {domain} instead of removing it: probes read {plain:.1%}, but "
        f"{last[f'leakage[{domain}]']:.1%} once the embeddings are whitened. The default objective erases directions."
    )


def _cost(first: pd.Series, last: pd.Series, domain: str, metric: str) -> str | None:
    """Only for scores of which it is known which way is better."""
    sign, nearest, moves = (1, "low", "rises") if metric.endswith("error_rate") else (-1, "high", "falls")
    if not is_share(metric):
        return None
    if not (sign * last[f"{metric}_change"] > _NOTABLE_COST and sign * last[f"{metric}_change_{nearest}"] > 0):
        return None
    return (
        f"Turning {domain} to {last[f'omega[{domain}]']:g} costs {100 * sign * last[f'{metric}_change']:.1f} points of "
        f"{metric.replace('_', ' ')}: {first[metric]:.1%} {moves} to {last[metric]:.1%}. Use a lower ω, or leave more "
        "channels open."
    )


def _commonest(counts: Tensor, most: int) -> Tensor:
    return counts.topk(min(most, len(counts))).indices


class Tie(NamedTuple):
    """The balanced accuracy with which the label alone predicts a domain, and whether that is clearly above chance."""

    predicted: float
    chance: float
    is_clear: bool


def measure_tie(task: Task, targets: Tensor, codes: Tensor, seed: int) -> Tie | None:
    if not isinstance(task, LabelTask):
        return None
    targets = task.targets(targets)
    rows = task.labelled(targets).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:_MOST_CLIPS]]
    targets, codes = targets[rows], codes[rows]
    if not len(rows):
        return None
    common = _commonest(torch.bincount(codes[codes != UNKNOWN]), _MOST_VALUES)
    folds = choose_folds(None, torch.where(torch.isin(codes, common), codes, UNKNOWN), None, seed)
    if folds is None:
        return None
    if task.kind == "single_label":
        labels = targets[:, None] == _commonest(torch.bincount(targets), _MOST_CLASSES)
    else:
        labels = targets[:, _commonest((targets > 0.5).sum(0), _MOST_CLASSES)] > 0.5
    floor = folds.leakage(linear_probe, None, labels.float(), seed)
    noise = 3 * (folds.chance * (1 - folds.chance) / len(folds.scored_rows)) ** 0.5
    return Tie(floor, folds.chance, floor - folds.chance >= max(_CLEARLY_ABOVE_CHANCE, noise))


def tie_to_label(task: Task, targets: Tensor, codes: Tensor, domain: str, seed: int) -> str | None:
    """Warn if the label alone gives the domain away: an embedding that keeps the one then keeps the other."""
    if (tie := measure_tie(task, targets, codes, seed)) is None or not tie.is_clear:
        return None
    return (
        f"{domain} is tied to the label: the label alone predicts it with {tie.predicted:.1%} balanced accuracy "
        f"(chance {tie.chance:.1%}), so leakage below that must cost accuracy. Train with this domain "
        "as conditional to remove only what the label does not explain."
    )
