"""Choosing the clips that a probe learns from, and those that it is scored on."""

import math
import warnings
from typing import NamedTuple, Self

import torch
from sklearn.cluster import DBSCAN
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from torch import Tensor

from ..labels import UNKNOWN

FOLDS = 5
"""Each probe then learns from four fifths of the clips, at five times the cost of one."""

# Different clips do not agree in eight random directions, and a tree search is quick in so few.
_SKETCH_WIDTH = 8
# Two runs of one clip differ by rounding, which stays below this share of the usual distance.
_COPY_DISTANCE = 1e-4


class Sources(NamedTuple):
    """Where each clip comes from. Clips of one group or file are not independent, and copies are not new."""

    groups: Tensor
    files: Tensor
    is_copy: Tensor
    """Whether the clip repeats an earlier one."""

    @classmethod
    def listed(cls, clips: int, groups: Tensor | None = None, files: Tensor | None = None) -> Self:
        """Take groups and files as the data lists them. A clip with a negative code, or none, stands alone."""
        no_copies = torch.zeros(clips, dtype=torch.bool)
        return cls(_filled_in(groups, clips), _filled_in(files, clips), no_copies)

    @classmethod
    def of(cls, embeddings: Tensor, groups: Tensor | None = None, files: Tensor | None = None) -> Self:
        """Do as `listed`, and also find copies by their embeddings. A copy joins its original's group."""
        originals = _originals(embeddings)
        is_copy = originals != torch.arange(len(originals))
        listed = cls.listed(len(originals), groups, files)
        return listed.at(originals)._replace(is_copy=is_copy)

    def at(self, rows: Tensor) -> Self:
        """Return the sources of some of the clips."""
        return type(self)(self.groups[rows], self.files[rows], self.is_copy[rows])


def _filled_in(codes: Tensor | None, clips: int) -> Tensor:
    """Give each clip without a code one that no other clip has."""
    rows = torch.arange(clips)
    if codes is None:
        return rows
    return torch.where(codes >= 0, codes, -1 - rows)


def _originals(embeddings: Tensor) -> Tensor:
    """For each row, find the first row with the same embedding."""
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(embeddings.shape[1], _SKETCH_WIDTH, generator=generator)
    embeddings = embeddings.cpu().float()
    sketches = (embeddings - embeddings.mean(0)) @ directions
    sketches, sketch_of_row = sketches.unique(dim=0, return_inverse=True)

    usual_distance = sketches.norm(dim=1).median().item()
    radius = _COPY_DISTANCE * usual_distance + 1e-30  # DBSCAN refuses a radius of 0
    clusters = DBSCAN(radius, min_samples=1).fit_predict(sketches.double().numpy())
    cluster_of_row = torch.from_numpy(clusters)[sketch_of_row]

    rows = torch.arange(len(embeddings))
    first_rows = rows.scatter_reduce(0, cluster_of_row, rows, "amin", include_self=False)
    return first_rows[cluster_of_row]


class Split(NamedTuple):
    """The rows that a model learns from, and the rows that it is then scored on."""

    learnt: Tensor
    scored: Tensor


class Folds(NamedTuple):
    """The splits of a cross-validation, with the column that is to be read."""

    splits: list[Split]
    targets: Tensor
    """Codes `[clips]`, or numbers `[clips, columns]`."""
    groups: Tensor
    """The units that an interval resamples."""
    divides_a_group: bool = False
    """Whether some value has one group only, whose clips then had to go to several folds."""

    @property
    def scored_rows(self) -> Tensor:
        """The rows that are scored, fold after fold."""
        return torch.cat([split.scored for split in self.splits])


def is_known(targets: Tensor) -> Tensor:
    """Return a mask of the clips whose code, or whole row of numbers, is known."""
    if targets.ndim == 1:
        return targets >= 0
    return ~targets.isnan().any(1)


