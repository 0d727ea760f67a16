"""The one whitening that probes and methods share."""

import torch
from torch import Tensor


def whitening(covariance: Tensor, *, ridge: float = 0.0, cutoff: float | None = None) -> Tensor:
    """W with Wᵀ (covariance + ridge · I) W = I, solved in float64 on the CPU, since Apple's GPU has none.

    With a `cutoff`, directions under that share of the largest variance are left out.
    """
    variances, axes = torch.linalg.eigh(covariance.cpu().double())
    kept = slice(None) if cutoff is None else variances >= cutoff * variances[-1]
    return (axes[:, kept] / (variances[kept].clamp(min=0) + ridge + 1e-30).sqrt()).contiguous()
