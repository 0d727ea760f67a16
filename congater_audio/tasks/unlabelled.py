"""No targets: what is to be kept is then the embedding itself, against a `reference` at ω = 0."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from .base import Metric, Task


def centred_cosine(embeddings: Tensor, reference: Tensor) -> Tensor:
    """Mean cosine between each clip's embedding and its embedding at ω = 0.

    Both are centred first; otherwise a shared offset would make even a constant output look faithful.
    """
    return F.cosine_similarity(embeddings - embeddings.mean(0), reference - reference.mean(0)).mean()


@dataclass(frozen=True)
class NoTask(Task):
    kind = "embedding"

    metric_name: str = "fidelity"
    metric: Metric = centred_cosine
