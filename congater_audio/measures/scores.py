"""How good a set of answers is."""

import torch
from torch import Tensor


def recalls(predictions: Tensor, targets: Tensor) -> dict[int, float]:
    """The share of each class's clips that was found, for the classes that occur."""
    totals = torch.bincount(targets)
    hits = torch.bincount(targets[predictions == targets], minlength=len(totals))
    present = totals.nonzero()[:, 0]
    return dict(zip(present.tolist(), (hits[present].double() / totals[present]).tolist(), strict=True))


def mean_recall(predictions: Tensor, targets: Tensor) -> float:
    """Balanced accuracy."""
    found = recalls(predictions, targets)
    return sum(found.values()) / len(found) if found else float("nan")


def r_squared(outputs: Tensor, targets: Tensor) -> float:
    """The share of the targets' variance that the outputs explain."""
    return (1 - (outputs - targets).square().nansum() / (targets - targets.nanmean(0)).square().nansum()).item()
