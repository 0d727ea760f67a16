"""Estimating a recorder's frequency response from clips whose sounds are not known.

A clip's mean log spectrum is its sound's plus the recorder's response. The plain difference to the training data's
mean therefore takes another mix of sounds for another recorder. Two things guard against that. Each clip is compared
with the spectrum that its predicted label had in training. And the mean difference x is shrunk by its own uncertainty:
with V its covariance and P that of recorders' responses, the expected response is P (P + V)⁻¹ x.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import InputError
from ...whitening import whitening
from .spectra import Spectra

_CLIPS_A_LABEL = 8
# Of P: its variance as a share of the sounds', and the share of all bands over which responses are alike.
_PRIOR_VARIANCE, _PRIOR_WIDTH = 0.16, 0.05
_SILENT_BAND = 0.01
_SAME_SOURCE = 0.25
_FEWEST_SOURCES = 11


@dataclass(frozen=True)
class Reference:
    """What a run keeps of its training data. No clip can be rebuilt from it."""

    mean: Tensor
    slopes: Tensor
    """`[labels, bands]`: how the spectrum follows the guesses; no rows if there were too few clips to tell."""
    covariance: Tensor
    sources: Tensor
    variety: Tensor

    @classmethod
    def of(cls, spectra: Spectra) -> "Reference":
        means, guesses = spectra.means, spectra.guesses
        if guesses.shape[1] * _CLIPS_A_LABEL > len(guesses):
            guesses = guesses[:, :0]
        centred = guesses - guesses.mean(0)
        slopes = torch.linalg.solve(centred.T @ centred + torch.eye(centred.shape[1]), centred.T @ means)
        rest = means - guesses @ slopes
        deviations = rest - rest.mean(0)
        covariance = deviations.T @ deviations / len(rest)
        covariance += (1e-4 * covariance.diag().mean() + 1e-12) * torch.eye(len(covariance))
        return cls(rest.mean(0), slopes, covariance, _sources(rest, covariance), _variety(guesses))

    @classmethod
    def from_stored(cls, tensors: dict[str, Tensor]) -> "Reference":
        bands = tensors.get("mean", torch.zeros(0)).shape
        ends = {"mean": bands, "slopes": bands, "covariance": (*bands, *bands), "sources": (), "variety": ()}
        found = {name: (tensor.shape[1:] if name == "slopes" else tensor.shape) for name, tensor in tensors.items()}
        if found != ends or not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise InputError("The run's spectra.safetensors is damaged. Name the training data with --train.")
        return cls(**{name: tensor.double() for name, tensor in tensors.items()})

    def response(self, spectra: Spectra) -> Tensor:
        difference, uncertainty = self._difference(spectra)
        prior = response_prior(self.covariance, _PRIOR_VARIANCE, _PRIOR_WIDTH)
        return prior @ torch.linalg.solve(prior + uncertainty, difference)

    def misfits(self, spectra: Spectra, curves: Tensor) -> Tensor:
        """For each of `curves` `[n, bands]`, how unlike the training data's the spectra are once it is added."""
        difference, uncertainty = self._difference(spectra)
        left = difference + curves
        return (left * torch.linalg.solve(uncertainty, left.T).T).sum(1)

    def doubt(self, spectra: Spectra) -> str | None:
        """Why these clips may give a wrong response."""
        sources = float(_sources(self._rest(spectra), self.covariance))
        if sources < _FEWEST_SOURCES:
            return f"they hold only about {sources:.0f} different sounds"
        if len(self.slopes) and (variety := float(_variety(spectra.guesses))) < self.variety / 2:
            return f"they seem to be of about {variety:.0f} classes, and the training data of {self.variety:.0f}"
        return None

    def _rest(self, spectra: Spectra) -> Tensor:
        return spectra.means - spectra.guesses[:, : len(self.slopes)] @ self.slopes

    def _difference(self, spectra: Spectra) -> tuple[Tensor, Tensor]:
        rest = self._rest(spectra)
        return rest.mean(0) - self.mean, self.covariance * (1 / _sources(rest, self.covariance) + 1 / self.sources)


def response_prior(covariance: Tensor, share: float, width: float) -> Tensor:
    """The covariance of recorders' responses: smooth over `width` of the bands, with `share` of the sounds' variance.

    A band that never varied in training, as above the data's top frequency, says nothing about its neighbours.
    """
    variances, position = covariance.diag(), torch.linspace(0, 1, len(covariance), dtype=torch.float64)
    likeness = 1 + (-(position[:, None] - position).abs() / width).exp()  # the 1 is the overall level
    heard = variances > _SILENT_BAND * variances.mean()
    return share * variances.mean() * likeness * ((heard[:, None] & heard) | torch.eye(len(heard), dtype=torch.bool))


def _sources(rest: Tensor, covariance: Tensor) -> Tensor:
    """How many independent clips these are worth. Clips cut from one recording lie close together."""
    whiten = whitening(covariance, ridge=float(covariance.diag().mean()))  # or loudness alone would decide
    distances = torch.cdist(rest @ whiten, rest @ whiten).square() / (2 * (whiten.T @ covariance @ whiten).trace())
    return len(rest) ** 2 / (1 - distances / _SAME_SOURCE).clamp(min=0).sum()


def _variety(guesses: Tensor) -> Tensor:
    """The number of equally common classes that would be as varied."""
    if not guesses.shape[1]:
        return torch.ones((), dtype=torch.float64)
    return 1 / (torch.bincount(guesses.argmax(1)).double() / len(guesses)).square().sum()
