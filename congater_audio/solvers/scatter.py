"""Scatter matrices, and the directions in which one outweighs another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..labels import UNKNOWN
from ..whitening import whitening


def scatter(x: Tensor) -> Tensor:
    return x.T @ x / len(x)


def isotropic(matrix: Tensor) -> Tensor:
    """As much scatter, spread over all directions. Adding it is shrinkage, which steadies what few clips cannot."""
    return (matrix.diag().mean() + 1e-30) * torch.eye(len(matrix), dtype=matrix.dtype)


def explained(x: Tensor, column: Tensor, weights: Tensor | None = None) -> Tensor:
    """The least-squares prediction of `x` from a column, about its mean: for codes, each value's. 0 where unknown."""
    weights = x.new_ones(len(x), 1) if weights is None else weights.to(x.dtype)[:, None]
    if column.ndim == 2:
        numbers = (column.double() - column.double().nanmean(0)).nan_to_num()
        numbers = F.normalize(numbers - (numbers * weights).sum(0) / weights.sum(), dim=0)
        basis = numbers @ whitening(numbers.T @ (numbers * weights), cutoff=1e-8)
        return basis @ ((basis * weights).T @ x)
    known, (values, value) = (column != UNKNOWN)[:, None], column.unique(return_inverse=True)
    sums, totals = (x.new_zeros(len(values), one.shape[1]).index_add_(0, value, one) for one in (x * weights, weights))
    centre = sums[values != UNKNOWN].sum(0) / totals[values != UNKNOWN].sum().clamp(min=1e-30)
    return (sums / totals - centre)[value] * known


def ranked(wanted: Tensor, unwanted: Tensor) -> Tensor:
    """The generalised eigenvectors as rows a, by falling aᵀ wanted a / aᵀ unwanted a, with the latter at 1."""
    whiten = torch.linalg.cholesky(unwanted).inverse()
    return torch.linalg.eigh(whiten @ wanted @ whiten.T).eigenvectors.T.flip(0) @ whiten
