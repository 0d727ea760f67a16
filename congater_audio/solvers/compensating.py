"""The Wiener filter that estimates a clip's content from its embedding on an unknown recorder.

With T the scatter of the clips, N that of their augmented copies about them, and S the part of T that is content,

    x ↦ μ + (x − μ) (T + N + λI)⁻¹ S.

Without labels all of T is content, and λI counts as content too, so directions that no clip has shown stay as they are.
With labels S is the scatter that they explain. The filter is then shrinkage LDA, with the copies among the scatter
within classes, as in WCCN. That would keep only the classes' directions, so it acts only on those that the head reads.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..gates.shrinkage import ShrinkageGate
from .scatter import explained, isotropic, scatter


def wiener_filters(
    x: Tensor, ridges: Sequence[float], labels: Tensor | None, reads: Tensor | None, frames: Tensor | None = None
) -> list[ShrinkageGate]:
    """One gate for each ridge, which is λ as a share of the mean variance that is not content.

    Args:
        x: `[1 + copies, clips, dim]`, the clean clips first.
        labels: `[clips, labels]`, which needs `reads`, from `read_directions`.
        frames: The scatter of frames about their clip's mean, for a gate that acts on frames. It is content.
    """
    mean = x[0].mean(0)
    total, noise = scatter(x[0] - mean) + (0 if frames is None else frames), scatter((x[1:] - x[0]).flatten(0, 1))
    unwanted = noise if labels is None else noise + total - scatter(explained(x[0] - mean, labels))
    gates = []
    for ridge in ridges:
        shrinkage = ridge * isotropic(unwanted + 1e-6 * total)
        removed = torch.linalg.solve(total + noise + shrinkage, unwanted if labels is None else unwanted + shrinkage)
        gates.append(ShrinkageGate.of(mean, removed if reads is None else removed @ reads @ reads.T))
    return gates


def read_directions(x: Tensor, logits: Tensor) -> Tensor:
    """An orthonormal basis `[dim, logits]` of what a head reads, from the linear map that is nearest to it."""
    x = x - x.mean(0)
    total = scatter(x)
    return torch.linalg.qr(torch.linalg.solve(total + 1e-4 * isotropic(total), x.T @ logits.double())).Q
