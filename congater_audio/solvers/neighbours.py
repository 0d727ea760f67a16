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

COSINE_RANGE = 2.0
"""A preference of this weight outweighs any difference between two cosines."""
_CLIPS_A_NEIGHBOUR = 64  # in a small corpus, few clips share a clip's content
_MOST_NEIGHBOURS = 20  # more hardly steady their mean
_ROWS_AT_ONCE = 2048  # bounds the memory of the table of similarities
_ROUNDING = 1e-9  # a direction with less than this share of the largest variance is rounding error


class Preference(NamedTuple):
    """Clips that agree in `column` count as more similar by `weight`, or as less if it is negative."""

    weight: float
    column: Tensor


class Neighbours(NamedTuple):
    """Each clip's neighbours, and how much each counts. Both are `[clips, neighbours]`, and weights sum to 1."""

    rows: Tensor
    weights: Tensor

    def mean(self, x: Tensor) -> Tensor:
        """For each clip, the mean of its neighbours' rows of `x`."""
        return F.embedding_bag(self.rows, x, mode="sum", per_sample_weights=self.weights.to(x.dtype))


def nearest(points: Tensor, preferences: Sequence[Preference], sounds: Tensor) -> Neighbours:
    """Find the clips that are most similar to each, by the cosine of their `points` and by `preferences`.

    Clips with the same known code in `sounds` are parallel recordings, and are each other's only neighbours.
    """
    points = F.normalize(points.float(), dim=1)
    count = min(1 + len(points) // _CLIPS_A_NEIGHBOUR, _MOST_NEIGHBOURS)
    usual_limit = 1 + sum(abs(weight) for weight, _ in preferences)
    overriding = 4 * usual_limit

    best_similarities = []
    best_rows = []
    for rows in torch.arange(len(points)).split(_ROWS_AT_ONCE):
        similarities = points[rows] @ points.T
        for weight, column in [*preferences, Preference(overriding, sounds)]:
            similarities.add_(_agreement(column, rows), alpha=weight)
        similarities[torch.arange(len(rows)), rows] = -overriding  # no clip is its own neighbour
        best = similarities.topk(count)
        best_similarities.append(best.values)
        best_rows.append(best.indices)

    is_parallel = torch.cat(best_similarities) > overriding / 2
    has_parallel = is_parallel.any(1, keepdim=True)
    is_neighbour = is_parallel | ~has_parallel
    return Neighbours(torch.cat(best_rows), F.normalize(is_neighbour.float(), p=1, dim=1))


def parallel_recordings(groups: Tensor, codes: Tensor, label: Tensor | None) -> Tensor:
    """Give a common code to the clips that are one sound under different values of the domain.

    Those are the clips of one group and class, provided that no two of them have the same value. All others get the
    unknown code.
    """
    keys = [groups]
    if label is not None and label.ndim == 1:
        keys.append(label)
    _, sounds = torch.stack(keys).unique(dim=1, return_inverse=True)
    sound_of_each_pair = torch.stack([sounds, codes]).unique(dim=1)[0]
    values_differ = torch.bincount(sound_of_each_pair) == torch.bincount(sounds)
    has_group = groups >= 0
    return torch.where(values_differ[sounds] & has_group, sounds, UNKNOWN)


def neighbour_leakage(x: Tensor, codes: Tensor, groups: Tensor) -> float:
    """Measure leakage without a probe: the share of a clip's nearest neighbours that have its value, less chance.

    Neighbours come from other groups. `x` is whitened first, so that what has only been made small still counts.
    """
    is_known = codes != UNKNOWN
    codes = codes[is_known]
    x = x[is_known].double()
    centred = x - x.mean(0)
    white = centred @ whitening(scatter(centred), cutoff=_ROUNDING)

    other_group = Preference(-COSINE_RANGE, groups[is_known])
    neighbours = nearest(white, [other_group], sounds=torch.full_like(codes, UNKNOWN))
    same_value = (codes[neighbours.rows] == codes[:, None]).double().mean()
    chance = (torch.bincount(codes) / len(codes)).square().sum()
    return (same_value - chance).item()


def _agreement(column: Tensor, rows: Tensor) -> Tensor:
    """Compare the clips in `rows` with all clips. Equal entries give 1, and unrelated numbers give 0 on average."""
    if column.ndim == 1:
        return (column[rows, None] == column) & (column != UNKNOWN)
    centred = (column - column.nanmean(0)).nan_to_num().float()
    squared_distances = torch.cdist(centred[rows], centred).square()
    usual_squared_distance = 2 * centred.square().sum(1).mean()
    return 1 - squared_distances / (usual_squared_distance + 1e-30)
