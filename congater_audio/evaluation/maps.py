"""A flat map of embeddings that shows how well a domain's values can be told apart.

The commonest values get places on a ring, and each clip is drawn toward the places of the values that
a linear classifier takes it for. That classifier did not learn from the clip, so clusters of one colour
are real. It learns anew for each layer and ω. On a fixed projection, the clusters would also merge if
the domain had only moved to other directions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from ..labels import balancing_weights
from ..measures.folds import Folds, Sources, Split, commonest, cross_validation, random_rows
from .wording import Names, name_of

Points: TypeAlias = list[list[float]]
"""An `[x, y]` for each clip. The ring has radius 1."""

# The eye tells no more colours apart, and a browser moves no more dots smoothly.
_MOST_VALUES = 10
_MOST_CLIPS = 1500
# On standardised embeddings. It keeps the regression solvable with fewer clips than directions.
_RIDGE = 0.05
# The scores aim at 0 and 1. With this factor, a lead of one half gives a value nearly all of a clip's vote.
_SHARPNESS = 8
# Clips of one place spread this far, so that they do not cover each other or reach the next place.
_SCATTER = 0.09


@dataclass(frozen=True)
class EmbeddingMap:
    """The dots of a page's map."""

    values: list[str]
    """The names of the domain's values that are shown."""
    codes: list[int]
    """Each clip's position in `values`."""
    points: list[Points] = field(repr=False)
    """The clips' places, for each position of the page's slider."""


def map_folds(codes: Tensor, sources: Sources, seed: int) -> Folds | None:
    """Choose the clips that a map shows, and their folds. Returns None unless two values have two clips each."""
    is_common = torch.isin(codes, commonest(codes, _MOST_VALUES))
    rows = random_rows(is_common.nonzero()[:, 0], _MOST_CLIPS, seed)
    folds = cross_validation(codes[rows], sources.at(rows), seed)
    if folds is None:
        return None
    splits = [Split(rows[learnt], rows[scored]) for learnt, scored in folds.splits]
    return Folds(splits, codes, sources.groups)


def map_points(folds: Folds, embeddings: Tensor) -> Points:
    """Place the clips of `folds.scored_rows` on the map."""
    shown = folds.scored_rows
    values = folds.targets[shown].unique()
    mean = embeddings[shown].mean(0)
    deviation = embeddings[shown].std(0).clamp(min=1e-12)

    def standardised(rows: Tensor) -> Tensor:
        return ((embeddings[rows] - mean) / deviation).double()

    votes = []
    for learnt, scored in folds.splits:
        codes = torch.searchsorted(values, folds.targets[learnt])
        scores = standardised(scored) @ _ridge_classifier(standardised(learnt), codes, len(values))
        votes.append((_SHARPNESS * scores).softmax(1))
    angles = 2 * torch.pi * torch.arange(len(values)) / len(values)
    ring = torch.stack([angles.cos(), angles.sin()], 1).double()
    # Each clip has the same offset at every slider position, so only the embeddings move it.
    offsets = torch.randn(len(shown), 2, generator=torch.Generator().manual_seed(0))
    points = torch.cat(votes) @ ring + _SCATTER * offsets
    return points.round(decimals=2).tolist()


def _ridge_classifier(x: Tensor, codes: Tensor, values: int) -> Tensor:
    """Return the matrix `[width, values]` that best predicts the one-hot codes. All values weigh the same."""
    weights = balancing_weights(torch.bincount(codes))[codes] / len(x)
    weighted = x.T * weights
    goals = F.one_hot(codes, values).double()
    return torch.linalg.solve(weighted @ x + _RIDGE * torch.eye(x.shape[1]), weighted @ goals)


def finished_map(folds: Folds, points: Sequence[Points], domain: str, names: Names) -> EmbeddingMap:
    """Join the points of all slider positions with the clips' values and their names."""
    values, codes = folds.targets[folds.scored_rows].unique(return_inverse=True)
    value_names = [name_of(names, domain, code) for code in values.tolist()]
    return EmbeddingMap(value_names, codes.tolist(), list(points))
