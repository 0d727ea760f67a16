"""The task of a model without targets, which is to leave the embedding as it is."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from .base import Metric, Task


def centred_cosine(embeddings: Tensor, reference: Tensor) -> Tensor:
    """Return the mean cosine between each clip's embedding and its `reference`.

    Both are centred first. Otherwise a shared offset would make even a constant output look faithful.
    """
    centred = embeddings - embeddings.mean(0)
    centred_reference = reference - reference.mean(0)
    return F.cosine_similarity(centred, centred_reference).mean()


@dataclass(frozen=True)
class NoTask(Task):
    """There are no targets. The score compares the embeddings with those at ω = 0."""

    kind = "embedding"

    metric_name: str = "fidelity"
    metric: Metric = centred_cosine
