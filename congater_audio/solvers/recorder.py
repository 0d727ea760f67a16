"""A readout for a new recorder, and a test for its clips, from the training's moments and a few clips.

In training, a depth's features are about mean + (y − ȳ) B for a clip with the labels y. A new
recorder adds a shift to all clips, and a further shift to each label. Both are estimated from
what B leaves unexplained in the new clips. What the shifts leave of the labelled clips shows
directions in which this recorder varies, and joins the covariance. The regression of `readout` is
solved again with these moved moments, so the training's clips are not needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .readout import Moments, Readout, Recipe, solve_positive

# These four were set on the `valid` clips of real microphones, since one clip a class leaves
# nothing to cross-validate.
# The belief that a label has no shift of its own is worth this many clips.
_PRIOR_CLIPS = 0.05
# The share of the new clips' scatter that widens the recorder's Gaussian in the test.
_LEFTOVERS_IN_TEST = 0.05
# Gaussian log-odds in hundreds of dimensions are far too sure, so a doubtful clip is shared.
_ODDS_SOFTENING = 0.3
# A clip that could be from either is more often from the training's recorders, which must not lose.
_PRIOR_LOG_ODDS = -1.0

# The test keeps this many directions of the leftovers, which bounds its cost at inference.
_TEST_RANK = 32
# The guesses and the shift improve each other, and have settled after this many rounds.
_GUESSING_ROUNDS = 5
# Of the largest variance among the labels. Below it lie the rounding errors of statistics stored in float32.
_LEAST_LABEL_VARIANCE = 1e-6


@dataclass(frozen=True)
class TrainingModel:
    """What `adapt` knows of the training data. It holds sums, and no clips."""

    recipe: Recipe
    moments: Sequence[Moments]
    """One for each of the recipe's depths."""
    label_covariance: Tensor
    label_centre: Tensor
    label_unit: Tensor
    """With `label_centre`, as `label_scale` gives them."""

    def readout(self) -> Readout:
        """Return the readout for the training's own recorders."""
        return self.recipe.readout(self.moments)

    def slopes(self) -> list[Tensor]:
        """Return each depth's B, `[labels, features]`."""
        # In their own units, since a small number would pass for a rounding error beside a large one.
        units = self.label_unit.outer(self.label_unit)
        inverse = torch.linalg.pinv(self.label_covariance / units, hermitian=True, rtol=_LEAST_LABEL_VARIANCE) / units
        return [inverse @ moments.cross.T for moments in self.moments]


class Recorder(NamedTuple):
    """A new recorder's readout, and the terms of `RecorderGate.log_odds` about the readout's mean."""

    readout: Readout
    route: Tensor
    """`[features, 1 + rank]`: the linear term, and then those that are squared."""
    route_bias: Tensor


def fit_recorder(
    training: TrainingModel, pooled: Tensor, labels: Tensor, guess: Callable[[Tensor], Tensor]
) -> Recorder:
    """Fit a recorder to its clips.

    Args:
        training: The model of the training data.
        pooled: The new clips' depths, `[clips, depths, features]`.
        labels: `[clips, labels]`, with NaN where a label is not known.
        guess: Maps a readout's scores to the labels that they suggest.
    """
    features = pooled[:, list(training.recipe.depths)].double()
    is_labelled = ~labels.isnan().all(1)
    slopes = training.slopes()
    labels = _completed_labels(training, slopes, features, labels.double(), guess)
    # Scatters are averaged over at least so many clips, so that a few cannot count as all classes would.
    label_count = labels.shape[1]

    moved_moments = []
    leftovers = []
    for number, moments in enumerate(training.moments):
        unexplained = _unexplained(moments, slopes[number], features[:, number], labels)
        shift = _shift(unexplained)
        leftover = unexplained - shift
        label_shifts, errors = _label_shifts(training, leftover[is_labelled], labels[is_labelled])
        variation = errors.T @ errors / max(len(errors), label_count)
        moved_moments.append(_moved(training, moments, slopes[number], shift, label_shifts, variation))
        leftovers.append(leftover / max(len(leftover), label_count) ** 0.5)

    readout = training.recipe.readout(moved_moments)
    return Recorder(readout, *_log_odds_terms(training, moved_moments, leftovers))


