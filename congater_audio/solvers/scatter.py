"""Scatter matrices, and the directions in which one outweighs another."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..labels import UNKNOWN
from ..whitening import whitening

_COLLINEAR = 1e-8  # a mix of numeric columns with less than this share of the largest variance is rounding error


def scatter(x: Tensor, weights: Tensor | None = None) -> Tensor:
    """The mean outer product of the rows of `x`, each times its weight. For centred rows, it is their covariance."""
    if weights is not None:
        x = weights.sqrt()[:, None] * x
    return x.T @ x / len(x)


def isotropic(matrix: Tensor) -> Tensor:
    """A scatter of the same total as `matrix`, spread evenly over all directions.

    Adding some of it is shrinkage, which steadies an estimate from few clips.
    """
    mean_variance = matrix.diag().mean() + 1e-30
    return mean_variance * torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)


def explained(x: Tensor, column: Tensor, weights: Tensor | None = None) -> Tensor:
    """The part of each row of `x` that a column predicts by least squares, measured from the mean.

    Args:
        x: Embeddings `[clips, dim]`.
        column: Codes `[clips]`, which predict their value's mean, or numbers `[clips, columns]`. An unknown entry
            predicts nothing.
        weights: One for each clip. By default all count the same.
    """
    if weights is None:
        weights = x.new_ones(len(x))
    weights = weights.to(x.dtype)[:, None]
    if column.ndim == 2:
        return _explained_by_numbers(x, column.double(), weights)
    return _explained_by_codes(x, column, weights)


def ranked(wanted: Tensor, unwanted: Tensor) -> Tensor:
    """The generalised eigenvectors a of two scatter matrices, as rows, by falling aᵀ wanted a / aᵀ unwanted a.

    Each is scaled so that aᵀ unwanted a is 1.
    """
    factor = torch.linalg.cholesky(unwanted)
    identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
    whiten = torch.linalg.solve_triangular(factor, identity, upper=False)
    rising = torch.linalg.eigh(whiten @ wanted @ whiten.T).eigenvectors
    return rising.T.flip(0) @ whiten


def _explained_by_numbers(x: Tensor, numbers: Tensor, weights: Tensor) -> Tensor:
    filled = (numbers - numbers.nanmean(0)).nan_to_num()
    centred = filled - (filled * weights).sum(0) / weights.sum()
    unit_free = F.normalize(centred, dim=0)
    basis = unit_free @ whitening(unit_free.T @ (unit_free * weights), cutoff=_COLLINEAR)
    return basis @ ((basis * weights).T @ x)


def _explained_by_codes(x: Tensor, codes: Tensor, weights: Tensor) -> Tensor:
    values, positions = codes.unique(return_inverse=True)
    sums = x.new_zeros(len(values), x.shape[1]).index_add_(0, positions, x * weights)
    totals = x.new_zeros(len(values), 1).index_add_(0, positions, weights)
    is_known = values != UNKNOWN
    mean = sums[is_known].sum(0) / totals[is_known].sum().clamp(min=1e-30)
    offsets = (sums / totals - mean) * is_known[:, None]
    return offsets[positions]
