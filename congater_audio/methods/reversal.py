"""Adversaries behind a gradient reversal (Ganin and Lempitsky's DANN)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..labels import UNKNOWN, mean_over_known


class _Reverse(torch.autograd.Function):
    """The identity, whose gradient is multiplied by −strength."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, strength: float) -> Tensor:
        ctx.strength = strength
        return z.view_as(z)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * -ctx.strength, None


class GRLHead(nn.Module):
    """Several two-layer networks that predict a domain from an embedding, behind a gradient reversal.

    One optimiser step on `loss` improves the heads, while whatever made the embedding receives the gradient
    times −`strength` and so learns to defeat them. `strength` may be changed between steps.

    Args:
        dim: The embedding's width.
        num_classes: How many values the domain has.
        heads: How many networks guess side by side. The paper has three.
        strength: The factor on the reversed gradient.
        hidden: The width of each network's hidden layer; by default `dim`.
    """

    def __init__(
        self, dim: int, num_classes: int, *, heads: int = 3, strength: float = 1.0, hidden: int | None = None
    ) -> None:
        super().__init__()
        if heads < 1 or num_classes < 2:
            raise InputError(f"GRLHead needs at least 1 head and 2 classes; got {heads} and {num_classes}.")
        self.strength = strength
        hidden = hidden or dim
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, num_classes)) for _ in range(heads)
        )

    def forward(self, z: Tensor) -> Tensor:
        """Return logits `[heads, batch, classes]` for embeddings `z` of shape `[batch, dim]`."""
        dtype = next(self.parameters()).dtype
        reversed_z = _Reverse.apply(z, self.strength).to(dtype)
        return torch.stack([head(reversed_z) for head in self.heads])

    def loss(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return the heads' mean cross-entropy on embeddings `z`. Clips with the label −1 do not count."""
        return heads_loss(self(z), labels)


def heads_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy of logits `[heads, batch, classes]`. Clips with the label −1 do not count."""
    targets = labels.long().expand(len(logits), -1)
    losses = F.cross_entropy(logits.float().transpose(1, 2), targets, ignore_index=UNKNOWN, reduction="none")
    return mean_over_known(losses, labels != UNKNOWN)
