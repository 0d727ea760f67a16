"""Moving a new recorder's classes back to where training had them, from a few labelled clips.

In training, an embedding is x ≈ [y, 1] B + ε for its row of labels y: for classes, their means. The new recorder adds
[y, 1] Δ, and Δ is the ridge regression of its clips' residuals, as in MAP adaptation of a Gaussian model's means. The
gate estimates y by generalised least squares under B + Δ, which is LDA, and subtracts that share of Δ:

    x ↦ x − [ŷ(x), 1] Δ.

What the labels do not explain passes unchanged, and a class without a labelled clip stays about where it is.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gates.shrinkage import Realignment
from .scatter import isotropic, scatter

# How many clips the assumption that a label, and that all labels together, have not moved is worth.
_OWN_RIDGE, _SHARED_RIDGE = 0.1, 1.0
_SHRINKAGE = 0.3


@dataclass(frozen=True)
class LabelModel:
    coefficients: Tensor
    """B, `[labels + 1, dim]`."""
    residual: Tensor
    """The covariance of ε."""
    lowest: Tensor
    span: Tensor
    """Labels are scaled to lie from 0 to 1 in training, as classes and tags do anyway."""

    @classmethod
    def of(cls, x: Tensor, labels: Tensor) -> "LabelModel":
        lowest, highest = labels.aminmax(dim=0)
        span = torch.where(highest > lowest, highest - lowest, 1)
        design = _design(labels, lowest, span)
        coefficients = _regression(design, x, 1e-3, 0)
        return cls(coefficients, scatter(x - design @ coefficients).float(), lowest, span)

    def realignment(self, x: Tensor, labels: Tensor) -> Realignment:
        design, residual = _design(labels, self.lowest, self.span), self.residual.double()
        moves = _regression(design, x - design @ self.coefficients, _OWN_RIDGE, _SHARED_RIDGE)
        slopes, intercept = (self.coefficients + moves)[:-1], (self.coefficients + moves)[-1]
        weighed = torch.linalg.solve(residual + _SHRINKAGE * isotropic(residual + 1e-6 * scatter(slopes)), slopes.T)
        shifts = torch.linalg.solve(slopes @ weighed + torch.eye(len(slopes)), moves[:-1])
        return Realignment.of(intercept, weighed @ shifts, moves[-1])


def _design(labels: Tensor, lowest: Tensor, span: Tensor) -> Tensor:
    return F.pad((labels - lowest) / span, (0, 1), value=1)


def _regression(design: Tensor, x: Tensor, own: float, shared: float) -> Tensor:
    ridges = design.new_tensor([own] * (design.shape[1] - 1) + [shared])
    return torch.linalg.solve(design.T @ design + ridges.diag(), design.T @ x)
