"""What a fit leaves with the gates, so that `adapt` needs no training data."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from ...errors import InputError
from ...runtime.collected import Collected
from ...solvers.readout import Moments, Recipe
from ...solvers.recorder import TrainingModel
from ...tasks.classes import Classification
from ...tasks.numbers import Regression
from ...tasks.tags import Tagging
from .head import LinearHead

_TASKS = (Classification.kind, Tagging.kind, Regression.kind)  # stored by position, so only append
_DIAL_ON = "dial on: "


@dataclass(frozen=True)
class Statistics:
    """Means and covariances of the training clips' depths, and how the head reads the embedding."""

    task_kind: str
    training: TrainingModel
    head: LinearHead
    readout_matches_head: bool
    """Whether the readout did as well as the head. If not, it may correct the head but not replace it."""
    dials_on: tuple[str, ...] = ()
    """The dials that change the depths, and were at 1 while they were read."""

    @property
    def has_copies(self) -> bool:
        """Whether the readout has learnt from augmented copies."""
        return bool(self.training.moments[0].noise.any())

    def check_fits(self, sample: Collected) -> None:
        """Refuse clips that went through another model than the one that was measured."""
        _, depth_count, feature_count = sample.depths[0].shape
        has_depths = depth_count > max(self.training.recipe.depths)
        has_features = feature_count == len(self.training.moments[0].mean)
        has_width = sample.embeddings[0].shape[1] == len(self.head.read)
        if not (has_depths and has_features and has_width):
            raise InputError("The statistics that were stored with the gates are of another model. Fit them again.")

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors for `Controller.statistics`."""
        training = self.training
        tensors = {
            "task": torch.tensor(_TASKS.index(self.task_kind)),
            "readout_matches_head": torch.tensor(self.readout_matches_head),
            "depths": torch.tensor(training.recipe.depths),
            "ridges": training.recipe.ridges,
            "weights": training.recipe.weights,
            "bias": training.recipe.bias,
            "reach": training.recipe.reach,
            "label_covariance": training.label_covariance,
            "label_centre": training.label_centre,
            "label_unit": training.label_unit,
            **vars(self.head),
        }
        for field in fields(Moments):
            tensors[field.name] = torch.stack([getattr(moments, field.name) for moments in training.moments])
        for domain in self.dials_on:
            tensors[_DIAL_ON + domain] = torch.ones(())
        if not self.has_copies:
            del tensors["noise"]
        return {name: tensor.float().contiguous() for name, tensor in tensors.items()}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Tensor]) -> Self:
        """Read what `stored` gave."""
        tensors = {name: tensor.double() for name, tensor in stored.items()}
        try:
            return cls._from_tensors(tensors)
        except (KeyError, IndexError) as error:
            raise InputError("The statistics that were stored with the gates are damaged. Fit them again.") from error

    @classmethod
    def _from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        def arguments_of(record: Any) -> list[Tensor]:
            return [tensors[field.name] for field in fields(record)]

        tensors.setdefault("noise", torch.zeros_like(tensors["covariance"]))
        depths = tuple(tensors["depths"].round().long().tolist())
        recipe = Recipe(depths, tensors["ridges"], tensors["weights"], tensors["bias"], tensors["reach"])
        moments = [Moments(*parts) for parts in zip(*arguments_of(Moments), strict=True)]
        training = TrainingModel(
            recipe, moments, tensors["label_covariance"], tensors["label_centre"], tensors["label_unit"]
        )
        task_kind = _TASKS[int(tensors["task"].round())]
        head = LinearHead(*arguments_of(LinearHead))
        dials_on = tuple(name.removeprefix(_DIAL_ON) for name in tensors if name.startswith(_DIAL_ON))
        return cls(task_kind, training, head, bool(tensors["readout_matches_head"].round()), dials_on)


def have_copies(stored: Mapping[str, Tensor]) -> bool:
    """Say whether stored statistics have learnt from augmented copies."""
    return "noise" in stored
