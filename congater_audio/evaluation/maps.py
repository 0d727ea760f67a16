"""A flat map of embeddings that shows how well a domain's values can be told apart.

The commonest values get places on a ring, and a ridge regression learns to send each clip to its value's place. Every
clip is placed by a regression that did not learn from it, so clusters are real. It learns anew for each layer and ω,
since on a fixed projection the clusters would also merge if the domain had only moved to other directions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..labels import balancing_weights
from ..measures.folds import Folds, Sources, cross_validation, known
from .tables import Names, name_of

_MOST_VALUES, _MOST_CLIPS = 10, 1500
_RIDGE = 0.05
_EDGE = 1.65  # of the page's frame, where the ring's radius is 1


@dataclass(frozen=True)
class EmbeddingMap:
    """`points` holds, for each step of the page's slider, an `[x, y]` for each clip, whose value `codes` gives."""

    values: list[str]
    codes: list[int]
    points: list[list[list[float]]] = field(repr=False)


def commonest(codes: Tensor, most: int) -> Tensor:
    counts = torch.bincount(codes[known(codes)])
    return counts.topk(min(most, len(counts))).indices


def map_folds(codes: Tensor, sources: Sources, seed: int) -> Folds | None:
    """Of the clips that a map shows. None if fewer than two values have two clips."""
    rows = torch.isin(codes, commonest(codes, _MOST_VALUES)).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:_MOST_CLIPS]]
    if (folds := cross_validation(codes[rows], sources.at(rows), seed)) is None:
        return None
    return Folds([(rows[learnt], rows[scored]) for learnt, scored in folds.parts], codes, sources.groups)


def map_points(folds: Folds, embeddings: Tensor) -> list[list[float]]:
    shown = torch.cat(folds.parts[0])
    values, placed = folds.targets[shown].unique(), []
    mean, deviation = embeddings[shown].mean(0), embeddings[shown].std(0).clamp(min=1e-12)
    for learnt, scored in folds.parts:
        x, held_out = (((embeddings[rows] - mean) / deviation).double() for rows in (learnt, scored))
        codes = torch.searchsorted(values, folds.targets[learnt])
        angles = 2 * torch.pi * codes.double() / len(values)
        weighted = x.T * balancing_weights(torch.bincount(codes))[codes] / len(x)
        ring = torch.stack([angles.cos(), angles.sin()], 1)
        placed.append(held_out @ torch.linalg.solve(weighted @ x + _RIDGE * torch.eye(x.shape[1]), weighted @ ring))
    points = torch.cat(placed)
    if len(values) == 2:  # two places span only a line, so the clips are spread out across it
        points[:, 1] = torch.randperm(len(points), generator=torch.Generator().manual_seed(0)) / len(points) - 0.5
    return points.clamp(-_EDGE, _EDGE).round(decimals=2).tolist()


def finished_map(folds: Folds, points: Sequence[list[list[float]]], domain: str, names: Names) -> EmbeddingMap:
    values, codes = folds.targets[torch.cat([scored for _, scored in folds.parts])].unique(return_inverse=True)
    return EmbeddingMap([name_of(names, domain, code) for code in values.tolist()], codes.tolist(), list(points))
