"""An embedding's directions, ranked from content to nuisance.

They are the generalised eigenvectors of two scatter matrices:

    wanted   = T + 10 Σ B(column), over the label, the kept columns and the other domains
    unwanted = 10 B(domain) + N + C + shrinkage · I

T is the total scatter, and B that of a column's means. N is the scatter of each clip about its nearest neighbours
among the domain's other values, and C that of augmented copies about their clips.

With B(label) against N, this is LDA. B(domain) alone gives NAP or LEACE, which remove only the known values. N plays
the part of WCCN's within-class scatter. It needs no classes, and finds the subspace in which new values differ too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..labels import UNKNOWN, pair_weights
from ..whitening import whitening
from .neighbours import COSINE_RANGE, Neighbours, Preference, nearest, parallel_recordings
from .scatter import explained, isotropic, ranked, scatter

_COLUMN_WEIGHT = 10.0  # what a column names outweighs what is not named; from 1 to 100 the outcome hardly changes
_HEAD_WEIGHT = 1e4  # far above any other ratio, so that the head's directions come first
_REDUNDANT = 1e-6  # the share of variance under which an output of the head only repeats the others
_CLIPS_FOR_A_MEAN = 8  # with fewer, the means differ by chance, and closing them would close content
_SHRINKAGE = 8.0  # less removes more of new speakers, and keeps less of the words that were not fitted on
_TOTAL_RIDGE = 1e-4  # larger than the rounding of a scatter that was summed in float32, so that it stays positive
_NEIGHBOUR_RIDGE = 1e-6  # keeps the unwanted scatter positive when clips equal their neighbours


class Directions(NamedTuple):
    """A basis in which x = mean + write · read · (x − mean), and the coordinates read · (x − mean) are white."""

    mean: Tensor
    read: Tensor
    write: Tensor
    ratios: Tensor
    """Each direction's wanted scatter over its unwanted one."""


@dataclass(frozen=True)
class Problem:
    """All that is known of some clips, for removing one domain from their embeddings.

    A column is either codes `[clips]` or numbers `[clips, columns]`.

    Attributes:
        x: The embeddings `[clips, dim]`.
        codes: Each clip's value of the domain.
        groups: Each clip's source, or a negative number where it has none.
        label: The task's column.
        keep: Further columns that must stay readable.
        other_domains: The codes of the domains that have dials of their own.
        conditional: Whether to remove only what the label does not explain.
        copies: The embeddings of augmented copies of the clips.
        frame_scatter: The scatter of the frames about their clip's mean, if later layers read single frames. What is
            said lies there.
        head: The weights `[dim, outputs]` of a linear head whose answers are to lose the domain's means and no more.
    """

    x: Tensor
    codes: Tensor
    groups: Tensor
    label: Tensor | None = None
    keep: Sequence[Tensor] = ()
    other_domains: Sequence[Tensor] = ()
    conditional: bool = False
    copies: Tensor | None = None
    frame_scatter: Tensor | None = None
    head: Tensor | None = None

    @property
    def kept(self) -> list[Tensor]:
        """The label and the further columns that must stay readable."""
        if self.label is None:
            return list(self.keep)
        return [self.label, *self.keep]

    @property
    def values(self) -> Tensor:
        """The domain's known codes, each once."""
        return self.codes[self.codes != UNKNOWN].unique()

    def of(self, rows: Tensor | slice) -> "Problem":
        """The same problem for some of the clips, in float64."""
        return replace(
            self,
            x=self.x[rows].double(),
            codes=self.codes[rows],
            groups=self.groups[rows],
            label=None if self.label is None else self.label[rows],
            keep=[column[rows] for column in self.keep],
            other_domains=[codes[rows] for codes in self.other_domains],
            copies=None if self.copies is None else self.copies[rows].double(),
        )

    def weights(self) -> Tensor:
        """How much each clip counts.

        If conditional, every pair of label and value weighs the same, so that the label no longer predicts the domain.
        """
        if self.conditional and self.label is not None:
            return pair_weights(self.label, self.codes).double()
        return self.x.new_ones(len(self.x))

    def offsets(self) -> Tensor:
        """The domain's share of each embedding: its value's mean, or if conditional what the label leaves of that."""
        weights = self.weights()
        x = self.x
        if self.conditional and self.label is not None:
            x = x - explained(x, self.label, weights)
        return explained(x, self.codes, weights)

    def other_offsets(self) -> Tensor:
        """The other domains' share beyond this one's. If gender is removed, it is how speakers of one gender differ."""
        without_domain = self.x - self.offsets()
        offsets = torch.zeros_like(self.x)
        for codes in self.other_domains:
            offsets += explained(without_domain, codes)
        return offsets

    def neighbours(self, points: Tensor) -> Neighbours:
        """Find the nearest `points` that have another value of the domain and, if possible, the same kept columns."""
        preferences = [Preference(COSINE_RANGE, column) for column in self.kept]
        decisive = 2 * COSINE_RANGE * (1 + len(preferences))
        preferences.append(Preference(-decisive, self.codes))
        if self.conditional and self.label is not None:
            # Where no other value has the label, a neighbour of the same value is better than one of another label.
            preferences.append(Preference(2 * decisive, self.label))
        return nearest(points, preferences, parallel_recordings(self.groups, self.codes, self.label))


