"""An adapted dial that undoes a recorder's frequency response, for models whose depths cannot be read for a task.

Those are models without labels, speech recognisers, and runs that were stored with spectra only.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from ...errors import InputError
from ...gates.equalizer import Equalizer
from ...runtime.batches import Loader
from ...runtime.collected import Collected, Omega
from ...runtime.runner import Runner
from ...solvers.equalizing import Spectra, SpectrumModel, equalizer
from ...tasks.base import LabelTask, Task
from ...tasks.classes import Classification
from ...tasks.numbers import Regression

_MOST_CLIPS = 2048  # many times the number of bands, which is all that their covariance needs
_VERSION = "version"


@dataclass(frozen=True)
class TrainingSpectra:
    """The means and covariance of the training clips' spectra."""

    model: SpectrumModel
    by_softmax: bool = False
    """Version 0.2 took a softmax for every task. New clips' guesses must be of the same kind as its were."""

    @classmethod
    def of(cls, runner: Runner, loader: Loader, frequency_axis: int | None = None) -> Self:
        """Measure a sample of the training clips at ω = 0."""
        sample = _collect(runner, loader, {}, frequency_axis)
        return cls(SpectrumModel.of(_spectra(sample, runner.task)))

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors of a run's spectra.safetensors."""
        tensors = vars(self.model) | {_VERSION: torch.tensor(2)}
        return {name: tensor.contiguous() for name, tensor in tensors.items()}

    @classmethod
    def from_stored(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Read the tensors of a run's spectra.safetensors."""
        names = [field.name for field in fields(SpectrumModel)]
        if set(names) <= set(tensors):
            model = SpectrumModel(*(tensors[name].double() for name in names))
            if model.is_sound():
                return cls(model, by_softmax=_VERSION not in tensors)
        raise InputError("The run's spectra.safetensors is damaged. Name the training data with train=.")

    def fit_equalizer(self, runner: Runner, loader: Loader, omega: Omega, frequency_axis: int | None) -> Equalizer:
        """Return the gate that gives a new recorder's clips the training's mean spectrum."""
        sample = _collect(runner, loader, omega, frequency_axis)
        spectra = _spectra(sample, Classification() if self.by_softmax else runner.task)
        band_count = spectra.means.shape[1]
        if band_count != len(self.model.mean):
            raise InputError(
                f"The new clips have {band_count} bands and the training data {len(self.model.mean)}. "
                "Preprocess both alike, and name the bands' axis with frequency_axis=."
            )
        doubt = self.model.doubt(spectra)
        if doubt is not None:
            warnings.warn(
                f"These {len(spectra.means)} clips may not do: {doubt}, so their sounds can pass for the "
                "recorder's colour and cost accuracy. Give about a minute of varied clips.",
                stacklevel=2,
            )
        return equalizer(-self.model.response(spectra), sample.frequency_axis)


def _collect(runner: Runner, loader: Loader, omega: Omega, frequency_axis: int | None) -> Collected:
    logits = runner.example_outputs.logits
    has_one_row_a_clip = logits is not None and logits.ndim == 2
    return runner.collect(
        loader,
        [omega],
        ["spectrum"],
        logits=has_one_row_a_clip,
        most=_MOST_CLIPS,
        frequency_axis=frequency_axis,
        title="Spectra",
    )


def _spectra(sample: Collected, task: Task) -> Spectra:
    """Return the audible clips' mean spectra, with what the model takes each clip for."""
    means = sample.taps["spectrum"][0]
    is_audible = means.isfinite().all(1)
    if not is_audible.any():
        raise InputError("These clips are silent or not finite, so they say nothing about their recorder.")
    guesses = means[:, :0]
    if sample.logits and isinstance(task, LabelTask):
        guesses = task.probabilities(sample.logits[0])
    elif sample.logits and isinstance(task, Regression):
        guesses = sample.logits[0]
    return Spectra(means[is_audible], guesses[is_audible].double())
