"""An embedding's directions, ranked from content to nuisance.

They are the generalised eigenvectors of

    wanted   = T + 10 Σ B(column), over the label, the kept columns and the other domains
    unwanted = 10 B(domain) + N + C + shrinkage · I

where T is the total scatter, B that of a column's means, N that of each clip about its nearest neighbours among other
values, and C that of augmented copies about their clips. With B(label) against N this is LDA. B(domain) alone gives
NAP or LEACE, which remove only the known values; N plays the part of WCCN's within-class scatter, needs no classes,
and finds the subspace in which new values differ too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..labels import UNKNOWN, pair_weights
from .neighbours import Neighbours, nearest, parallel_recordings
from .scatter import explained, isotropic, ranked, scatter

_COLUMN_WEIGHT = 10.0
_CLIPS_FOR_A_MEAN = 8  # with fewer, the means differ by chance, and closing them would close content
_SHRINKAGE = 8.0
_SAME_KEPT = 2.0  # beside a cosine, this outweighs any likeness


class Directions(NamedTuple):
    """x = mean + write · read · (x − mean), where the coordinates read · (x − mean) are white."""

    mean: Tensor
    read: Tensor
    write: Tensor
    ratios: Tensor
    """Of wanted to unwanted scatter."""


@dataclass(frozen=True)
class Problem:
    """One domain's `codes`, beside the embeddings `x` and all else that is known of each clip."""

    x: Tensor
    codes: Tensor
    groups: Tensor
    label: Tensor | None = None
    keep: Sequence[Tensor] = ()
    others: Sequence[Tensor] = ()
    copies: Sequence[Tensor] = ()
    conditional: bool = False
    frame_scatter: Tensor | None = None
    """Of the frames about their clip's mean, if later layers read single frames. What is said lies there."""

    @property
    def kept(self) -> list[Tensor]:
        return [*([] if self.label is None else [self.label]), *self.keep]

    @property
    def values(self) -> Tensor:
        return self.codes[self.codes != UNKNOWN].unique()

    def of(self, rows: Tensor | slice) -> "Problem":
        """Some of the clips, in float64."""
        keep, others, copies = ([one[rows] for one in several] for several in (self.keep, self.others, self.copies))
        x, label = self.x[rows].double(), None if self.label is None else self.label[rows]
        codes, groups = self.codes[rows], self.groups[rows]
        return Problem(x, codes, groups, label, keep, others, copies, self.conditional, self.frame_scatter)

    def weights(self) -> Tensor:
        """With each pair of label and value weighing the same, the label no longer predicts the domain."""
        is_weighted = self.conditional and self.label is not None
        return pair_weights(self.kept[0], self.codes).double() if is_weighted else self.x.new_ones(len(self.x))

    def offsets(self) -> Tensor:
        """The domain's share of each embedding: its value's mean, or if conditional what the label leaves of that."""
        weights = self.weights()
        rest = self.x - explained(self.x, self.kept[0], weights) if self.conditional else self.x
        return explained(rest, self.codes, weights)

    def other_offsets(self) -> Tensor:
        """The other domains' share, beyond this one's: for gender, how speakers of one gender differ."""
        rest = self.x - self.offsets()
        return sum((explained(rest, column) for column in self.others), torch.zeros_like(rest))

    def neighbours(self, points: Tensor) -> Neighbours:
        preferred = [(_SAME_KEPT, one) for one in self.kept]
        decisive = 2 * _SAME_KEPT * (1 + len(preferred))
        preferred += [(-decisive, self.codes), *([(2 * decisive, self.kept[0])] if self.conditional else [])]
        return nearest(points, preferred, parallel_recordings(self.groups, self.codes, self.label))


def content_points(problem: Problem) -> Tensor:
    """Where to seek neighbours: without any domain's means, and stretched along what a first search finds shared."""
    problem = replace(problem, x=problem.x - problem.other_offsets(), others=(), copies=())
    centred = problem.x - problem.x.mean(0) - problem.offsets()
    return centred @ ranked(*_scatters(problem, centred)[2:]).T


def directions(problem: Problem, points: Tensor) -> Directions:
    mean, total, wanted, unwanted = _scatters(problem, points)
    read = ranked(wanted, unwanted)
    ratios = (read @ wanted * read).sum(1)
    # Gram-Schmidt in order: whichever leading directions are open, `write` is then their least-squares way back.
    read = torch.linalg.solve_triangular(torch.linalg.cholesky(read @ total @ read.T), read, upper=False)
    return Directions(mean, read, total @ read.T, ratios)


def _scatters(problem: Problem, points: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean, and the total, wanted and unwanted scatter."""
    weights = problem.weights()
    mean, roots = weights @ problem.x / weights.sum(), weights.sqrt()[:, None]
    x = problem.x - mean
    total = scatter(roots * x)
    total = total + 1e-4 * isotropic(total) + (0 if problem.frame_scatter is None else problem.frame_scatter)
    others = problem.other_offsets()
    shared = sum(scatter(roots * explained(x, column, weights)) for column in problem.kept)
    shared = shared + scatter(others) if problem.others else shared
    trust = min(_COLUMN_WEIGHT, len(x) / max(len(problem.values), 1) / _CLIPS_FOR_A_MEAN)
    apart = scatter(roots * (x - others - problem.neighbours(points).mean(x - others))) + 1e-6 * total
    # The sampling error of a scatter matrix grows with its effective rank, and falls with the effective clips.
    shrinkage = _SHRINKAGE * apart.trace() ** 2 / apart.square().sum() * weights.square().mean() / len(x)
    copies = sum(scatter(copy - problem.x) for copy in problem.copies) / max(2 * len(problem.copies), 1)
    unwanted = trust * scatter(roots * problem.offsets()) + apart + copies + shrinkage * isotropic(apart)
    return mean, total, total + _COLUMN_WEIGHT * shared, unwanted