class _Scatters(NamedTuple):
    mean: Tensor
    total: Tensor
    wanted: Tensor
    unwanted: Tensor


def content_points(problem: Problem) -> Tensor:
    """Give each clip the point at which its neighbours are sought.

    The points hold no domain's means, and are stretched along what a first search finds that neighbours share.
    """
    without_others = problem.x - problem.other_offsets()
    problem = replace(problem, x=without_others, other_domains=(), copies=None)
    centred = problem.x - problem.x.mean(0) - problem.offsets()
    scatters = _scatters(problem, centred)
    return centred @ ranked(scatters.wanted, scatters.unwanted).T


def directions(problem: Problem, points: Tensor) -> Directions:
    """Rank the directions, with the neighbours that are nearest among `points`."""
    mean, total, wanted, unwanted = _scatters(problem, points)
    read = ranked(wanted, unwanted)
    ratios = (read @ wanted * read).sum(1)
    # Gram-Schmidt in order: whichever leading directions are open, `write` is then their least-squares way back.
    factor = torch.linalg.cholesky(read @ total @ read.T)
    read = torch.linalg.solve_triangular(factor, read, upper=False)
    return Directions(mean, read, total @ read.T, ratios)


def _scatters(problem: Problem, points: Tensor) -> _Scatters:
    weights = problem.weights()
    mean = weights @ problem.x / weights.sum()
    centred = problem.x - mean
    other_offsets = problem.other_offsets()

    total = scatter(centred, weights)
    if problem.frame_scatter is not None:
        total += problem.frame_scatter
    total += _TOTAL_RIDGE * isotropic(total)

    wanted = total.clone()
    for column in problem.kept:
        wanted += _COLUMN_WEIGHT * scatter(explained(centred, column, weights), weights)
    if problem.other_domains:
        wanted += _COLUMN_WEIGHT * scatter(other_offsets)

    without_others = centred - other_offsets
    from_neighbours = without_others - problem.neighbours(points).mean(without_others)
    about_neighbours = scatter(from_neighbours, weights) + _NEIGHBOUR_RIDGE * total
    shrinkage = _shrinkage(from_neighbours, problem.codes, weights)
    unwanted = about_neighbours + shrinkage * isotropic(about_neighbours)
    if problem.head is not None:
        wanted += _HEAD_WEIGHT * _scatter_that_selects(problem.head, unwanted)
    unwanted += scatter(problem.offsets(), _weights_of_offsets(problem.codes, weights))
    if problem.copies is not None:
        unwanted += scatter(problem.copies - problem.x) / 2  # a difference varies twice as much as either side
    return _Scatters(mean, total, wanted, unwanted)


def _scatter_that_selects(weights: Tensor, unwanted: Tensor) -> Tensor:
    """The scatter whose generalised eigenvectors against `unwanted` are the columns of `weights`, with a ratio of 1."""
    normalised = weights @ whitening(weights.T @ unwanted @ weights, cutoff=_REDUNDANT)
    pulled = unwanted @ normalised
    return pulled @ pulled.T


def _shrinkage(from_neighbours: Tensor, codes: Tensor, weights: Tensor) -> Tensor:
    """The sampling error of a scatter matrix grows with its effective rank, and falls with the effective clips.

    The rank is taken without the values' means. A few large ones would hide in how many directions single clips vary.
    """
    within_values = scatter(from_neighbours - explained(from_neighbours, codes, weights), weights)
    effective_rank = within_values.trace() ** 2 / within_values.square().sum().clamp(min=1e-300)
    effective_clips = len(weights) / weights.square().mean()
    return _SHRINKAGE * effective_rank.clamp(min=1) / effective_clips


def _weights_of_offsets(codes: Tensor, weights: Tensor) -> Tensor:
    """Every value's mean counts the same however rare the value is, unless it has too few clips to trust that mean."""
    _, positions, counts = codes.unique(return_inverse=True, return_counts=True)
    totals = torch.bincount(positions, weights)
    equal_totals = len(codes) / len(counts) / totals
    trust = (counts / _CLIPS_FOR_A_MEAN).clamp(max=_COLUMN_WEIGHT)
    return weights * (equal_totals * trust)[positions]
