"""What a user could do to embeddings instead of turning the dial."""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from concept_erasure import LeaceEraser
from torch import Tensor

from ..measures.folds import known
from ..measures.probes import principal_axes
from ..measures.retention import centred_within
from ..measures.verification import within_class_whitening

CENTRING = "centring"
"""The one baseline that has to know the test clips' domain."""


def baselines(
    x: Tensor, y: Tensor, domains: Sequence[Tensor], train: Tensor, rank: int
) -> dict[str, Callable[[], Tensor]]:
    """Each gives all of `x`, changed by what it learnt from the rows `train`."""
    concepts = torch.cat([F.one_hot(codes[train].unique(return_inverse=True)[1]) for codes in domains], 1)
    leace = LeaceEraser.fit(x[train].double(), concepts.double())

    def erased() -> Tensor:
        return leace(x.double()).float()

    def discriminants() -> Tensor:
        points, rows = erased(), train[known(y[train])]
        points = (points - points[rows].mean(0)) @ within_class_whitening(points[rows], y[rows])
        axes, _ = principal_axes(points[rows] - centred_within(points[rows], y[rows]))
        return points @ axes[:, 1 - len(y[rows].unique()) :].float()

    def principal() -> Tensor:
        return x @ principal_axes(x[train] - x[train].mean(0))[0][:, -rank:].float()

    with_classes = {"LEACE + LDA": discriminants} if y.ndim == 1 else {}
    centred = {CENTRING: lambda: reduce(centred_within, domains, x)}
    return {"LEACE": erased, **with_classes, "principal axes": principal, **centred}
