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

CLIPS_FOR_NEIGHBOURS = 1600
"""Among fewer clips the neighbours miss content, such as emotion. Unless a column names it, more stays open."""
_FOLDS, _ENOUGH_CLIPS = 6, 1024
_LIMIT, _LOOSEST_LIMIT = 1 / 16, 1 / 3
_CONTENT, _CERTAIN_CONTENT = 1.75, 3.0
_ENOUGH_KEPT, _UNJUDGED_SHARE = 0.9, 1 / 12


class Fold(NamedTuple):
    fitted: Problem
    held_out: Problem
    found: Directions


def folds_of(problem: Problem, points: Tensor) -> list[Fold]:
    """None for two values, since a fit needs both, nor if conditional, since a value takes its labels with it."""
    values, folds = problem.values, list[Fold]()
    for number in range(min(len(values), _FOLDS) if len(values) > 2 and not problem.conditional else 0):
        out = torch.isin(problem.codes, values[number::_FOLDS])
        if out.sum() > len(values[number::_FOLDS]) + 2 and sum(len(one.held_out.x) for one in folds) < _ENOUGH_CLIPS:
            fitted = problem.of(~out)
            folds.append(Fold(fitted, problem.of(out), directions(fitted, points[~out])))
    return folds


def open_count(problem: Problem, found: Directions, folds: list[Fold]) -> int:
    """All that is clearly content, and up to half of the width while the limit allows and variance is still lost."""
    content, width = int((found.ratios > (_CONTENT if folds else _CERTAIN_CONTENT)).sum()), len(found.mean)
    if not folds:
        return max(content, round(_UNJUDGED_SHARE * width), 2)
    leakage, kept = curves(folds)
    limit = _LIMIT if problem.kept else min(_LIMIT * max(CLIPS_FOR_NEIGHBOURS / len(problem.x), 1), _LOOSEST_LIMIT)
    return max(content, int(((leakage <= limit) & (kept <= _ENOUGH_KEPT))[: width // 2].cumprod(0).sum()), 2)


def curves(folds: list[Fold]) -> tuple[Tensor, Tensor]:
    """With 1, 2, … directions open: the leakage, and the share of the variance within values that is kept."""
    distances, variances = torch.zeros(()), torch.zeros(())
    for _, held_out, found in folds:
        z = (held_out.x - found.mean) @ found.read.T
        means, values = explained(z, held_out.codes) + z.mean(0), len(held_out.values)
        within = (z - means).square().sum(0) / (len(z) - values)
        distances = distances + means.square().sum(0) / within.clamp(min=1e-6) - values
        variances = variances + within * found.write.square().sum(0)
    distances = distances.cumsum(0).clamp(min=0) / sum(len(fold.held_out.x) for fold in folds)
    return distances / (2 + distances), variances.cumsum(0) / variances.sum()


def accuracies(folds: list[Fold], count: int) -> tuple[float, float] | None:
    """Of a shrinkage LDA for the label's classes on the held-out values: on all directions, and on the open ones."""
    hits = []
    for fitted, held_out, found in folds:
        if fitted.label is None or held_out.label is None or fitted.label.ndim > 1:
            return None
        known, scored = fitted.label != UNKNOWN, held_out.label != UNKNOWN
        if known.any():
            spaces = torch.eye(len(found.mean)).double(), found.read[:count].T
            guesses = [_lda(fitted.x[known] @ one, fitted.label[known], held_out.x[scored] @ one) for one in spaces]
            hits.append(torch.stack(guesses) == held_out.label[scored])
    before, after = torch.cat(hits, 1).double().mean(1) if hits else torch.full((2,), torch.nan)
    return None if before.isnan() else (before.item(), after.item())


def _lda(x: Tensor, classes: Tensor, new: Tensor) -> Tensor:
    names, position = classes.unique(return_inverse=True)
    means = F.normalize(F.one_hot(position).double(), p=1, dim=0).T @ x
    within = scatter(x - means[position])
    slopes = torch.linalg.solve(within + x.shape[1] / len(x) * isotropic(within + 1e-6 * scatter(x)), means.T)
    return names[(new @ slopes - (means.T * slopes).sum(0) / 2).argmax(1)]
