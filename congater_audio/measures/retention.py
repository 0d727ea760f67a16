"""How much of an embedding's variance survives the gates, apart from the domains."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .folds import FOLDS, fold_numbers
from .probes import principal_axes

_MOST_CLIPS = 20_000
_RIDGES = (0, 1e-3, 1e-2, 1e-1)  # without one, the error has no bound when there are about as many clips as directions


def rebuilt_variance(gated: Tensor, reference: Tensor, codes: Sequence[Tensor], groups: Tensor) -> Tensor:
    """For each clip, how much of its squared distance from the mean in `reference` a linear map rebuilds from `gated`.

    The map learns on other groups' clips. Each domain value's mean is first taken out of both sides, since removing
    that is the point.
    """
    x, y = gated.double(), reference.double()
    for values in (*codes, torch.zeros_like(groups)):
        x, y = centred_within(x, values), centred_within(y, values)
    fold = fold_numbers(groups if len(groups.unique()) > 1 else torch.arange(len(x)), FOLDS, 0)
    errors = y.square().sum(1).repeat(len(_RIDGES), 1)
    for held_out in (fold == number for number in fold.unique() if len(x) > 1):
        rows = (~held_out).nonzero()[:, 0]
        rows = rows[:: 1 + len(rows) // _MOST_CLIPS]
        axes, variances = principal_axes(x[rows])
        points, products = x[held_out] @ axes, (x[rows] @ axes).T @ y[rows] / len(rows)
        for number, ridge in enumerate(_RIDGES):
            rebuilt = points / (variances + ridge * variances.mean()) @ products
            errors[number, held_out] = (rebuilt - y[held_out]).square().sum(1)
    return y.square().sum(1) - errors[errors.sum(1).argmin()]


def share_kept(rebuilt: Tensor, rebuilt_at_zero: Tensor) -> float:
    """Against ω = 0, where few clips already keep a map from rebuilding everything."""
    now, before = rebuilt.sum().item(), rebuilt_at_zero.sum().item()
    return 1.0 if now >= before else now / before if now > 0 else 0.0


def centred_within(x: Tensor, values: Tensor) -> Tensor:
    """Each row less the mean of the rows with its value."""
    _, position, counts = values.unique(return_inverse=True, return_counts=True)
    return x - (x.new_zeros(len(counts), x.shape[1]).index_add_(0, position, x) / counts[:, None])[position]
