"""What a user could do to embeddings instead of turning the dial."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from ..measures.folds import is_known
from ..measures.probes import principal_axes

with warnings.catch_warnings():  # it uses a part of torch that is deprecated, which our users cannot help
    warnings.filterwarnings("ignore", ".*torch.jit.script")
    from concept_erasure import LeaceEraser
from ..measures.retention import centred_within
from ..measures.verification import within_class_whitening

Transformed: TypeAlias = Callable[[], Tensor]
"""Computes the embeddings of all clips after some method. Only one method's are held in memory at a time."""

CENTRING = "centring"
"""The one baseline that has to know the test clips' domain."""


def baselines(x: Tensor, y: Tensor, domains: Sequence[Tensor], learnt: Tensor, rank: int) -> dict[str, Transformed]:
    """Fit each baseline on some of the clips, and return it by its name.

    Args:
        x: The embeddings of all clips.
        y: Their labels. LDA is left out unless they are classes.
        domains: The codes of each domain to remove.
        learnt: The rows to fit on.
        rank: The number of principal axes to leave.
    """
    indicators = []
    for codes in domains:
        _, dense_codes = codes[learnt].unique(return_inverse=True)
        indicators.append(F.one_hot(dense_codes))
    leace = LeaceEraser.fit(x[learnt].double(), torch.cat(indicators, 1).double())

    def erased() -> Tensor:
        return leace(x.double()).float()

    methods: dict[str, Transformed] = {"LEACE": erased}
    if y.ndim == 1:
        methods["LEACE + LDA"] = lambda: _discriminants(erased(), y, learnt)
    methods["principal axes"] = partial(_principal_components, x, learnt, rank)
    methods[CENTRING] = partial(_centred, x, domains)
    return methods


def _discriminants(x: Tensor, classes: Tensor, learnt: Tensor) -> Tensor:
    """Project onto the directions that separate the classes, as linear discriminant analysis does."""
    rows = learnt[is_known(classes[learnt])]
    whitened = (x - x[rows].mean(0)) @ within_class_whitening(x[rows], classes[rows])
    class_means = whitened[rows] - centred_within(whitened[rows], classes[rows])
    axes, _ = principal_axes(class_means)
    rank = len(classes[rows].unique()) - 1
    return whitened @ axes[:, -rank:].float()


def _principal_components(x: Tensor, learnt: Tensor, rank: int) -> Tensor:
    axes, _ = principal_axes(x[learnt] - x[learnt].mean(0))
    return x @ axes[:, -rank:].float()


def _centred(x: Tensor, domains: Sequence[Tensor]) -> Tensor:
    for codes in domains:
        x = centred_within(x, codes)
    return x
