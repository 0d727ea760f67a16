"""Scatter matrices, and the directions in which one outweighs another."""

import torch
from torch import Tensor

from ..labels import UNKNOWN
from ..whitening import whitening


def scatter(x: Tensor) -> Tensor:
    return x.T @ x / len(x)


def isotropic(matrix: Tensor) -> Tensor:
    """As much scatter, spread over all directions. Adding it is shrinkage, which steadies what few clips cannot."""
    return (matrix.diag().mean() + 1e-30) * torch.eye(len(matrix), dtype=matrix.dtype)


def explained(x: Tensor, column: Tensor) -> Tensor:
    """The least-squares prediction of centred `x` from a column: for codes, each value's mean. 0 where unknown."""
    if column.ndim == 2:
        numbers = (column.double() - column.double().nanmean(0)).nan_to_num()
        numbers = numbers / numbers.norm(dim=0).clamp(min=1e-30)
        basis = numbers @ whitening(numbers.T @ numbers, cutoff=1e-8)
        return basis @ (basis.T @ x)
    known = (column != UNKNOWN)[:, None]
    _, value, counts = column.unique(return_inverse=True, return_counts=True)
    means = x.new_zeros(len(counts), x.shape[1]).index_add_(0, value, x) / counts[:, None]
    return (means[value] - (x * known).sum(0) / known.sum().clamp(min=1)) * known


def ranked(wanted: Tensor, unwanted: Tensor) -> Tensor:
    """The generalised eigenvectors as rows a, by falling aᵀ wanted a / aᵀ unwanted a, with the latter at 1."""
    whiten = torch.linalg.solve_triangular(
        torch.linalg.cholesky(unwanted), torch.eye(len(wanted)).double(), upper=False
    )
    return torch.linalg.eigh(whiten @ wanted @ whiten.T).eigenvectors.T.flip(0) @ whiten
