"""A dial from one recorder, learnt from pairs of a clip and its recoloured self."""

import torch

from ...gates.shrinkage import ShrinkageGate
from ...runtime.clips import Clips
from .directions import scatter
from .sample import Sample

_NEARLY_ALL = 0.9


def has_one_recorder(clips: Clips, domain: str) -> bool:
    """A few clips of a second one would teach the gate their sounds as much as their recorder."""
    counts = clips.counts(domain)
    return len(counts) == 0 or bool(counts.max() >= _NEARLY_ALL * counts.sum())


def fit_shrinkage(sample: Sample, domain: str) -> ShrinkageGate:
    """The Wiener filter: with S the clips' scatter and N that of the pairs' differences, M = (S + N)⁻¹ N.

    At ω = 1 the gate gives the least-squares estimate of the embedding that the training's recorder would have given.
    """
    mean = sample.embeddings.mean(0)
    noise = scatter(sample.twins[domain] - sample.embeddings)
    total = scatter(sample.embeddings - mean) + noise
    total += (1e-4 * total.diag().mean() + 1e-30) * torch.eye(len(mean))
    gate = ShrinkageGate(len(mean))
    gate.load_state_dict({"mean": mean, "matrix": torch.linalg.solve(total, noise)})
    return gate