def _unexplained(moments: Moments, slopes: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """Return how far the features lie from those that the training's recorders give for these labels."""
    return features - moments.mean - (labels - moments.label_mean) @ slopes


def _shift(unexplained: Tensor) -> Tensor:
    """Return the mean, shrunk by the share of it that chance explains, as James and Stein do."""
    count = len(unexplained)
    if count < 2:
        return torch.zeros_like(unexplained[0])
    variances, mean = torch.var_mean(unexplained, dim=0)
    # In units of each feature's own size, or a few large features would decide alone.
    sizes = unexplained.square().mean(0).clamp(min=1e-30)
    by_chance = (variances / sizes).sum() / count
    observed = (mean.square() / sizes).sum().clamp(min=1e-30)
    return mean * (1 - by_chance / observed).clamp(min=0)


def _completed_labels(
    training: TrainingModel,
    slopes: Sequence[Tensor],
    features: Tensor,
    labels: Tensor,
    guess: Callable[[Tensor], Tensor],
) -> Tensor:
    """Guess the missing labels, on features from which the recorder's shift is taken.

    The plain mean of the new clips would be a simpler shift. But if they show only some of the
    classes, it takes those classes for the recorder.
    """
    if not labels.isnan().any():
        return labels
    readout = training.readout()
    centred = features.flatten(1) - readout.mean
    shift = torch.zeros_like(readout.mean)
    for _ in range(_GUESSING_ROUNDS):
        guesses = guess((centred - shift) @ readout.matrix + readout.bias)
        completed = torch.where(labels.isnan(), guesses, labels)
        shifts = []
        for number, moments in enumerate(training.moments):
            shifts.append(_shift(_unexplained(moments, slopes[number], features[:, number], completed)))
        shift = torch.cat(shifts)
    return completed


def _label_shifts(training: TrainingModel, leftover: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return what each label adds to B, and each clip's error if it were left out of that.

    Only given labels count. Guesses would confirm themselves, and their errors would hide the classes.
    """
    design = (labels - training.label_centre) / training.label_unit
    prior = _PRIOR_CLIPS * torch.eye(design.shape[1], dtype=design.dtype)
    projection = solve_positive(design.T @ design + prior, design.T)
    shifts = projection @ leftover
    leverages = (design * projection.T).sum(1, keepdim=True)
    return shifts / training.label_unit[:, None], (leftover - design @ shifts) / (1 - leverages)


def _moved(
    training: TrainingModel, moments: Moments, slopes: Tensor, shift: Tensor, label_shifts: Tensor, variation: Tensor
) -> Moments:
    """Return the moments that the training data would have had on the new recorder."""
    new_slopes = slopes + label_shifts
    cross = new_slopes.T @ training.label_covariance
    within_labels = moments.covariance - moments.cross @ slopes
    covariance = within_labels + cross @ new_slopes + variation
    mean = moments.mean + shift + (moments.label_mean - training.label_centre) @ label_shifts
    return replace(moments, mean=mean, covariance=covariance, cross=cross)


def _log_odds_terms(
    training: TrainingModel, moved: Sequence[Moments], leftovers: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return `route` and `route_bias`, the test of N(new mean, T + Uᵀ U) against N(old mean, T).

    U are the leftovers. T leaves out the copies' noise, which is the very thing that tells
    recorders apart. By Woodbury's identity, the quadratic part has the rank of U.
    """
    shifts = []
    solved = []
    for number, moments in enumerate(training.moments):
        ridge = training.recipe.ridges[number] * moments.variances()
        shift = moved[number].mean - moments.mean
        shifts.append(shift)
        right_side = torch.column_stack([shift, _LEFTOVERS_IN_TEST**0.5 * leftovers[number].T])
        solved.append(solve_positive(moments.covariance + ridge.diag(), right_side))
    linear, weighted_leftovers = torch.cat(solved).tensor_split([1], dim=1)

    all_leftovers = _LEFTOVERS_IN_TEST**0.5 * torch.cat(list(leftovers), dim=1)
    strengths, mixes = torch.linalg.eigh(all_leftovers @ weighted_leftovers)
    strengths = strengths[-_TEST_RANK:]
    squared = weighted_leftovers @ mixes[:, -_TEST_RANK:] / (2 * (1 + strengths)).sqrt()
    constant = (torch.cat(shifts) @ linear - strengths.log1p().sum()) / 2

    # The depths say much the same, so they count as one.
    softening = _ODDS_SOFTENING / len(moved)
    route = torch.cat([softening * linear, softening**0.5 * squared], dim=1)
    return route, F.pad(softening * constant + _PRIOR_LOG_ODDS, (0, squared.shape[1]))
