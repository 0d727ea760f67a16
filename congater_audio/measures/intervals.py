"""95% intervals that respect groups, since clips of one patient or recording are not independent."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import torch
from scipy.stats import t as student
from torch import Tensor

Statistic: TypeAlias = Callable[[Tensor], float]
"""A figure for any choice of rows."""
_RESAMPLES = 300


def resamples(groups: Tensor, seed: int) -> Iterator[Tensor]:
    """The rows of bootstrap samples that draw whole groups, or single clips if all are of one group."""
    generator = torch.Generator().manual_seed(seed)
    values, position = (groups if len(groups.unique()) > 1 else torch.arange(len(groups))).unique(return_inverse=True)
    for _ in range(_RESAMPLES):
        draws = torch.bincount(torch.randint(len(values), (len(values),), generator=generator), minlength=len(values))
        yield torch.repeat_interleave(draws[position])


def bootstrap_interval(statistic: Statistic, groups: Tensor, seed: int) -> tuple[float, float]:
    values = torch.tensor([statistic(rows) for rows in resamples(groups, seed)], dtype=torch.float64)
    low, high = values.nanquantile(values.new_tensor([0.025, 0.975])).tolist()
    return low, high


def with_interval(name: str, statistic: Statistic, groups: Tensor, seed: int) -> dict[str, float]:
    """Three columns of a table. For the name `leakage[d]`, the bounds are `leakage_low[d]` and `leakage_high[d]`."""
    figures = statistic(torch.arange(len(groups))), *bootstrap_interval(statistic, groups, seed)
    return dict(zip(bounded(name), figures, strict=True))


def bounded(name: str) -> list[str]:
    """A column's name, and its two bounds'."""
    stem, *rest = name.partition("[")
    return ["".join([stem, end, *rest]) for end in ("", "_low", "_high")]


def mean_interval(values: Tensor, groups: Tensor) -> tuple[float, float]:
    """Student's interval for the mean, with a cluster-robust error. A bootstrap is too narrow on few groups."""
    _, position = groups.unique(return_inverse=True)
    count, mean = int(position.max()) + 1, values.double().mean().item()
    if count < 2:
        return -float("inf"), float("inf")
    residuals = torch.bincount(position, weights=values.double() - mean)
    error = (residuals.square().sum().item() * count / (count - 1)) ** 0.5 / len(values)
    margin = float(student.ppf(0.975, count - 1)) * error
    return mean - margin, mean + margin
