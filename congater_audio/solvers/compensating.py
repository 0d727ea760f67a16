"""The Wiener filter that estimates a clip's embedding, or its mean spectrum, behind an unknown recorder.

With T the scatter of the clips, and N that of their augmented copies about them, it is

    x ↦ μ + (x − μ) (T + N + λI)⁻¹ (T + λI).

λI counts as content, so directions that no clip has shown stay as they are. It needs no labels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..gates.shrinkage import ShrinkageGate
from .scatter import isotropic, scatter

_LEAST_NOISE = 1e-6  # as a share of the clips' scatter, for copies that equal their clips


def wiener_filters(
    views: Tensor, ridges: Sequence[float], *, wanted: Tensor | None = None, frame_scatter: Tensor | None = None
) -> list[ShrinkageGate]:
    """Return one gate for each ridge, which is λ as a share of the copies' mean variance.

    Args:
        views: `[1 + copies, clips, dim]`, with the clean clips first.
        ridges: The values of λ to solve for.
        wanted: The clean clips as they were before an earlier gate changed them. The filter then
            undoes that change too, as far as it can.
        frame_scatter: The scatter of frames about their clip's mean, for a gate that acts on
            frames. It is content.
    """
    clean = views[0]
    mean = clean.mean(0)
    centred = clean - mean
    noise = scatter((views[1:] - clean).flatten(0, 1))
    content = scatter(centred)
    if frame_scatter is not None:
        content = content + frame_scatter

    earlier_change = torch.zeros_like(clean) if wanted is None else clean - wanted
    removed = noise + centred.T @ earlier_change / len(clean)
    gates = []
    for ridge in ridges:
        shrinkage = ridge * isotropic(noise + _LEAST_NOISE * content)
        matrix = torch.linalg.solve(content + noise + shrinkage, removed)
        gates.append(ShrinkageGate.of(mean, matrix, earlier_change.mean(0)))
    return gates
