"""The task of predicting one number a clip, or several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from ..errors import InputError
from ..measures.scores import r_squared
from .base import TASKS, Metric, Prediction, Task


def mean_absolute_error(outputs: Tensor, targets: Tensor) -> float:
    """Return the mean distance between the outputs and the known targets."""
    return (outputs - targets).abs().nanmean().item()


@TASKS.register("regression")
@dataclass(frozen=True)
class Regression(Task):
    """Each clip has a row of numbers, in which NaN marks one that is not known."""

    metrics: ClassVar[Mapping[str, Metric]] = {"r_squared": r_squared, "mean_absolute_error": mean_absolute_error}
    constant_name: ClassVar[str] = "always answering the same number"

    variance: float = 1.0
    """The targets' variance. The loss is divided by it, so that it weighs the same for ages as for ratings."""

    @property
    def higher_is_better(self) -> bool:
        return self.metric is not mean_absolute_error and super().higher_is_better

    def for_targets(self, key: str, targets: Tensor | None, metric: str | Metric | None) -> Self:
        task = super().for_targets(key, targets, metric)
        if targets is None or not self._fits_the_outputs(targets):
            raise InputError(f"{key!r} must hold one number a clip for each of the model's {self.outputs} outputs.")
        numbers = self.targets(targets)
        variance = (numbers - numbers.nanmean(0)).square().nanmean().item()
        if variance > 0:
            return replace(task, variance=variance)
        return replace(task, variance=1.0)

    def _fits_the_outputs(self, targets: Tensor) -> bool:
        if targets.ndim > 2:
            return False
        return self.outputs in (None, self.targets(targets).shape[1])

    @classmethod
    def classifier_options(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        return {"regression": True}

    def decode(self, windows: Sequence[Tensor], shares: Tensor, labels: Sequence[str]) -> Prediction:
        values = (shares @ torch.stack(list(windows))).tolist()
        by_label = dict(zip(labels, values, strict=True))
        return Prediction(labels[0], by_label, tags=[], value=values[0])

    def targets(self, raw: Tensor) -> Tensor:
        return raw.float().reshape(len(raw), -1)

    def labelled(self, targets: Tensor) -> Tensor:
        return ~targets.isnan().all(1)

    def clip_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        known = ~targets.isnan()
        squared_errors = (logits - targets.nan_to_num()).square() * known
        mean_errors = squared_errors.sum(1) / known.sum(1).clamp(min=1)
        return mean_errors / self.variance

    def constant_logits(self, targets: Tensor) -> Tensor:
        if self.metric is mean_absolute_error:
            return targets.nanmedian(0).values
        return targets.nanmean(0)
