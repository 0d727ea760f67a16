"""One number a clip, or several. NaN marks one that is not known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..measures.scores import r_squared
from .base import TASKS, Metric, Prediction, Task


def mean_absolute_error(outputs: Tensor, targets: Tensor) -> float:
    return (outputs - targets).abs().nanmean().item()


@TASKS.register("regression")
@dataclass(frozen=True)
class Regression(Task):
    metrics: ClassVar[Mapping[str, Metric]] = {"r_squared": r_squared, "mean_absolute_error": mean_absolute_error}

    variance: float = 1.0
    """Of the targets. The loss is in units of it, so that it weighs the same for ages as for ratings."""

    @property
    def higher_is_better(self) -> bool:
        return self.metric is not mean_absolute_error and super().higher_is_better

    def for_targets(self, key: str, targets: Tensor | None, metric: str | Metric | None) -> Self:
        task = super().for_targets(key, targets, metric)
        if targets is None or targets.ndim > 2 or self.outputs not in (None, self.targets(targets).shape[1]):
            raise InputError(f"{key!r} must hold one number a clip for each of the model's {self.outputs} outputs.")
        numbers = self.targets(targets)
        variance = (numbers - numbers.nanmean(0)).square().nanmean().item()
        return replace(task, variance=variance if variance > 0 else 1.0)

    @classmethod
    def classifier_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"regression": True}

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        values = (shares @ torch.stack(list(windows))).tolist()
        return Prediction(labels[0], dict(zip(labels, values, strict=True)), [], value=values[0])

    def targets(self, raw: Tensor) -> Tensor:
        return raw.float().reshape(len(raw), -1)

    def labelled(self, targets: Tensor) -> Tensor:
        return ~targets.isnan().all(1)

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        known = ~targets.isnan()
        return ((logits - targets.nan_to_num()).square() * known).sum(1) / known.sum(1).clamp(min=1) / self.variance
