"""Targets of any shape, with the user's own loss or metric."""

import torch
from torch import Tensor

from ..errors import InputError
from .base import TASKS, Task


@TASKS.register("custom")
class CustomTask(Task):
    def check_has_loss(self) -> None:
        if self.custom_loss is None:
            raise InputError(
                f"No built-in loss is known to fit {self.key!r}. Pass loss= beside metric=, "
                "or multi_label= if its rows are classes or tags."
            )

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([self.loss(*clip) for clip in zip(logits[:, None], targets[:, None], strict=True)])

    def loss(self, logits: Tensor | None, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        assert self.custom_loss is not None and logits is not None
        return self.custom_loss(logits, targets)