def unknown_unless(targets: Tensor, mask: Tensor) -> Tensor:
    """Return `targets`, marked as unknown wherever `mask` is False."""
    if targets.ndim == 1:
        return torch.where(mask, targets, UNKNOWN)
    return torch.where(mask[:, None], targets, torch.nan)


def count_values(targets: Tensor) -> int:
    """Count the different values among the known targets."""
    known_targets = targets[is_known(targets)]
    if not len(known_targets):
        return 0
    return len(known_targets.unique(dim=0))


def commonest(codes: Tensor, most: int) -> Tensor:
    """Return the `most` codes that have the most clips."""
    counts = torch.bincount(codes[is_known(codes)])
    return counts.topk(min(most, len(counts))).indices


def random_rows(rows: Tensor, most: int, seed: int) -> Tensor:
    """Draw up to `most` of `rows`, in random order."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    return rows[order[:most]]


def fold_numbers(groups: Tensor, count: int, seed: int) -> Tensor:
    """Deal whole groups out to `count` folds at random, and return each clip's fold."""
    distinct, group_of_clip = groups.unique(return_inverse=True)
    order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed))
    return order[group_of_clip] % count


def fewest_groups_of_a_value(targets: Tensor, groups: Tensor) -> float:
    """Count the groups of the value that has the fewest, if the value is an attribute of the group.

    Gender is an attribute of the speaker: each group has many clips, all with one value. For any
    other column the result is infinity.
    """
    known = is_known(targets)
    if not known.any():
        return math.inf
    _, codes = targets[known].unique(dim=0, return_inverse=True)
    pair_codes, pair_groups = torch.stack([codes, groups[known]]).unique(dim=1)
    has_one_value_a_group = len(pair_groups.unique()) == len(pair_groups)
    has_larger_groups = len(pair_groups) < len(codes)
    if not (has_one_value_a_group and has_larger_groups):
        return math.inf
    return int(torch.bincount(pair_codes).min())


def has_few_examples(targets: Tensor, groups: Tensor) -> bool:
    """Say whether some value has fewer groups than there are folds, while each group has one value.

    Such a group is a single example to a probe, however many clips it has.
    """
    return fewest_groups_of_a_value(targets, groups) < FOLDS


def cross_validation(
    targets: Tensor, sources: Sources, seed: int, extra: Tensor | None = None, count: int = FOLDS
) -> Folds | None:
    """Make folds in which each recording is scored once, by a probe that learnt from other groups.

    Args:
        targets: The column to read.
        sources: The clips' groups, files and copies.
        seed: For dealing the groups out.
        extra: A mask of clips that are never scored. Every fold learns from them, unless their group is scored.
        count: The most folds to make.

    Returns:
        The folds, or None unless two values have two different clips each.
    """
    if extra is None:
        extra = torch.zeros_like(sources.is_copy)
    has_scored_group = torch.isin(sources.groups, sources.groups[~extra])
    targets = unknown_unless(targets, ~sources.is_copy & ~(extra & has_scored_group))

    codes = targets
    if targets.ndim > 1:  # numbers are dealt out as a single class is
        codes = torch.where(is_known(targets), 0, UNKNOWN)
    targets = unknown_unless(targets, torch.isin(codes, _learnable_values(codes, extra)))
    rows = is_known(targets).nonzero()[:, 0]
    if extra[rows].all() or count_values(targets) < 2:
        return None

    units = _indivisible_units(codes[rows], sources.at(rows), rows)
    is_scored = ~extra[rows]
    scored_rows = rows[is_scored]
    fold_of_row = _stratified_folds(codes[scored_rows], units[is_scored], count, seed)
    splits = []
    for fold in fold_of_row.unique():
        learnt = torch.cat([scored_rows[fold_of_row != fold], rows[~is_scored]])
        splits.append(Split(learnt, scored_rows[fold_of_row == fold]))
    divides_a_group = not torch.equal(units, sources.groups[rows])
    return Folds(splits, targets, sources.groups, divides_a_group)


