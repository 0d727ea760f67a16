"""Class and domain codes, some of which may be unknown, and the weights that balance them."""

from collections.abc import Collection

import torch
from torch import Tensor

UNKNOWN = -1
"""The code of a clip whose class or domain value is not known. In a user's own column, −1 is an ordinary value."""

_FEW_VALUES = 20  # taking so few for classes does little harm, even if they are measurements
_TAG_STATES = 3  # a tag is 1, 0 or unknown


def whole_numbers_are_classes(distinct: Collection[float]) -> bool:
    """Whether a column with these different whole numbers plainly holds classes.

    It does if they are few, or if they look like codes: they start at −1, 0 or 1, and at least half of the numbers up
    to the highest occur. Years, ages and hertz do neither, so the user has to say what they are.
    """
    if len(distinct) <= _FEW_VALUES:
        return True
    return -1 <= min(distinct) <= 1 and max(distinct) <= 2 * len(distinct)


def mean_over_known(losses: Tensor, known: Tensor) -> Tensor:
    """Average `losses` `[..., batch]` over the clips that are `known`. Without any, give a differentiable 0."""
    weights = known.to(losses.dtype)
    means = (losses * weights).sum(-1) / weights.sum().clamp(min=1e-12)
    return means.mean()


def balancing_weights(counts: Tensor) -> Tensor:
    """Give each class a weight, so that all that occur have the same total. The weights average 1 over the clips."""
    occurs = counts > 0
    total_per_class = counts.sum() / occurs.sum()
    return torch.where(occurs, total_per_class / counts.clamp(min=1), 0.0)


def pair_weights(labels: Tensor, *domains: Tensor) -> Tensor:
    """Give each clip a weight, so that every combination of label and domain values has the same total.

    Classes and tags count as they are, and numbers count by their tercile.
    """
    labels = labels.reshape(len(labels), -1)
    if labels.is_floating_point() and len(labels.unique()) > _TAG_STATES:
        labels = _terciles(labels)
    rows = torch.column_stack([labels.float(), *domains])
    _, combinations = rows.unique(dim=0, return_inverse=True)
    return balancing_weights(torch.bincount(combinations))[combinations]


def _terciles(numbers: Tensor) -> Tensor:
    """For each of `numbers` `[clips, columns]`, the third of its column in which it lies: 0, 1, 2 or unknown."""
    edges = numbers.nanquantile(numbers.new_tensor([1 / 3, 2 / 3]), dim=0)
    terciles = (numbers[:, None] > edges).sum(1)
    return terciles.masked_fill(numbers.isnan(), UNKNOWN)
