"""How much of an embedding survives the gates, apart from the domains."""

import torch
from torch import Tensor

from ..whitening import whitening

_FOLDS = 5
_MOST_CLIPS = 20_000
_ROUNDING = 1e-11
_RIDGES = (0, 1e-3, 1e-2, 1e-1)  # without one, the error has no bound when there are about as many clips as directions


def rebuilding_errors(gated: Tensor, reference: Tensor, codes: list[Tensor], groups: Tensor) -> Tensor:
    """`[clips, 2]`: each clip's squared error when `reference` is rebuilt from `gated`, and when it is only guessed.

    The rebuilding is linear, and learns on other groups' clips. Each domain value's mean is first taken out of both
    sides, since removing that is the point. So 1 − error / guess is the share of all other variance that is kept.
    """
    x, y = gated.double(), reference.double()
    for values in (*codes, torch.zeros_like(groups)):
        x, y = _centred(x, values), _centred(y, values)
    fold = groups.unique(return_inverse=True)[1] % _FOLDS
    errors = y.square().sum(1).repeat(len(_RIDGES), 1)
    for held_out in (fold == number for number in fold.unique()):
        rows = (~held_out).nonzero()[:, 0]
        rows = rows[:: 1 + len(rows) // _MOST_CLIPS]
        whiten = whitening(x[rows].T @ x[rows], cutoff=_ROUNDING)
        points, slopes, variances = x[held_out] @ whiten, (x[rows] @ whiten).T @ y[rows], whiten.square().sum(0) ** -1
        for number, ridge in enumerate(_RIDGES):
            shrunk = points * variances / (variances + ridge * variances.mean())
            errors[number, held_out] = (shrunk @ slopes - y[held_out]).square().sum(1)
    return torch.stack([errors[errors.sum(1).argmin()], y.square().sum(1)], 1)


def share_kept(errors: Tensor) -> float:
    error, guess = errors.sum(0)
    return (1 - error / guess).clamp(min=0).item()


def _centred(x: Tensor, values: Tensor) -> Tensor:
    _, position, counts = values.unique(return_inverse=True, return_counts=True)
    return x - (x.new_zeros(len(counts), x.shape[1]).index_add_(0, position, x) / counts[:, None])[position]
