"""How much of an embedding's variance survives the gates, apart from that of the domains."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .folds import FOLDS, fold_numbers
from .probes import principal_axes

# This is many times the width of an embedding, so more clips would hardly change the map.
_MOST_CLIPS = 20_000
# Without a ridge, the error has no bound when there are about as many clips as directions.
_RIDGES = (0, 1e-3, 1e-2, 1e-1)


def rebuilt_variance(gated: Tensor, reference: Tensor, domains: Sequence[Tensor], groups: Tensor) -> Tensor:
    """Return for each clip how much of its variance in `reference` a linear map rebuilds from `gated`.

    The map learns from the clips of other groups. The mean of each domain's values is first taken
    out of both sides, since the gates are meant to remove it.
    """
    inputs = gated.double()
    outputs = reference.double()
    all_clips = torch.zeros_like(groups)
    for codes in (*domains, all_clips):
        inputs = centred_within(inputs, codes)
        outputs = centred_within(outputs, codes)
    variances = outputs.square().sum(1)
    if len(inputs) < 2:
        return torch.zeros_like(variances)

    if len(groups.unique()) < 2:
        groups = torch.arange(len(inputs))
    fold_of_clip = fold_numbers(groups, FOLDS, seed=0)
    errors = variances.new_empty(len(_RIDGES), len(inputs))
    for fold in fold_of_clip.unique():
        is_held_out = fold_of_clip == fold
        errors[:, is_held_out] = _held_out_errors(inputs, outputs, is_held_out)
    best_ridge = errors.sum(1).argmin()
    return variances - errors[best_ridge]


def _held_out_errors(inputs: Tensor, outputs: Tensor, is_held_out: Tensor) -> Tensor:
    """Fit a ridge regression on the other clips, and return its squared errors `[ridges, held-out clips]`."""
    learnt = (~is_held_out).nonzero()[:, 0]
    learnt = learnt[:: 1 + len(learnt) // _MOST_CLIPS]
    axes, variances = principal_axes(inputs[learnt])
    covariances = (inputs[learnt] @ axes).T @ outputs[learnt] / len(learnt)
    coordinates = inputs[is_held_out] @ axes
    errors = []
    for ridge in _RIDGES:
        rebuilt = coordinates / (variances + ridge * variances.mean()) @ covariances
        errors.append((rebuilt - outputs[is_held_out]).square().sum(1))
    return torch.stack(errors)


def share_retained(rebuilt: Tensor, rebuilt_at_zero: Tensor) -> float:
    """Return the rebuilt variance as a share, from 0 to 1, of that at ω = 0.

    The whole variance would be the wrong measure: with few clips, no map rebuilds it even at ω = 0.
    """
    now = rebuilt.sum().item()
    before = rebuilt_at_zero.sum().item()
    if now >= before:
        return 1.0
    if now <= 0:
        return 0.0
    return now / before


def centred_within(x: Tensor, codes: Tensor) -> Tensor:
    """Subtract from each row the mean of all rows that have its code."""
    _, value_of_row, counts = codes.unique(return_inverse=True, return_counts=True)
    sums = x.new_zeros(len(counts), x.shape[1]).index_add_(0, value_of_row, x)
    means = sums / counts[:, None]
    return x - means[value_of_row]
