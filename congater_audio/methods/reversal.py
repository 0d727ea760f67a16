"""Adversaries behind a gradient reversal (Ganin and Lempitsky's DANN)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..labels import UNKNOWN, mean_over_known


class _Reverse(torch.autograd.Function):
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
        """Logits `[heads, batch, classes]` for embeddings `[batch, dim]`."""
        reversed_z = _Reverse.apply(z, self.strength).to(next(self.parameters()).dtype)
        return torch.stack([head(reversed_z) for head in self.heads])

    def loss(self, z: Tensor, labels: Tensor) -> Tensor:
        """The heads' mean cross-entropy, skipping label −1."""
        return heads_loss(self(z), labels)


def heads_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Mean cross-entropy of logits `[heads, batch, classes]`, skipping label −1."""
    targets = labels.long().expand(len(logits), -1)
    losses = F.cross_entropy(logits.float().transpose(1, 2), targets, ignore_index=UNKNOWN, reduction="none")
    return mean_over_known(losses, labels != UNKNOWN)
