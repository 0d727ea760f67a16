"""Class and domain codes, some of which may be unknown."""

import torch
from torch import Tensor

UNKNOWN = -1
"""The code of a clip whose class or domain value is not known."""


def mean_over_known(losses: Tensor, known: Tensor) -> Tensor:
    """The mean of `losses` `[..., batch]` where `known`; 0, and still differentiable, where nothing is."""
    weights = known.to(losses.dtype)
    return ((losses * weights).sum(-1) / weights.sum().clamp(min=1e-12)).mean()


def balancing_weights(counts: Tensor) -> Tensor:
    """Weights that give every class that occurs the same total, and average 1 over the clips."""
    present = counts > 0
    return torch.where(present, counts.sum() / present.sum() / counts.clamp(min=1), 0.0)


def pair_weights(*columns: Tensor) -> Tensor:
    """For each clip, a weight that gives every combination of the columns' values the same total."""
    rows = torch.cat([column.reshape(len(column), -1).float().nan_to_num(UNKNOWN) for column in columns], 1)
    combination = rows.unique(dim=0, return_inverse=True)[1]
    return balancing_weights(torch.bincount(combination))[combination]
