"""From embeddings and their columns to a projection gate for each domain."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..gates.projection import FADE, ProjectionGate
from ..labels import UNKNOWN
from .nuisance import Problem, content_points, directions
from .validation import Fold, accuracies, curves, folds_of, open_count

_MEANS_CLOSED_AT = 0.25


class Erasure(NamedTuple):
    gate: ProjectionGate
    folds: list[Fold]
    values: int

    def open(self, count: int) -> None:
        """Leave `count` directions open at ω = 1."""
        self.gate.closes_at.copy_(_closing_points(len(self.gate.mean), count, self.values))

    def sentence(self, domain: str, outcome: str | None = None) -> str:
        """What ω = 1 does. `outcome` replaces the held-out figures, where the model itself was asked."""
        count, width = self.gate.open_channels, len(self.gate.mean)
        return (
            f"The dial for {domain} leaves {count} of {width} directions open at ω = 1. {outcome or self._held_out()}"
        )

    def _held_out(self) -> str:
        if not self.folds:
            return "What that gains or loses could not be measured, since no value could be held out."
        count, leakage = self.gate.open_channels, curves(self.folds)[0]
        codes = torch.cat([fold.held_out.codes for fold in self.folds])
        measured = (
            f"On {len(codes)} clips of {len(codes.unique())} values that were held out in turn, the R² of telling two "
            f"values apart goes from {leakage[-1]:.2f} to {leakage[count - 1]:.2f}"
        )
        if (scores := accuracies(self.folds, count)) is None:
            return f"{measured}. Without classes, a gain or loss in accuracy could not be measured."
        return f"{measured}, and a new linear classifier's accuracy from {scores[0]:.1%} to {scores[1]:.1%}."


def erase(problem: Problem, open_channels: int | None = None) -> Erasure:
    """Rank the directions, and close them from the last on. Gates that act in a row are then to be chained."""
    points = content_points(problem)
    found, folds = directions(problem, points), folds_of(problem, points)
    erasure = Erasure(ProjectionGate(len(found.mean)), folds, len(problem.values))
    erasure.gate.load_state_dict(found._asdict(), strict=False)
    erasure.open(open_channels or open_count(problem, found, folds))
    return erasure


def problems_of(
    embeddings: Tensor,
    domains: Mapping[str, Tensor],
    label: Tensor | None,
    keep: Sequence[Tensor],
    groups: Tensor | None,
    conditional: Collection[str],
    rows: Tensor | slice = slice(None),
) -> dict[str, Problem]:
    """Each domain's, on `rows` of the clips. The other domains are to be kept."""
    groups = torch.full((len(embeddings),), UNKNOWN) if groups is None else groups
    others = {name: [column for other, column in domains.items() if other != name] for name in domains}
    return {
        name: Problem(embeddings, codes, groups, label, keep, others[name], conditional=name in conditional).of(rows)
        for name, codes in domains.items()
    }


def sample_size(values: int) -> int:
    """How many clips are enough for a column with so many values."""
    return min(max(4096, 16 * values), 16_384)


def check_open_channels(count: object) -> None:
    if count is not None and not (isinstance(count, numbers.Integral) and int(count) >= 2):
        raise InputError(f"open_channels must be a whole number from 2; got {count!r}.")


def _closing_points(width: int, open_count: int, values: int) -> Tensor:
    """The directions that tell the values' means apart close first; then the open ones shrink by a steady factor."""
    rank, open_count = torch.arange(width, dtype=torch.float64), min(open_count, width)
    knee = max(width - (values - 1), (width + open_count) / 2)
    early = _MEANS_CLOSED_AT * (width - rank) / max(width - knee, 1)
    late = 1 - (1 - _MEANS_CLOSED_AT) * (rank / open_count).log() / max(math.log(knee / open_count), 1e-9)
    return torch.where(rank < open_count, 1 + 2 * FADE, torch.where(rank < knee, late, early))
