"""Losses that hold an embedding to its value at ω = 0, for a model without a task."""

import torch.nn.functional as F
from torch import Tensor


def relative_distance(embeddings: Tensor, unturned: Tensor) -> Tensor:
    """The squared distance, as a share of the batch's variance."""
    variance = unturned.var(0, correction=0).mean() + 1e-4 * unturned.square().mean() + 1e-12
    return F.mse_loss(embeddings, unturned) / variance


def centred_cosine(embeddings: Tensor, unturned: Tensor) -> Tensor:
    """Mean cosine between each clip's embedding and its embedding at ω = 0.

    Both are centred first; otherwise a shared offset would make even a constant output look faithful.
    """
    return F.cosine_similarity(embeddings - embeddings.mean(0), unturned - unturned.mean(0)).mean()
