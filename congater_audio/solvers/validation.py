"""How many directions may stay open, judged on values of the domain that the directions were not fitted on.

Along white direction j, a held-out value's mean lies m_j from the training mean, and its clips vary by v_j about it.
With d² = Σ m_j² / v_j over the open directions, d² / (2 + d²) is the R² with which a linear probe tells two new values
apart. That is the *leakage*, and the count is the largest that holds it under a limit.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..labels import UNKNOWN
from .nuisance import Directions, Problem, directions
from .scatter import explained, isotropic, scatter

FEWEST_OPEN = 2
"""The smallest count of directions that stay open at ω = 1."""

# Each trial is a whole fit, so there are only as many as a steady estimate needs.
_MOST_TRIALS = 6
_ENOUGH_HELD_OUT_CLIPS = 1024

_LEAKAGE_LIMIT = 1 / 16  # a probe then tells two new values apart in about 60% of their clips
_CLIPS_FOR_NEIGHBOURS = 1600  # among fewer, the neighbours miss content that no column names, such as emotion
_LOOSEST_LEAKAGE_LIMIT = 1 / 3
_ENOUGH_VARIANCE = 0.9  # opening more would keep little more, and could only leak

_CONTENT_RATIO = 1.75  # a direction of pure noise has a ratio of about 1
_CERTAIN_CONTENT_RATIO = 3.0  # directions between the two ratios often hold as much of new values as of content
_UNCHECKED_OPEN_SHARE = 1 / 12  # of the width; about what trials choose for real embeddings


class Trial(NamedTuple):
    """Directions that were fitted without some of the domain's values, and the clips of those values."""

    fitted: Problem
    held_out: Problem
    directions: Directions


class Curves(NamedTuple):
    """What held-out values show with 1, 2, … directions open."""

    leakage: Tensor
    variance_kept: Tensor
    """The share of the variance within values that the open directions hold."""


class Accuracies(NamedTuple):
    """Those of a new linear classifier on held-out values, with all directions and with the open ones."""

    before: float
    after: float


def hold_out_values(problem: Problem, points: Tensor) -> list[Trial]:
    """Fit the directions several times, each time without some of the domain's values.

    A domain of two values gets no trials, since a fit needs both. Nor does a conditional one, since a value would take
    its labels with it.
    """
    values = problem.values
    if len(values) <= 2 or problem.conditional:
        return []
    trials = []
    held_out_clips = 0
    for number in range(min(len(values), _MOST_TRIALS)):
        held_out_values = values[number::_MOST_TRIALS]
        is_held_out = torch.isin(problem.codes, held_out_values)
        if is_held_out.sum() <= len(held_out_values) + 2:  # too few clips for a variance about the values' means
            continue
        fitted = problem.of(~is_held_out)
        trials.append(Trial(fitted, problem.of(is_held_out), directions(fitted, points[~is_held_out])))
        held_out_clips += int(is_held_out.sum())
        if held_out_clips >= _ENOUGH_HELD_OUT_CLIPS:
            break
    return trials


def open_count(problem: Problem, ratios: Tensor, trials: list[Trial]) -> int:
    """Choose how many directions stay open at ω = 1.

    Those that are clearly content do. More follow while the leakage stays under its limit and variance is still being
    lost, up to half of the width.
    """
    width = len(ratios)
    if not trials:
        certain_content = int((ratios > _CERTAIN_CONTENT_RATIO).sum())
        return max(certain_content, round(_UNCHECKED_OPEN_SHARE * width), FEWEST_OPEN)

    leakage, variance_kept = curves(trials)
    may_open = (leakage <= _leakage_limit(problem)) & (variance_kept <= _ENOUGH_VARIANCE)
    leading_that_may_open = int(may_open[: width // 2].cumprod(0).sum())
    content = int((ratios > _content_ratio(problem)).sum())
    return max(content, leading_that_may_open, FEWEST_OPEN)


def curves(trials: list[Trial]) -> Curves:
    """Measure the leakage and the variance that is kept, for every count of open directions."""
    distance_sums = []
    variances = []
    for _, held_out, (mean, read, write, _) in trials:
        coordinates = (held_out.x - mean) @ read.T
        value_means = explained(coordinates, held_out.codes) + coordinates.mean(0)
        value_count = len(held_out.values)
        within_values = (coordinates - value_means).square().sum(0) / (len(coordinates) - value_count)
        # Each value's estimated mean adds 1 to this sum by chance alone.
        distance_sums.append(value_means.square().sum(0) / within_values.clamp(min=1e-6) - value_count)
        variances.append(within_values * write.square().sum(0))

    clip_count = sum(len(trial.held_out.x) for trial in trials)
    running_sum = torch.stack(distance_sums).sum(0).cumsum(0) / clip_count
    # Where all values say the same words, their means along those vary less than by chance. That must not offset the
    # leakage of later directions, so the sum starts again wherever it would fall below 0.
    squared_distances = running_sum - running_sum.cummin(0).values.clamp(max=0)
    variance = torch.stack(variances).sum(0)
    return Curves(squared_distances / (2 + squared_distances), variance.cumsum(0) / variance.sum())


def accuracies(trials: list[Trial], count: int) -> Accuracies | None:
    """Score a shrinkage LDA for the label on the held-out values. Without classes there is nothing to score."""
    hits_before = []
    hits_after = []
    for fitted, held_out, trial_directions in trials:
        if fitted.label is None or held_out.label is None or fitted.label.ndim > 1:
            return None
        is_learnt = fitted.label != UNKNOWN
        is_scored = held_out.label != UNKNOWN
        if not (is_learnt.any() and is_scored.any()):
            continue
        learnt = fitted.x[is_learnt]
        classes = fitted.label[is_learnt]
        scored = held_out.x[is_scored]
        truth = held_out.label[is_scored]
        to_open = trial_directions.read[:count].T
        hits_before.append(_classify(learnt, classes, scored) == truth)
        hits_after.append(_classify(learnt @ to_open, classes, scored @ to_open) == truth)
    if not hits_before:
        return None
    return Accuracies(torch.cat(hits_before).double().mean().item(), torch.cat(hits_after).double().mean().item())


def _content_ratio(problem: Problem) -> float:
    """With many clips and a column that names the content, the trials can judge the doubtful directions."""
    if problem.kept and len(problem.x) >= _CLIPS_FOR_NEIGHBOURS:
        return _CERTAIN_CONTENT_RATIO
    return _CONTENT_RATIO


def _leakage_limit(problem: Problem) -> float:
    """The limit is looser for few clips of which no column names the content, so that more of it stays."""
    if problem.kept:
        return _LEAKAGE_LIMIT
    looseness = max(_CLIPS_FOR_NEIGHBOURS / len(problem.x), 1)
    return min(looseness * _LEAKAGE_LIMIT, _LOOSEST_LEAKAGE_LIMIT)


def _classify(learnt: Tensor, classes: Tensor, new: Tensor) -> Tensor:
    """The classes that a shrinkage LDA gives to the embeddings `new`."""
    codes, positions = classes.unique(return_inverse=True)
    averaging = F.normalize(F.one_hot(positions).double(), p=1, dim=0)
    means = averaging.T @ learnt
    within_classes = scatter(learnt - means[positions])
    clip_count, width = learnt.shape
    # The total scatter keeps the shrinkage above 0 where each class has one clip.
    shrinkage = width / clip_count * isotropic(within_classes + 1e-6 * scatter(learnt))
    slopes = torch.linalg.solve(within_classes + shrinkage, means.T)
    biases = -(means.T * slopes).sum(0) / 2
    return codes[(new @ slopes + biases).argmax(1)]