def _learnable_values(codes: Tensor, extra: Tensor) -> Tensor:
    """Return the values that have a clip to learn from beside the one that is scored."""
    values, counts = codes[is_known(codes)].unique(return_counts=True)
    is_learnable = counts > 1
    is_scored = torch.isin(values, codes[~extra])
    if is_scored.sum() > 1:  # values that only the extra clips have would just confuse the probe
        is_learnable &= is_scored
    return values[is_learnable]


def _indivisible_units(codes: Tensor, sources: Sources, rows: Tensor) -> Tensor:
    """Return for each clip the unit that stays whole in one fold. That is its group where possible.

    A probe cannot be scored on a value that it never met. So a value's only group is divided into
    its files, and a value's only file into its clips.
    """
    units = sources.groups
    for smaller_units in (sources.files, rows):
        pair_codes, _ = torch.stack([codes, units]).unique(dim=1)
        has_one_unit = torch.bincount(pair_codes)[codes] == 1
        new_units = units.max() + 1 + smaller_units - smaller_units.min()
        units = torch.where(has_one_unit, new_units, units)
    return units


def _stratified_folds(codes: Tensor, units: Tensor, most: int, seed: int) -> Tensor:
    """Return each clip's fold, with whole units in each and the values spread evenly."""
    fold_of_clip = torch.zeros_like(codes)
    unit_count = len(units.unique())
    fold_count = min(most, unit_count, int(torch.bincount(codes).max()))
    if fold_count < 2:
        return fold_of_clip
    splitter_class = StratifiedKFold
    groups = None
    if unit_count < len(units):
        splitter_class = StratifiedGroupKFold
        groups = units.numpy()
    splitter = splitter_class(fold_count, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # each clip is still scored once
        for fold, (_, rows) in enumerate(splitter.split(codes, codes.numpy(), groups)):
            fold_of_clip[rows] = fold
    return fold_of_clip


def transfer(targets: Tensor, sources: Sources, learning: Tensor) -> Folds | None:
    """Make one split that learns where `learning` is True and scores the other clips.

    Returns None unless the two sides share two values.
    """
    targets = unknown_unless(targets, ~sources.is_copy)
    if targets.ndim == 1:
        is_shared = torch.isin(targets, targets[learning]) & torch.isin(targets, targets[~learning])
        targets = unknown_unless(targets, is_shared)
    learnt = (is_known(targets) & learning).nonzero()[:, 0]
    scored = (is_known(targets) & ~learning).nonzero()[:, 0]
    if count_values(targets[learnt]) < 2 or count_values(targets[scored]) < 2:
        return None
    return Folds([Split(learnt, scored)], targets, sources.groups)


def splits_without_values(codes: Tensor, sources: Sources, count: int, seed: int) -> list[Split]:
    """Make up to `count` splits that are scored on values, and on groups, that they did not learn from.

    A group may have values of several folds, as when one sound is recorded by many microphones.
    Such a group is given to one fold. Only its clips with that fold's values are then scored.
    """
    known = is_known(codes)
    group_folds = fold_numbers(sources.groups, count, seed)
    value_folds = group_folds.masked_scatter(known, fold_numbers(codes[known], count, seed))

    pair_groups, _ = torch.stack([sources.groups, value_folds]).unique(dim=1)
    groups, fold_counts = pair_groups.unique(return_counts=True)
    spans_folds = torch.isin(sources.groups, groups[fold_counts > 1])
    group_folds = torch.where(spans_folds, group_folds, value_folds)

    rows = torch.arange(len(codes))
    splits = []
    for fold in range(count):
        is_learnt = (value_folds != fold) & (group_folds != fold) & ~sources.is_copy
        is_scored = (value_folds == fold) & (group_folds == fold) & ~sources.is_copy
        if is_scored.any():
            splits.append(Split(rows[is_learnt], rows[is_scored]))
    return splits
