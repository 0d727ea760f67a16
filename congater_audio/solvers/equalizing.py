"""Spectrum correction: a recorder's frequency response, from clips whose sounds are not known.

A clip's mean log spectrum is its sound's plus the recorder's response. The plain difference to the
training's mean spectrum would therefore take another mix of sounds for another recorder. So each
clip is compared with the spectrum that its predicted label had in training. The mean difference x
is then shrunk by its own uncertainty: with V its covariance, and P that of recorders' responses,
the expected response is P (P + V)⁻¹ x.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gates.equalizer import BandShift, Equalizer, Filter
from ..gates.spectrum import FFT_SIZE, mel_filters
from ..whitening import whitening
from .scatter import isotropic, scatter

# With fewer clips for each label, the labels' spectra would mostly be those of single clips.
_CLIPS_A_LABEL = 8
# P expects a response to vary by this share of what sounds do, and to be smooth over this share of the bands.
_PRIOR_VARIANCE = 0.16
_PRIOR_WIDTH = 0.05
# A band with less than this share of the mean variance lies above the recordings' top frequency.
_SILENT_BAND = 0.01
# Two clips that are closer than this share of the usual squared distance count partly as one.
_SAME_SOURCE = 0.25
# With fewer different sounds, their mean spectrum is uncertain by about as much as recorders differ.
_FEWEST_SOURCES = 11


class Spectra(NamedTuple):
    """Some clips' mean log spectra, and what the model takes each clip for."""

    means: Tensor
    """`[clips, bands]`"""
    guesses: Tensor
    """`[clips, labels]`, with no columns for a model that predicts no row of labels."""


@dataclass(frozen=True)
class SpectrumModel:
    """The training clips' spectra, as a regression on the model's guesses. The field names are stored."""

    mean: Tensor
    slopes: Tensor
    """`[labels, bands]`: how the spectrum follows the guesses. It has no rows if the clips were too few."""
    covariance: Tensor
    """Of what the guesses leave unexplained."""
    sources: Tensor
    """How many independent clips the training's were worth."""
    variety: Tensor
    """How many equally common classes the training's guesses were worth."""

    @classmethod
    def of(cls, spectra: Spectra) -> Self:
        """Fit the model to the training clips."""
        means, guesses = spectra
        if guesses.shape[1] * _CLIPS_A_LABEL > len(guesses):
            guesses = guesses[:, :0]
        centred = guesses - guesses.mean(0)
        ridge = torch.eye(centred.shape[1])
        slopes = torch.linalg.solve(centred.T @ centred + ridge, centred.T @ means)
        unexplained = means - guesses @ slopes
        covariance = scatter(unexplained - unexplained.mean(0))
        covariance += 1e-4 * isotropic(covariance + 1e-8)  # so that silent bands can be inverted
        return cls(unexplained.mean(0), slopes, covariance, _sources(unexplained, covariance), _variety(guesses))

    def is_sound(self) -> bool:
        """Say whether its tensors are finite, and of shapes that fit together."""
        bands = self.mean.shape
        shapes = (self.mean.ndim, self.slopes.shape[1:], self.covariance.shape, self.sources.ndim, self.variety.ndim)
        is_finite = all(tensor.isfinite().all() for tensor in vars(self).values())
        return is_finite and shapes == (1, bands, bands + bands, 0, 0)

    def response(self, spectra: Spectra) -> Tensor:
        """Return the expected response of the recorder that made these clips, against the training's."""
        unexplained = self._unexplained(spectra)
        difference = unexplained.mean(0) - self.mean
        uncertainty = self.covariance * (1 / _sources(unexplained, self.covariance) + 1 / self.sources)
        prior = _prior(self.covariance)
        return prior @ torch.linalg.solve(prior + uncertainty, difference)

    def doubt(self, spectra: Spectra) -> str | None:
        """Return why these clips may give a wrong response, or None if they will do."""
        sources = float(_sources(self._unexplained(spectra), self.covariance))
        if sources < _FEWEST_SOURCES:
            return f"they hold only about {sources:.0f} different sounds"
        variety = float(_variety(spectra.guesses))
        if len(self.slopes) and variety < self.variety / 2:
            return f"they seem to be of about {variety:.0f} classes, and the training data of {self.variety:.0f}"
        return None

    def _unexplained(self, spectra: Spectra) -> Tensor:
        return spectra.means - spectra.guesses[:, : len(self.slopes)] @ self.slopes


def equalizer(curve: Tensor, axis: int | None) -> Equalizer:
    """Return the gate that adds `curve` to the mean spectrum.

    It acts on spectrograms whose bands lie along `axis`, or on waveforms if that is None.
    """
    gate: Equalizer
    if axis is None:
        gate = Filter(len(curve), FFT_SIZE - 1)
        gate.taps = _filter_taps(curve)
    else:
        gate = BandShift(len(curve), axis)
    gate.curve.copy_(curve.view_as(gate.curve))
    return gate


def _filter_taps(curve: Tensor) -> Tensor:
    """Design a symmetric filter with this gain in log power for each mel band, by the window method."""
    log_power_by_bin = curve.float() @ F.normalize(mel_filters(), p=1, dim=0)
    gains = (log_power_by_bin / 2).exp()
    centred_response = torch.fft.irfft(gains).roll(FFT_SIZE // 2)
    return (centred_response * torch.hann_window(FFT_SIZE))[1:]


def _prior(covariance: Tensor) -> Tensor:
    """Return P. A band that never varied in training says nothing about its neighbours."""
    variances = covariance.diag()
    positions = torch.linspace(0, 1, len(covariance), dtype=torch.float64)
    distances = (positions[:, None] - positions).abs()
    likeness = 1 + (-distances / _PRIOR_WIDTH).exp()  # the 1 is the overall level, which all bands share
    varies = variances > _SILENT_BAND * variances.mean()
    are_related = (varies[:, None] & varies) | torch.eye(len(varies), dtype=torch.bool)
    return _PRIOR_VARIANCE * variances.mean() * likeness * are_related


def _sources(spectra: Tensor, covariance: Tensor) -> Tensor:
    """Return how many independent clips these are worth. Clips cut from one recording lie close together."""
    whiten = whitening(covariance, ridge=float(covariance.diag().mean()))  # or loudness alone would decide
    whitened = spectra @ whiten
    usual_distance = 2 * (whiten.T @ covariance @ whiten).trace()
    distances = torch.cdist(whitened, whitened).square() / usual_distance
    sameness = (1 - distances / _SAME_SOURCE).clamp(min=0)
    return len(spectra) ** 2 / sameness.sum()


def _variety(guesses: Tensor) -> Tensor:
    """Return the number of equally common classes that would be as varied as these guesses."""
    if not guesses.shape[1]:
        return torch.ones((), dtype=torch.float64)
    shares = torch.bincount(guesses.argmax(1)).double() / len(guesses)
    return 1 / shares.square().sum()
