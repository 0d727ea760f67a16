"""The embedding that a clip's label alone would give it."""

import torch
from torch import Tensor, nn

from ...runtime.hardware import Hardware

_CLIPS_REMEMBERED = 1024
_FLOOR = 0.003


class Prototypes(nn.Module):
    """A running regression of embeddings on labels: each class's mean, or one vector for each tag and an offset.

    Whatever a domain adds to an embedding lies in its distance from this prototype. Drawing that in leaves an
    adversary less to find, including what it has not yet learnt to look for.
    """

    moments: Tensor
    sums: Tensor

    def __init__(self, classes: int, width: int, *, multi_label: bool, hardware: Hardware) -> None:
        super().__init__()
        self.multi_label, self.hardware = multi_label, hardware
        self.register_buffer("moments", torch.zeros((classes + 1, classes + 1) if multi_label else (classes, 1)))
        self.register_buffer("sums", torch.zeros(len(self.moments), width))

    def spread(self, embeddings: Tensor, scores: Tensor) -> Tensor:
        """Learn from a batch, and give the mean log of its squared distances, as a share of its variance.

        The logarithm keeps the pull steady as the distances shrink, and spares a clip that is far from its class.
        """
        if self.multi_label:
            scores = torch.cat([scores, torch.ones_like(scores[:, :1])], dim=1)
        self._learn(self.hardware.joined(embeddings.detach()), self.hardware.joined(scores))
        if self.multi_label:
            ridge = 1e-2 * torch.eye(len(self.moments), device=scores.device)
            prototypes = torch.linalg.solve_ex(self.moments + ridge, self.sums).result
        else:
            prototypes = self.sums / self.moments.clamp(min=1e-20)
        distances = (embeddings - scores @ prototypes).square().mean(1)
        # The distances stand in for the variance of a batch that has none, such as a single clip.
        variance = embeddings.var(0, correction=0).mean() + 0.1 * distances.mean().detach() + 1e-12
        return (distances / variance + _FLOOR).log().mean()

    def _learn(self, embeddings: Tensor, scores: Tensor) -> None:
        kept = max(0.5, 1 - len(scores) / _CLIPS_REMEMBERED)
        self.moments = kept * self.moments + (scores.T @ scores if self.multi_label else scores.sum(0)[:, None])
        self.sums = kept * self.sums + scores.T @ embeddings
