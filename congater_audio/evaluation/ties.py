"""Whether the label alone gives a domain away: an embedding that keeps the one then keeps the other."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..measures.folds import Sources, cross_validation, only
from ..measures.leakage import read
from ..measures.probes import LINEAR
from ..tasks.base import LabelTask, Task
from ..tasks.numbers import Regression
from .maps import commonest

_NOTABLE = 0.1
# The commonest classes and values show a tie as well as all of them, and keep its probe small.
_MOST_CLIPS, _MOST_CLASSES, _MOST_VALUES = 20_000, 500, 100


class Tie(NamedTuple):
    """The balanced accuracy with which the label alone predicts a domain, and whether that is clearly above chance."""

    predicted: float
    chance: float
    is_clear: bool


def measure_tie(task: Task, targets: Tensor | None, codes: Tensor, sources: Sources, seed: int) -> Tie | None:
    if targets is None or not isinstance(task, LabelTask | Regression):
        return None
    targets = task.targets(targets)
    rows = task.labelled(targets).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:_MOST_CLIPS]]
    labels, codes = targets[rows], codes[rows]
    folds = cross_validation(only(codes, torch.isin(codes, commonest(codes, _MOST_VALUES))), sources.at(rows), seed)
    if folds is None:
        return None
    if labels.ndim == 1:
        labels = labels[:, None] == commonest(labels, _MOST_CLASSES)
    elif isinstance(task, LabelTask):
        labels = labels[:, (labels > 0.5).sum(0).argsort(descending=True)[:_MOST_CLASSES]] > 0.5
    found = read(LINEAR, [(folds, labels.float().nan_to_num())], seed)
    return Tie(found.value, found.chance, found.value - found.chance >= _NOTABLE and found.is_clear)
