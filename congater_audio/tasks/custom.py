"""The task for targets of any shape, with the user's own loss or metric."""

import torch
from torch import Tensor

from ..errors import InputError
from .base import TASKS, Task


@TASKS.register("custom")
class CustomTask(Task):
    """Nothing is known of the targets, so every clip counts as labelled."""

    def check_has_loss(self) -> None:
        if self.custom_loss is None:
            raise InputError(
                f"No built-in loss is known to fit {self.key!r}. Pass loss= beside metric=, "
                "or multi_label= if its rows are classes or tags."
            )

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        # The user's loss averages over its batch, so each clip is a batch of its own.
        batches = zip(logits.split(1), targets.split(1), strict=True)
        return torch.stack([self.loss(*batch) for batch in batches])

    def loss(self, logits: Tensor | None, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        assert self.custom_loss is not None and logits is not None
        return self.custom_loss(logits, targets)
