"""The Wiener filter that estimates a clip's content from its embedding, or its mean spectrum, on an unknown recorder.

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
    x: Tensor,
    ridges: Sequence[float],
    *,
    wanted: Tensor | None = None,
    labels: Tensor | None = None,
    reads: Tensor | None = None,
    frames: Tensor | None = None,
) -> list[ShrinkageGate]:
    """One gate for each ridge, which is λ as a share of the mean variance that is not content.

    Args:
        x: `[1 + copies, clips, dim]`, the clean clips first.
        wanted: The clean clips as they were before an earlier gate changed them. S is then the cross-scatter with them.
        labels: `[clips, labels]`, which needs `reads`, from `read_directions`.
        frames: The scatter of frames about their clip's mean, for a gate that acts on frames. It is content.
    """
    mean, excess = x[0].mean(0), x[0] - (x[0] if wanted is None else wanted)
    centred, noise = x[0] - mean, scatter((x[1:] - x[0]).flatten(0, 1))
    content = centred if labels is None else explained(centred, labels)
    total, unwanted = scatter(centred) + (0 if frames is None else frames), noise + scatter(centred - content)
    acted_on = torch.eye(len(mean)).double() if reads is None else reads @ reads.T
    gates = []
    for ridge in ridges:
        shrinkage = ridge * isotropic(unwanted + 1e-6 * total)
        removed = unwanted + content.T @ excess / len(excess) + (0 if labels is None else shrinkage)
        matrix = torch.linalg.solve(total + noise + shrinkage, removed)
        gates.append(ShrinkageGate.of(mean, matrix @ acted_on, excess.mean(0) @ acted_on))
    return gates


def read_directions(x: Tensor, logits: Tensor) -> Tensor:
    """An orthonormal basis `[dim, logits]` of what a head reads, from the linear map that is nearest to it."""
    x = x - x.mean(0)
    total = scatter(x)
    return torch.linalg.qr(torch.linalg.solve(total + 1e-4 * isotropic(total), x.T @ logits.double())).Q
