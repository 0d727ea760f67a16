"""Whether the label alone gives a domain away. If so, no embedding can keep the one and lose the other."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..measures.folds import Sources, commonest, cross_validation, random_rows, unknown_unless
from ..measures.leakage import run_probes
from ..measures.probes import LINEAR
from ..tasks.base import LabelTask, Task
from ..tasks.numbers import Regression
from ..tasks.tags import TAG_THRESHOLD

# On a large corpus nearly every tie is clear, but one of under ten points costs little accuracy.
_NOTABLE_LEAD = 0.1
# A sample, and the commonest classes and values, show a tie as well as all do. They keep its probe small.
_MOST_CLIPS = 20_000
_MOST_CLASSES = 500
_MOST_VALUES = 100


class Tie(NamedTuple):
    """How well the label alone predicts a domain."""

    predicted: float
    """The balanced accuracy of a probe that sees only the label."""
    chance: float
    is_clear: bool
    """Whether that is clearly above chance, and by ten points or more."""


def measure_tie(task: Task, targets: Tensor | None, codes: Tensor, sources: Sources, seed: int) -> Tie | None:
    """Probe the targets for a domain's `codes`. Returns None without classes, tags or numbers to probe."""
    if targets is None or not isinstance(task, LabelTask | Regression):
        return None
    targets = task.targets(targets)
    rows = random_rows(task.labelled(targets).nonzero()[:, 0], _MOST_CLIPS, seed)
    codes = codes[rows]
    is_common = torch.isin(codes, commonest(codes, _MOST_VALUES))
    folds = cross_validation(unknown_unless(codes, is_common), sources.at(rows), seed)
    if folds is None:
        return None
    reading = run_probes(LINEAR, [(folds, _as_features(task, targets[rows]))], seed)
    is_notable = reading.value - reading.chance >= _NOTABLE_LEAD
    return Tie(reading.value, reading.chance, is_notable and reading.is_clear)


def _as_features(task: Task, targets: Tensor) -> Tensor:
    """Turn classes and tags into columns of 0 and 1. Numbers stay as they are."""
    if isinstance(task, Regression):
        return targets.nan_to_num()
    if targets.ndim == 1:
        return (targets[:, None] == commonest(targets, _MOST_CLASSES)).float()
    has_tag = targets > TAG_THRESHOLD
    commonest_tags = has_tag.sum(0).argsort(descending=True)[:_MOST_CLASSES]
    return has_tag[:, commonest_tags].float()
