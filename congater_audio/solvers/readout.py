"""Ridge regression of a task's labels on the pooled depths of a model.

Each depth is regressed on its own. With T the covariance of its features, N that of augmented
copies about their clips, and C the covariance of features and labels, its matrix is

    W = (S + λ diag S)⁻¹ C,  with S = T + γ N.

N steers the regression away from the directions in which another recorder would move a clip. A
readout is a weighted sum of such regressions. It needs only sums over clips, and no gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

# γ. Copies cannot choose it, since on them more is always better. On real microphones, half keeps
# nearly all of the gain for unseen ones and, unlike 1, costs the known ones nothing.
_COPIES_WEIGHT = 0.5
# A feature that varies by less than this share of the features' mean square shows only rounding
# errors, or is one of the zeros that fill a narrow depth.
_LEAST_VARIANCE = 1e-9


def clip_sums(features: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted products of [1, features] with [1, features, labels], summed over clips.

    Features that are not centred need float64, since the covariance is a small difference of these.
    """
    design = F.pad(features, (1, 0), value=1)
    columns = torch.cat([design, labels.to(design.dtype)], dim=1)
    return (design * weights[:, None].to(design.dtype)).T @ columns


def copy_sums(features: Tensor, copies: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Return the weighted products of how far a copy lies from its clip, summed over clips."""
    width = features.shape[1]
    sums = features.new_zeros(width, width)
    for copy in copies:
        moves = copy - features
        sums += (moves * weights[:, None].to(moves.dtype)).T @ moves / len(copies)
    return sums


@dataclass(frozen=True)
class Moments:
    """All that the regression needs to know of one depth."""

    mean: Tensor
    covariance: Tensor
    """T, of the clips as they are."""
    noise: Tensor
    """N, which is zero without copies."""
    label_mean: Tensor
    cross: Tensor
    """C, `[features, labels]`."""

    @classmethod
    def of(cls, sums: Tensor, noise: Tensor) -> Self:
        """Turn the result of `clip_sums`, which may be added up over batches, into moments."""
        size = len(sums)
        averages = sums / sums[0, 0]
        mean = averages[0, 1:size]
        label_mean = averages[0, size:]
        covariance = averages[1:, 1:size] - mean.outer(mean)
        cross = averages[1:, size:] - mean.outer(label_mean)
        return cls(mean, covariance, noise, label_mean, cross)

    def variances(self) -> Tensor:
        """Return the diagonal of S, which gives each feature its unit."""
        return feature_variances(self.mean, self.covariance.diag(), self.noise.diag())

    def regression(self, ridge: float, variances: Tensor | float | None = None) -> Tensor:
        """Return W, which predicts the labels as `(features − mean) @ W + label_mean`.

        `variances` replaces diag S, for features that have been standardised already.
        """
        shrunk = self.covariance.add(self.noise, alpha=_COPIES_WEIGHT)
        shrunk.diagonal().add_(ridge * (self.variances() if variances is None else variances))
        return solve_positive(shrunk, self.cross)


def feature_variances(mean: Tensor, of_clips: Tensor, of_copies: Tensor) -> Tensor:
    """Return the diagonal of S from those of T and N, with a floor for features that do not vary."""
    variances = of_clips + _COPIES_WEIGHT * of_copies
    mean_square = (variances + mean.square()).mean()
    return variances.clamp(min=float(_LEAST_VARIANCE * mean_square) + 1e-30)


def solve_positive(matrix: Tensor, right_side: Tensor) -> Tensor:
    """Return matrix⁻¹ right_side for a positive definite matrix."""
    return torch.cholesky_solve(right_side, torch.linalg.cholesky(matrix))


@dataclass(frozen=True)
class Readout:
    """The task's scores from some of a model's pooled depths: `(features − mean) @ matrix + bias`."""

    depths: tuple[int, ...]
    mean: Tensor
    """The features of all its depths, one depth after the other."""
    matrix: Tensor
    bias: Tensor
    reach: Tensor
    """How far from their mean the scores of any held-out clip lay."""


@dataclass(frozen=True)
class Recipe:
    """Which depths a readout reads, and how it regresses on each and weighs it."""

    depths: tuple[int, ...]
    ridges: Tensor
    weights: Tensor
    bias: Tensor
    reach: Tensor

    def readout(self, moments: Sequence[Moments]) -> Readout:
        """Solve the readout, given the moments of each of `depths`."""
        matrices = []
        bias = self.bias
        for depth_moments, ridge, weight in zip(moments, self.ridges, self.weights, strict=True):
            matrices.append(weight * depth_moments.regression(float(ridge)))
            bias = bias + weight * depth_moments.label_mean
        mean = torch.cat([depth_moments.mean for depth_moments in moments])
        return Readout(self.depths, mean, torch.cat(matrices), bias, self.reach)
