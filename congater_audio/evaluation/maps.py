"""A flat map of embeddings that shows how well a domain's values can be told apart.

The commonest values get places on a ring, and a ridge regression learns to send each clip to its value's place. Every
clip is placed by a regression that did not learn from it, so clusters are real. It learns anew for each layer and ω,
since on a fixed projection the clusters would also merge if the domain had only moved to other directions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..labels import UNKNOWN, balancing_weights
from .leakage import ProbeFolds, choose_folds
from .scoring import name_of

_MOST_VALUES, _MOST_CLIPS = 10, 1500
_RIDGE = 0.05
_EDGE = 1.65  # of the page's frame, where the ring's radius is 1


@dataclass(frozen=True)
class EmbeddingMap:
    """`points` holds, for each step of the page's slider, an `[x, y]` for each clip, whose value `codes` gives."""

    values: list[str]
    codes: list[int]
    points: list[list[list[float]]] = field(repr=False)


@dataclass(frozen=True)
class MapMaker:
    values: list[str]
    rows: Tensor
    folds: ProbeFolds

    def points(self, embeddings: Tensor) -> list[list[float]]:
        x = embeddings[self.rows].double()
        x = (x - x.mean(0)) / x.std(0).clamp(min=1e-12)
        codes = self.folds.scored_codes
        angles = 2 * torch.pi * codes / len(self.values)
        aims, placed = torch.stack([angles.cos(), angles.sin()], 1).double(), []
        for taught, scored in self.folds.folds:
            weighted = x[taught].T * balancing_weights(torch.bincount(codes[taught]))[codes[taught]] / len(taught)
            slopes = torch.linalg.solve(weighted @ x[taught] + _RIDGE * torch.eye(x.shape[1]), weighted @ aims[taught])
            placed.append(x[scored] @ slopes)
        points = torch.cat(placed)
        if len(self.values) == 2:  # two places span only a line, so the clips are spread out across it
            points[:, 1] = torch.randperm(len(points), generator=torch.Generator().manual_seed(0)) / len(points) - 0.5
        return points.clamp(-_EDGE, _EDGE).round(decimals=2).tolist()

    def finished(self, points: list[list[list[float]]]) -> EmbeddingMap:
        return EmbeddingMap(self.values, self.folds.scored_codes[self.folds.scored_rows].tolist(), points)


def map_maker(
    codes: Tensor, groups: Tensor, domain: str, names: Mapping[str, Sequence[str]], seed: int
) -> MapMaker | None:
    """None if fewer than two values have two clips."""
    counts = torch.bincount(codes[codes != UNKNOWN])
    rows = torch.isin(codes, counts.topk(min(_MOST_VALUES, len(counts))).indices).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:_MOST_CLIPS]]
    if (folds := choose_folds(None, codes[rows], groups[rows], seed)) is None:
        return None
    values = codes[rows][folds.scored_rows].unique().tolist()
    return MapMaker([name_of(names, domain, code) for code in values], rows, folds)
