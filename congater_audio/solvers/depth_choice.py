"""Choosing, by cross-validation, which depths a readout reads and how much each counts.

A model's lower depths tell more of the recorder than its top does. Yet what they tell of the task
carries over to other recorders far better, so the choice leans towards them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import needs_extra
from .readout import Moments, Recipe, clip_sums, copy_sums, feature_variances

# Accuracy changes little between neighbours, so a finer grid would only cost time.
_RIDGES = (0.03, 0.15, 0.75, 3.75)
# Without a penalty, the weights would grow for ever once every held-out clip is right.
_WEIGHT_PENALTY = 5e-5
# A depth with less than this share of the weights changes too few answers to be worth its pooling.
_LEAST_SHARE = 0.02
# When nearly every clip is right, the standard error vanishes, yet so small a gain changes no answer.
_NEGLIGIBLE_LOSS = 0.01


@dataclass(frozen=True)
class Examples:
    """Labelled clips, ready for cross-validation."""

    views: Sequence[Tensor]
    """The pooled depths `[clips, depths, features]` of the clips, and then of each set of copies."""
    labels: Tensor
    """`[clips, labels]`: indicators of classes or tags, or numbers."""
    weights: Tensor
    """How much each clip counts. The weights average 1."""
    folds: Tensor
    """Each clip's fold. If all are in one, nothing is held out."""
    losses: Callable[[Tensor], Tensor]
    """Maps scores `[clips, labels]` to each clip's loss."""
    are_numbers: bool = False
    """Whether the scores are to be the labels themselves, and not logits."""

    def moments(self, depth: int) -> Moments:
        """Return the moments of one depth over all clips."""
        features, *copies = (view[:, depth].double() for view in self.views)
        sums = clip_sums(features, self.labels, self.weights)
        return Moments.of(sums, copy_sums(features, copies, self.weights) / sums[0, 0])

    def label_covariance(self) -> Tensor:
        """Return the covariance of the labels over all clips."""
        sums = clip_sums(self.labels.double(), self.labels[:, :0], self.weights)
        return Moments.of(sums, torch.zeros(())).covariance

    def standardised(self, depth: int) -> Tensor:
        """Return `[views, clips, features]` of one depth, centred and divided by the root of diag S."""
        views = torch.stack([view[:, depth] for view in self.views]).float()
        variances, mean = torch.var_mean(views[0], dim=0, correction=0)
        of_copies = (views[1:] - views[0]).square().mean((0, 1)).nan_to_num()  # NaN without copies
        return (views - mean) / feature_variances(mean, variances, of_copies).sqrt()


class Choice(NamedTuple):
    """A recipe, and the scores `[views, clips, labels]` that it gave each clip while holding it out."""

    recipe: Recipe
    held_out_scores: Tensor
    losses: Tensor
    """Each clip's weighted loss on those scores, averaged over its views."""


class _Mixture(NamedTuple):
    weights: Tensor
    bias: Tensor
    scores: Tensor
    losses: Tensor


def choose_depths(examples: Examples) -> Choice:
    """Choose each depth's ridge, and weights from 0 upwards that minimise the held-out loss."""
    ridges = []
    predictions = []
    for depth in range(examples.views[0].shape[1]):
        ridge, held_out = _best_ridge(examples, depth)
        ridges.append(ridge)
        predictions.append(held_out)
    stacked = torch.stack(predictions)

    weights = _lowest_good_mixture(examples, stacked).weights
    depths = (weights >= _LEAST_SHARE * weights.sum()).nonzero()[:, 0]
    mixture = _mix(examples, stacked[depths])
    reach = (mixture.scores - mixture.scores[0].mean(0)).norm(dim=-1).max().double()
    chosen_ridges = torch.tensor(ridges, dtype=torch.float64)[depths]
    recipe = Recipe(tuple(depths.tolist()), chosen_ridges, mixture.weights, mixture.bias, reach)
    return Choice(recipe, mixture.scores, mixture.losses)


def _best_ridge(examples: Examples, depth: int) -> tuple[float, Tensor]:
    """Return the ridge with the lowest held-out loss, and its predictions `[views, clips, labels]`.

    Copies already steady the regression, and on real microphones a small ridge then does best. So
    with copies, the smallest ridge that is not clearly worse is taken.
    """
    predictions = _held_out_predictions(examples, depth)
    losses = torch.stack([_mix(examples, predicted[None]).losses for predicted in predictions])
    best = int(losses.mean(1).argmin())
    if len(examples.views) > 1:
        best = next(number for number in range(best + 1) if not _is_clearly_lower(losses[best], losses[number]))
    return _RIDGES[best], predictions[best].clone()


