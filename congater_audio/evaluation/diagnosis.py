"""What a sweep warns about."""

import torch
from torch import Tensor

from ..labels import UNKNOWN
from ..tasks.base import LabelTask, Task
from .leakage import choose_folds
from .probes import linear_probe
from .results import SweepResult

_LEAST_REMOVAL = 0.25
_CLEARLY_ABOVE_CHANCE = 0.1
# The commonest classes and values show a tie as well as all of them, and keep its probe small.
_MOST_CLIPS, _MOST_CLASSES, _MOST_VALUES = 20_000, 500, 100


def failed_removal(result: SweepResult, domain: str) -> str | None:
    line = result.line(domain)
    if f"leakage[{domain}]" not in line or line[f"omega[{domain}]"].iloc[-1] < 1:
        return None
    leakage, chance = line[f"leakage[{domain}]"], line[f"chance[{domain}]"].iloc[0]
    if leakage.iloc[-1] - chance < _CLEARLY_ABOVE_CHANCE / 2 or result.removed(domain) >= _LEAST_REMOVAL:
        return None
    return (
        f"Removal of {domain} has failed: a probe reads {leakage.iloc[-1]:.1%} at ω = 1, against "
        f"{leakage.iloc[0]:.1%} at ω = 0 and {chance:.1%} by chance. "
        "Train for longer, gate more blocks, or leave fewer channels open."
    )


def _commonest(counts: Tensor, most: int) -> Tensor:
    return counts.topk(min(most, len(counts))).indices


def tie_to_label(task: Task, targets: Tensor, codes: Tensor, domain: str, seed: int) -> str | None:
    """Warn if the label alone gives the domain away: an embedding that keeps the one then keeps the other."""
    if not isinstance(task, LabelTask):
        return None
    targets = task.targets(targets)
    rows = task.labelled(targets).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:_MOST_CLIPS]]
    targets, codes = targets[rows], codes[rows]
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
    if floor - folds.chance < max(_CLEARLY_ABOVE_CHANCE, noise):
        return None
    return (
        f"{domain} is tied to the label: the label alone predicts it with {floor:.1%} balanced accuracy "
        f"(chance {folds.chance:.1%}), so leakage below that must cost accuracy. Train with this domain "
        "as conditional to remove only what the label does not explain."
    )
