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


def pair_weights(labels: Tensor, *domains: Tensor) -> Tensor:
    """For each clip, a weight that gives every combination of label and domain values the same total.

    Classes and tags count as they are, and numbers by their tercile.
    """
    labels = labels.reshape(len(labels), -1)
    if labels.is_floating_point() and len(labels.unique()) > 3:  # tags are 1, 0 or unknown
        terciles = labels.nanquantile(labels.new_tensor([1 / 3, 2 / 3]), dim=0)
        labels = (labels[:, None] > terciles).sum(1).masked_fill(labels.isnan(), UNKNOWN)
    rows = torch.column_stack([labels.float(), *domains])
    combination = rows.unique(dim=0, return_inverse=True)[1]
    return balancing_weights(torch.bincount(combination))[combination]
