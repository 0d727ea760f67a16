"""95% intervals that respect groups, since the clips of one patient or recording are not independent."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Statistic: TypeAlias = Callable[[Tensor], float]
"""A function that computes a figure for any choice of rows."""

# The bounds then vary by about 4% of the interval's width from seed to seed.
_RESAMPLES = 300


def resamples(groups: Tensor, seed: int) -> Iterator[Tensor]:
    """Yield the rows of bootstrap samples. They draw whole groups, or single clips if there is one group."""
    if len(groups.unique()) < 2:
        groups = torch.arange(len(groups))
    distinct, group_of_clip = groups.unique(return_inverse=True)
    count = len(distinct)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(_RESAMPLES):
        drawn = torch.randint(count, (count,), generator=generator)
        times_drawn = torch.bincount(drawn, minlength=count)
        yield torch.repeat_interleave(times_drawn[group_of_clip])


def bootstrap_interval(statistic: Statistic, groups: Tensor, seed: int) -> tuple[float, float]:
    """Return the bounds between which the statistic falls in 95% of the bootstrap samples."""
    return percentile_interval([statistic(rows) for rows in resamples(groups, seed)])


def percentile_interval(resampled: Sequence[float]) -> tuple[float, float]:
    """Return the bounds of the middle 95% of the values. NaN is left out."""
    values = torch.tensor(resampled, dtype=torch.float64)
    low, high = values.nanquantile(values.new_tensor([0.025, 0.975])).tolist()
    return low, high


def with_interval(column: str, statistic: Statistic, groups: Tensor, seed: int) -> dict[str, float]:
    """Return three cells of a table's row: the statistic on all clips, and its two bounds."""
    value = statistic(torch.arange(len(groups)))
    low, high = bootstrap_interval(statistic, groups, seed)
    return {column: value, suffixed(column, "_low"): low, suffixed(column, "_high"): high}


def suffixed(column: str, suffix: str) -> str:
    """Name a column that belongs to another. The lower bound of `leakage[d]` is `leakage_low[d]`."""
    stem, bracket, subject = column.partition("[")
    return f"{stem}{suffix}{bracket}{subject}"


def mean_interval(values: Tensor, groups: Tensor) -> tuple[float, float]:
    """Return Student's interval for the mean, with a cluster-robust standard error.

    On a few groups, a bootstrap interval would be too narrow.
    """
    from scipy import stats  # the tasks import this module, and they must load without the extras

    distinct, group_of_clip = groups.unique(return_inverse=True)
    count = len(distinct)
    if count < 2:
        return -math.inf, math.inf
    mean = values.double().mean().item()
    group_residuals = torch.bincount(group_of_clip, weights=values.double() - mean)
    variance_of_sum = group_residuals.square().sum().item() * count / (count - 1)
    standard_error = math.sqrt(variance_of_sum) / len(values)
    margin = float(stats.t.ppf(0.975, count - 1)) * standard_error
    return mean - margin, mean + margin
