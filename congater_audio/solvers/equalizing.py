"""Spectrum correction: a recorder's frequency response, from clips whose sounds are not known.

A clip's mean log spectrum is its sound's plus the recorder's response. The plain difference to the training data's
mean, as in cepstral mean normalisation, therefore takes another mix of sounds for another recorder. So each clip is
compared with the spectrum that its predicted label had in training. And the mean difference x is shrunk by its own
uncertainty: with V its covariance and P that of recorders' responses, the expected response is P (P + V)⁻¹ x.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gates.equalizer import BandShift, Equalizer, Filter
from ..gates.spectrum import FFT_SIZE, mel_filters
from ..whitening import whitening
from .scatter import isotropic, scatter

_CLIPS_A_LABEL = 8
# Of P: its variance as a share of the sounds', and the share of all bands over which responses are alike.
_PRIOR_VARIANCE, _PRIOR_WIDTH = 0.16, 0.05
_SILENT_BAND = 0.01
_SAME_SOURCE = 0.25
_FEWEST_SOURCES = 11


class Spectra(NamedTuple):
    means: Tensor
    """`[clips, bands]`"""
    guesses: Tensor
    """`[clips, labels]`, with no columns for a model that predicts no row of labels."""


@dataclass(frozen=True)
class SpectrumModel:
    mean: Tensor
    slopes: Tensor
    """`[labels, bands]`: how the spectrum follows the guesses; no rows if there were too few clips to tell."""
    covariance: Tensor
    sources: Tensor
    variety: Tensor

    @classmethod
    def of(cls, spectra: Spectra) -> "SpectrumModel":
        means, guesses = spectra
        if guesses.shape[1] * _CLIPS_A_LABEL > len(guesses):
            guesses = guesses[:, :0]
        centred = guesses - guesses.mean(0)
        slopes = torch.linalg.solve(centred.T @ centred + torch.eye(centred.shape[1]), centred.T @ means)
        rest = means - guesses @ slopes
        covariance = scatter(rest - rest.mean(0))
        covariance += 1e-4 * isotropic(covariance + 1e-8)
        return cls(rest.mean(0), slopes, covariance, _sources(rest, covariance), _variety(guesses))

    def response(self, spectra: Spectra) -> Tensor:
        difference, uncertainty = self._difference(spectra)
        prior = _prior(self.covariance)
        return prior @ torch.linalg.solve(prior + uncertainty, difference)

    def is_sound(self) -> bool:
        """Say whether its tensors are finite, and of shapes that fit together."""
        bands = self.mean.shape
        shapes = (self.mean.ndim, self.slopes.shape[1:], self.covariance.shape, self.sources.ndim, self.variety.ndim)
        is_finite = all(tensor.isfinite().all() for tensor in vars(self).values())
        return is_finite and shapes == (1, bands, bands + bands, 0, 0)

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


def equalizer(curve: Tensor, axis: int | None) -> Equalizer:
    """The gate that adds `curve` to the mean spectrum of spectrograms with their bands on `axis`, or of waveforms."""
    gate: Equalizer
    if axis is None:
        gate = Filter(len(curve), FFT_SIZE - 1)
        gains = (curve.float() @ F.normalize(mel_filters(), p=1, dim=0) / 2).exp()
        gate.taps = (torch.fft.irfft(gains).roll(FFT_SIZE // 2) * torch.hann_window(FFT_SIZE))[1:]
    else:
        gate = BandShift(len(curve), axis)
    gate.curve.copy_(curve.view_as(gate.curve))
    return gate


def _prior(covariance: Tensor) -> Tensor:
    """P. A band that never varied in training, as above the data's top frequency, says nothing about its neighbours."""
    variances, position = covariance.diag(), torch.linspace(0, 1, len(covariance), dtype=torch.float64)
    likeness = 1 + (-(position[:, None] - position).abs() / _PRIOR_WIDTH).exp()  # the 1 is the overall level
    varied = variances > _SILENT_BAND * variances.mean()
    related = (varied[:, None] & varied) | torch.eye(len(varied), dtype=torch.bool)
    return _PRIOR_VARIANCE * variances.mean() * likeness * related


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
