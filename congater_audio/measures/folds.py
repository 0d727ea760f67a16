"""Which clips a probe learns from, and which it is scored on."""

import math
import warnings
from typing import NamedTuple, Self

import torch
from sklearn.cluster import DBSCAN
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from torch import Tensor

from ..labels import UNKNOWN

FOLDS = 5
_SKETCH_WIDTH, _SAME = 8, 1e-4


class Sources(NamedTuple):
    """Which clips are not independent: those of one group, of one file within it, and copies of an earlier clip."""

    groups: Tensor
    files: Tensor
    is_copy: Tensor

    @classmethod
    def listed(cls, clips: int, groups: Tensor | None = None, files: Tensor | None = None) -> Self:
        """A clip whose group or file is negative stands alone."""
        rows = torch.arange(clips)
        groups, files = (rows if one is None else torch.where(one >= 0, one, -1 - rows) for one in (groups, files))
        return cls(groups, files, torch.zeros(clips, dtype=torch.bool))

    @classmethod
    def of(cls, embeddings: Tensor, groups: Tensor | None = None, files: Tensor | None = None) -> Self:
        """With the copies that the embeddings show, each in its original's group."""
        first = _first_copies(embeddings)
        return cls.listed(len(first), groups, files).at(first)._replace(is_copy=first != torch.arange(len(first)))

    def at(self, rows: Tensor) -> Self:
        return type(self)(*(part[rows] for part in self))


def _first_copies(embeddings: Tensor) -> Tensor:
    """Two runs of one clip differ by rounding, so rows count as the same within 1/10,000 of the usual distance."""
    directions = torch.randn(embeddings.shape[1], _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    x = embeddings.cpu().float()
    sketch, position = ((x - x.mean(0)) @ directions).unique(dim=0, return_inverse=True)
    radius = _SAME * sketch.norm(dim=1).median().item() + 1e-30
    same = torch.from_numpy(DBSCAN(radius, min_samples=1).fit_predict(sketch.double().numpy()))[position]
    rows = torch.arange(len(same))
    return rows.scatter_reduce(0, same, rows, "amin", include_self=False)[same]


class Folds(NamedTuple):
    """Each of `parts` holds the rows to learn from and the rows to score. `targets` are codes, or rows of numbers."""

    parts: list[tuple[Tensor, Tensor]]
    targets: Tensor
    groups: Tensor
    splits_groups: bool = False
    """Whether some value has one group only, whose clips then had to go to several folds."""


def known(targets: Tensor) -> Tensor:
    return targets >= 0 if targets.ndim == 1 else ~targets.isnan().any(1)


def only(targets: Tensor, rows: Tensor) -> Tensor:
    """`targets`, unknown wherever `rows` is False."""
    return torch.where(rows, targets, UNKNOWN) if targets.ndim == 1 else torch.where(rows[:, None], targets, torch.nan)


def count_values(targets: Tensor) -> int:
    return len(targets[known(targets)].unique(dim=0)) if known(targets).any() else 0


def fold_numbers(groups: Tensor, count: int, seed: int) -> Tensor:
    """A fold for each clip, with whole groups dealt out at random."""
    values, position = groups.unique(return_inverse=True)
    return torch.randperm(len(values), generator=torch.Generator().manual_seed(seed))[position] % count


def groups_a_value(targets: Tensor, groups: Tensor) -> float:
    """The fewest groups that a value has, if each group has one value, as a speaker has one gender. Else infinity."""
    if not (rows := known(targets)).any():
        return math.inf
    values, owners = torch.stack([targets[rows].unique(dim=0, return_inverse=True)[1], groups[rows]]).unique(dim=1)
    return int(torch.bincount(values).min()) if len(owners.unique()) == len(owners) < rows.sum() else math.inf


def has_few_examples(targets: Tensor, groups: Tensor) -> bool:
    """Where the groups have one value each, a group is one example, however many clips it has."""
    return groups_a_value(targets, groups) < FOLDS


def cross_validation(
    targets: Tensor, sources: Sources, seed: int, extra: Tensor | None = None, count: int = FOLDS
) -> Folds | None:
    """Score each recording once, by a probe that learnt on other groups. None unless two values have two each.

    The rows where `extra` is True are never scored. Every fold learns from those whose group is not scored at all.
    """
    groups, files, is_copy = sources
    extra = torch.zeros_like(is_copy) if extra is None else extra
    targets = only(targets, ~is_copy & ~(extra & torch.isin(groups, groups[~extra])))
    codes = targets if targets.ndim == 1 else known(targets).long() - 1  # numbers fold as one class does
    values, counts = codes[known(codes)].unique(return_counts=True)
    if int((is_scored := torch.isin(values, codes[~extra])).sum()) > 1:  # further values would only confuse the probe
        counts *= is_scored
    targets = only(targets, torch.isin(codes, values[counts > 1]))
    rows = known(targets).nonzero()[:, 0]
    if extra[rows].all() or count_values(targets) < 2:
        return None
    # A probe cannot be scored on a value that it never met, so a value's only group is split: by files if it can be.
    codes, units, scored = codes[rows], groups[rows], ~extra[rows]
    for finer in (files[rows], rows):
        alone = torch.bincount(torch.stack([codes, units]).unique(dim=1)[0])[codes] == 1
        units = torch.where(alone, units.max() + 1 + finer - finer.min(), units)
    fold = _stratified(codes[scored], units[scored], count, seed)
    parts = [
        (torch.cat([rows[scored][fold != one], rows[~scored]]), rows[scored][fold == one]) for one in fold.unique()
    ]
    return Folds(parts, targets, groups, not torch.equal(units, groups[rows]))


def transfer(targets: Tensor, sources: Sources, learning: Tensor) -> Folds | None:
    """Learn on the rows where `learning` is True, and score the others. None unless they share two values."""
    targets = only(targets, ~sources.is_copy)
    if targets.ndim == 1:
        targets = only(targets, torch.isin(targets, targets[learning]) & torch.isin(targets, targets[~learning]))
    learnt, scored = ((known(targets) & which).nonzero()[:, 0] for which in (learning, ~learning))
    if any(count_values(targets[rows]) < 2 for rows in (learnt, scored)):
        return None
    return Folds([(learnt, scored)], targets, sources.groups)


def _stratified(codes: Tensor, units: Tensor, most: int, seed: int) -> Tensor:
    fold, count = torch.zeros_like(codes), len(units.unique())
    if (folds := min(most, count, int(torch.bincount(codes).max()))) < 2:
        return fold
    grouped = count < len(units)
    splitter = (StratifiedGroupKFold if grouped else StratifiedKFold)(folds, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # a rare value is still scored once a clip
        for number, (_, rows) in enumerate(splitter.split(codes, codes.numpy(), units.numpy() if grouped else None)):
            fold[rows] = number
    return fold
