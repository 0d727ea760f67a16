"""What a run keeps of its training data, for `adapt` to compare a new recorder with."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from ...errors import InputError
from ...runtime.collected import Collected
from ...runtime.runner import Runner
from ...solvers.equalizing import Spectra, SpectrumModel
from ...solvers.realigning import LabelModel
from ...tasks.base import LabelTask, Task
from ...tasks.classes import Classification
from ...tasks.numbers import Regression
from ..checking import labelled_rows

_VERSION = "version"


@dataclass(frozen=True)
class Reference:
    """Means and covariances, and no clips. `labels` is None without labels, or without a head that reads a gate."""

    spectrum: SpectrumModel
    labels: LabelModel | None
    by_softmax: bool = False
    """Version 0.2 took a softmax for every task, and new clips' guesses must be of the same kind as its were."""

    @classmethod
    def of(cls, runner: Runner, collected: Collected) -> "Reference":
        """From the training clips at ω = 0, with their embeddings, spectra, and any logits and targets."""
        found = labelled_rows(runner, collected)
        labels = found and LabelModel.of(collected.embeddings[0][found[0]].double(), found[1])
        return cls(SpectrumModel.of(_spectra(collected, runner.task)), labels)

    def spectra(self, collected: Collected, task: Task) -> Spectra:
        """Those of new clips."""
        spectra = _spectra(collected, Classification() if self.by_softmax else task)
        if spectra.means.shape[1] != len(self.spectrum.mean):
            raise InputError(
                f"The new clips have {spectra.means.shape[1]} bands and the training data {len(self.spectrum.mean)}. "
                "Preprocess both alike, and name the bands' axis with frequency_axis=."
            )
        return spectra

    def stored(self) -> dict[str, Tensor]:
        tensors = vars(self.spectrum) | (vars(self.labels) if self.labels else {}) | {_VERSION: torch.tensor(2)}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    @classmethod
    def from_stored(cls, tensors: dict[str, Tensor]) -> "Reference":
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if name != _VERSION}
        bands, guesses = shapes.get("mean", ()), shapes.get("slopes", ())[:1]
        expected = {"mean": bands, "slopes": guesses + bands, "covariance": 2 * bands, "sources": (), "variety": ()}
        if len(span := shapes.get("span", ())) == 1:
            width = shapes.get("residual", ())[:1]
            expected |= {"coefficients": (span[0] + 1, *width), "residual": 2 * width, "lowest": span, "span": span}
        if shapes != expected or not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError("The run's spectra.safetensors is damaged. Name the training data with --train.")

        def parts(model: type) -> list[Tensor]:
            return [tensors[field.name].double() for field in fields(model)]

        labels = LabelModel(*parts(LabelModel)) if span else None
        return cls(SpectrumModel(*parts(SpectrumModel)), labels, _VERSION not in tensors)


def _spectra(collected: Collected, task: Task) -> Spectra:
    means = collected.taps["spectrum"][0]
    guesses = collected.logits[0] if collected.logits and isinstance(task, LabelTask | Regression) else means[:, :0]
    if not (audible := means.isfinite().all(1)).any():
        raise InputError("These clips are silent or not finite, so they say nothing about their recorder.")
    guesses = task.probabilities(guesses) if isinstance(task, LabelTask) else guesses
    return Spectra(means[audible], guesses[audible].double())
