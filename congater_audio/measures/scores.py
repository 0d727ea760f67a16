"""Scores for a set of answers, whether a head gave them or a probe."""

import math

import torch
from torch import Tensor


def recalls(predictions: Tensor, targets: Tensor) -> dict[int, float]:
    """Return for each class that occurs the share of its clips that were answered rightly."""
    totals = torch.bincount(targets)
    hits = torch.bincount(targets[predictions == targets], minlength=len(totals))
    classes = totals.nonzero()[:, 0]
    shares = hits[classes].double() / totals[classes]
    return dict(zip(classes.tolist(), shares.tolist(), strict=True))


def mean_recall(predictions: Tensor, targets: Tensor) -> float:
    """Return the balanced accuracy, or NaN if there are no clips."""
    by_class = recalls(predictions, targets)
    if not by_class:
        return math.nan
    return sum(by_class.values()) / len(by_class)


def r_squared(outputs: Tensor, targets: Tensor) -> float:
    """Return the share of the targets' variance that the outputs explain. Targets that are NaN are left out."""
    unexplained = (outputs - targets).square().nansum()
    total = (targets - targets.nanmean(0)).square().nansum()
    return (1 - unexplained / total).item()
