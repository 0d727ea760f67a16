"""Each clip's nearest neighbours among the *other* values of a domain.

What a clip shares with them is content, and what sets it apart is the domain, or noise. So they stand in for the same
sound on another device, or the same word from another speaker, and need no labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..labels import UNKNOWN
from ..whitening import whitening
from .scatter import scatter

_MOST, _CLIPS_A_NEIGHBOUR = 20, 64
_ROWS_AT_ONCE = 2048


class Neighbours(NamedTuple):
    """Both are `[clips, neighbours]`, and each clip's weights sum to 1."""

    rows: Tensor
    weights: Tensor

    def mean(self, x: Tensor) -> Tensor:
        return F.embedding_bag(self.rows, x, mode="sum", per_sample_weights=self.weights.to(x.dtype))


def nearest(points: Tensor, preferred: Sequence[tuple[float, Tensor]], parallel: Tensor) -> Neighbours:
    """By the cosine of `points`, plus each preferred column's weight where it agrees.

    Clips with the same code in `parallel` are recordings of one sound, and each other's only neighbours.
    """
    points, found = F.normalize(points.float(), dim=1), []
    certain = 4 * (1 + sum(abs(weight) for weight, _ in preferred))
    for rows in torch.arange(len(points)).split(_ROWS_AT_ONCE):
        likeness = points[rows] @ points.T
        for weight, column in (*preferred, (certain, parallel)):
            likeness.add_(_agreement(column, rows), alpha=weight)
        likeness[torch.arange(len(rows)), rows] = -certain
        found.append(likeness.topk(min(_MOST, 1 + len(points) // _CLIPS_A_NEIGHBOUR)))
    likeness, rows = (torch.cat(parts) for parts in zip(*found, strict=True))
    is_parallel = likeness > certain / 2
    return Neighbours(rows, F.normalize((is_parallel | ~is_parallel[:, :1]).float(), p=1, dim=1))


def parallel_recordings(groups: Tensor, codes: Tensor, label: Tensor | None) -> Tensor:
    """A code for the clips of one group and class, where no two of them have the same value. Otherwise unknown."""
    classes = label if label is not None and label.ndim == 1 else groups
    sound = torch.stack([groups, classes]).unique(dim=1, return_inverse=True)[1]
    values = torch.bincount(torch.stack([sound, codes]).unique(dim=1)[0])
    return torch.where((values == torch.bincount(sound))[sound] & (groups >= 0), sound, UNKNOWN)


def neighbour_leakage(x: Tensor, codes: Tensor, groups: Tensor) -> float:
    """The share of a clip's nearest neighbours in other groups that have its value, less chance. It needs no probe.

    `x` is whitened first, so that what has only been made small still counts.
    """
    x, groups, codes = (one[codes != UNKNOWN] for one in (x.double(), groups, codes))
    white = (x - x.mean(0)) @ whitening(scatter(x - x.mean(0)), cutoff=1e-9)
    rows = nearest(white, [(-2.0, groups)], torch.full_like(codes, UNKNOWN)).rows
    chance = (torch.bincount(codes) / len(codes)).square().sum()
    return ((codes[rows] == codes[:, None]).double().mean() - chance).item()


def _agreement(column: Tensor, rows: Tensor) -> Tensor:
    """1 for equal codes or numbers, and 0 on average for unrelated numbers."""
    if column.ndim == 1:
        return (column[rows, None] == column) & (column != UNKNOWN)
    centred = (column - column.nanmean(0)).nan_to_num().float()
    return 1 - torch.cdist(centred[rows], centred).square() / (2 * centred.square().sum(1).mean() + 1e-30)
