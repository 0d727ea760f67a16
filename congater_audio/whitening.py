"""The whitening that solvers and measures share."""

import torch
from torch import Tensor


def whitening(covariance: Tensor, *, ridge: float = 0.0, cutoff: float | None = None) -> Tensor:
    """Give the matrix W for which Wᵀ (covariance + ridge · I) W is the identity.

    It is solved in float64, and on the CPU, since Apple's GPU has no float64.

    Args:
        covariance: A symmetric matrix.
        ridge: What is added to the variance of every direction.
        cutoff: Directions with less than this share of the largest variance are left out, so W has fewer columns.
    """
    variances, axes = torch.linalg.eigh(covariance.cpu().double())
    if cutoff is not None:
        is_kept = variances >= cutoff * variances[-1]
        variances = variances[is_kept]
        axes = axes[:, is_kept]
    deviations = (variances.clamp(min=0) + ridge + 1e-30).sqrt()
    return (axes / deviations).contiguous()