def _held_out_predictions(examples: Examples, depth: int) -> Tensor:
    """Return `[ridges, views, clips, labels]`. Standardised features allow float32, which is several times faster."""
    views = _in_own_span(examples.standardised(depth))
    label_mean = examples.labels.mean(0)
    labels = examples.labels - label_mean

    def sums_over(rows: Tensor) -> tuple[Tensor, Tensor]:
        features, *copies = views[:, rows]
        weights = examples.weights[rows]
        return clip_sums(features, labels[rows], weights), copy_sums(features, copies, weights)

    folds = [(examples.folds == fold).nonzero()[:, 0] for fold in examples.folds.unique()]
    fold_sums = [sums_over(rows) for rows in folds]
    all_sums = torch.stack([sums for sums, _ in fold_sums]).sum(0)
    all_noise_sums = torch.stack([noise_sums for _, noise_sums in fold_sums]).sum(0)

    predictions = torch.empty(len(_RIDGES), len(views), *labels.shape)
    for rows, (sums, noise_sums) in zip(folds, fold_sums, strict=True):
        learnt_sums = all_sums
        learnt_noise_sums = all_noise_sums
        if len(folds) > 1:
            learnt_sums = all_sums - sums
            learnt_noise_sums = all_noise_sums - noise_sums
        moments = Moments.of(learnt_sums, learnt_noise_sums / learnt_sums[0, 0])
        features = views[:, rows] - moments.mean
        for number, ridge in enumerate(_RIDGES):
            matrix = moments.regression(ridge, variances=1.0)
            predictions[number][:, rows] = features @ matrix + moments.label_mean + label_mean
    return predictions


def _in_own_span(views: Tensor) -> Tensor:
    """Rotate few clips into the space that they span. Ridge regression gives the same there, at far less cost."""
    rows = views.flatten(0, 1)
    if len(rows) >= rows.shape[1]:
        return views
    coordinates = torch.linalg.qr(rows.T, mode="r").R.T
    return coordinates.reshape(*views.shape[:2], -1)


def _lowest_good_mixture(examples: Examples, predictions: Tensor) -> _Mixture:
    """Mix the fewest lowest depths that come within one standard error of all depths' loss.

    The blocks above them need not run. And a backbone that has learnt these very clips flatters
    its top, so the top has to be clearly better to be read.
    """
    best = _mix(examples, predictions)
    for count in range(2, len(predictions)):  # the first block always runs
        mixture = _mix(examples, predictions[:count])
        if not _is_clearly_lower(best.losses, mixture.losses):
            return mixture
    return best


def _is_clearly_lower(losses: Tensor, other_losses: Tensor) -> bool:
    """Say whether the mean of `losses` lies more than its standard error below the other mean."""
    standard_error = losses.std(correction=0) / len(losses) ** 0.5
    return bool(losses.mean() + max(float(standard_error), _NEGLIGIBLE_LOSS) < other_losses.mean())


@torch.enable_grad()
def _mix(examples: Examples, predictions: Tensor) -> _Mixture:
    """Weigh the depths' `predictions` `[depths, views, clips, labels]`, and add a bias.

    All labels share the bias. One of their own would fit the quirks of the copies, and costs accuracy.
    """
    with needs_extra("train"):
        from scipy.optimize import minimize

    depth_count = len(predictions)
    centre, unit = label_scale(examples.labels, examples.are_numbers)
    centred = predictions - centre

    def mixture_for(parameters: Tensor) -> tuple[_Mixture, Tensor]:
        weights, shared_bias = parameters.split([depth_count, 1])
        offset = centre + unit * shared_bias
        scores = torch.tensordot(weights.float(), centred, dims=1) + offset.float()
        losses = torch.stack([examples.losses(view) for view in scores]).mean(0) * examples.weights
        penalty = _WEIGHT_PENALTY * weights.square().sum()
        bias = offset - weights.sum() * centre
        return _Mixture(weights, bias, scores, losses), penalty / 2

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.from_numpy(values).requires_grad_()
        mixture, penalty = mixture_for(parameters)
        total = mixture.losses.mean() + penalty
        (gradient,) = torch.autograd.grad(total, parameters)
        return total.item(), gradient.numpy()

    bounds = [(0, None)] * depth_count + [(None, None)]
    result = minimize(objective, np.zeros(len(bounds)), jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-6)
    return mixture_for(torch.from_numpy(result.x))[0]


def label_scale(labels: Tensor, are_numbers: bool) -> tuple[Tensor, Tensor]:
    """Return each label's centre and unit: 0 and 1 for classes and tags, and else mean and deviation."""
    if not are_numbers:
        return labels.new_zeros(labels.shape[1]), labels.new_ones(labels.shape[1])
    deviation, mean = torch.std_mean(labels, dim=0, correction=0)
    return mean, deviation.where(deviation > 0, 1.0)
