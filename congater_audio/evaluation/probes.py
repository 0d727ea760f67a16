"""Probes: new networks that try to read a domain from frozen embeddings.

They are written in torch, since a sweep over a large corpus trains hundreds of them and wants the GPU.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from ..labels import balancing_weights
from ..whitening import whitening

Lesson: TypeAlias = tuple[Tensor, Tensor]
"""The embeddings and class numbers that one fold learns from."""
Reader: TypeAlias = Callable[[Tensor], Tensor]
"""From embeddings to logits."""
Probe: TypeAlias = Callable[[Sequence[Lesson]], list[Reader]]

_HIDDEN = 256
_BATCH = 128
_SHORTEST_ROUND = 300
_MOST_ROUNDS = 300
_RATES = (3e-3, 1e-3, 3e-4)
_LEAST_GAIN = 0.005
_ROUNDING = 1e-11


def _standardiser(embeddings: Tensor) -> Callable[[Tensor], Tensor]:
    mean, deviation = embeddings.mean(0), embeddings.std(0, correction=0)
    deviation = torch.where(deviation > 0, deviation, 1)
    return lambda z: (z - mean) / deviation


def _fold_by_fold(learn: Callable[[Tensor, Tensor], Reader]) -> Probe:
    return lambda lessons: [learn(*lesson) for lesson in lessons]


@_fold_by_fold
@torch.enable_grad()
def linear_probe(embeddings: Tensor, codes: Tensor) -> Reader:
    """Class-balanced logistic regression on standardised embeddings, with scikit-learn's default penalty (C = 1)."""
    standardise = _standardiser(embeddings)
    x, weights = standardise(embeddings), balancing_weights(torch.bincount(codes))
    # The same optimum, sought in whitened coordinates, where L-BFGS needs a tenth of the steps.
    whiten = whitening(x.T @ x / len(x), ridge=10 / len(x)).to(x)
    x = x @ whiten
    slope = x.new_zeros(x.shape[1], len(weights), requires_grad=True)
    offset = x.new_zeros(len(weights), requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [slope, offset], max_iter=2000, history_size=20, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(x @ slope + offset, codes, weight=weights) + (whiten @ slope).square().sum() / (
            2 * len(x)
        )
        loss.backward()
        return loss

    optimizer.step(objective)
    return lambda z: standardise(z) @ (whiten @ slope.detach()) + offset.detach()


def _two_layers(embeddings: Tensor, codes: Tensor, hidden: int) -> nn.Module:
    layers = nn.Linear(embeddings.shape[1], hidden), nn.ReLU(), nn.Linear(hidden, int(codes.max()) + 1)
    return nn.Sequential(*layers).to(embeddings.device)


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """With zeros below and to the right of the smaller ones."""
    width = max(matrix.shape[1] for matrix in matrices)
    return pad_sequence([F.pad(matrix, (0, width - matrix.shape[1])) for matrix in matrices], batch_first=True)


def _span(x: Tensor) -> Tensor:
    exact = x.cpu().double()
    return F.normalize(whitening(exact.T @ exact, cutoff=_ROUNDING), dim=0).to(x)


class _TwoLayers:
    """Linear, ReLU, linear: one network for each fold, along the first axis of every tensor.

    A sweep takes over 100,000 small steps, so the folds take them together, and the gradients are written out. Gated
    embeddings span few directions. The first layer is then multiplied with those, and not with every clip: the same
    steps, for less.
    """

    def __init__(self, lessons: Sequence[Lesson]) -> None:
        x, span = _stacked([x for x, _ in lessons]), _stacked([_span(x) for x, _ in lessons])
        _, width, rank = span.shape
        self.span = span if rank * (width + _BATCH) < width * _BATCH else None
        self.x = x if self.span is None else x @ span
        self.codes = _stacked([codes[:, None] for _, codes in lessons])
        self.weights = _stacked([balancing_weights(torch.bincount(codes))[codes, None] for _, codes in lessons])
        starts = (_two_layers(one, self.codes, _HIDDEN).requires_grad_(False).parameters() for one in x)
        self.parameters = [torch.stack(list(map(torch.atleast_2d, alike))) for alike in zip(*starts, strict=True)]
        self.parameters[0] = self.parameters[0].mT.contiguous()  # products with long rows are quicker
        self.folds = torch.arange(len(x), device=x.device)[:, None]

    def logits(self, fold: int, x: Tensor) -> Tensor:
        first, first_bias, second, second_bias = (stack[fold] for stack in self.parameters)
        return torch.addmm(second_bias, torch.addmm(first_bias, x, first[: x.shape[1]]).relu_(), second.T)

    def set_gradients(self, rows: Tensor) -> None:
        """Of each fold's class-balanced cross-entropy, on its own `rows` `[folds, batch]`."""
        first, first_bias, second, second_bias = self.parameters
        x, codes, weights = (table[self.folds, rows] for table in (self.x, self.codes, self.weights))
        hidden = torch.baddbmm(first_bias, x, first if self.span is None else self.span.mT @ first).relu_()
        errors = torch.baddbmm(second_bias, hidden, second.mT).softmax(2)
        errors.scatter_add_(2, codes, -torch.ones_like(weights))
        errors *= weights / weights.sum(1, keepdim=True)
        inner = (errors @ second).mul_(hidden.sign())
        first.grad = x.mT @ inner if self.span is None else self.span @ (x.mT @ inner)
        second.grad = errors.mT @ hidden
        first_bias.grad, second_bias.grad = inner.sum(1, keepdim=True), errors.sum(1, keepdim=True)

    def loss(self, fold: int, x: Tensor, codes: Tensor) -> float:
        losses = F.cross_entropy(self.logits(fold, x), codes, reduction="none")
        return float((losses * self.weights[fold, : len(x), 0]).mean())


def _shuffled(clips: int, length: int) -> Tensor:
    return torch.cat([torch.randperm(clips) for _ in range(math.ceil(length / clips))])[:length]


@torch.no_grad()
def two_layer_probe(lessons: Sequence[Lesson]) -> list[Reader]:
    """Class-balanced ReLU networks on standardised embeddings, trained until the loss stops falling at three rates."""
    standardisers = [_standardiser(embeddings) for embeddings, _ in lessons]
    lessons = [(standardise(z), codes) for standardise, (z, codes) in zip(standardisers, lessons, strict=True)]
    learner, rates, most = _TwoLayers(lessons), iter(_RATES), max(len(x) for x, _ in lessons)
    optimizer = torch.optim.AdamW(learner.parameters, next(rates), weight_decay=0.01, fused=True)
    size = min(most, max(_BATCH, most // _SHORTEST_ROUND))
    length = most * math.ceil(_SHORTEST_ROUND * size / most)
    best = math.inf
    for _ in range(_MOST_ROUNDS):
        orders = torch.stack([_shuffled(len(x), length) for x, _ in lessons]).to(learner.x.device)
        for rows in orders.split(size, dim=1):
            learner.set_gradients(rows)
            optimizer.step()
        loss = sum(learner.loss(fold, *lesson) for fold, lesson in enumerate(lessons)) / len(lessons)
        if loss < _LEAST_GAIN:  # they have learnt every clip
            break
        if not loss < best - max(_LEAST_GAIN, 0.01 * loss):
            if (rate := next(rates, None)) is None:
                break
            optimizer.param_groups[0]["lr"] = rate
        best = min(best, loss)
    else:
        warnings.warn("A two-layer probe had not converged, so leakage may be higher than shown.", stacklevel=2)
    return [_behind(standardise, partial(learner.logits, fold)) for fold, standardise in enumerate(standardisers)]


def _behind(change: Callable[[Tensor], Tensor], read: Reader) -> Reader:
    return lambda z: read(change(z))


@_fold_by_fold
@torch.enable_grad()
def paper_probe(embeddings: Tensor, codes: Tensor) -> Reader:
    """The paper's: two layers on raw embeddings, 5 epochs at rate 1e-4. On a small corpus it reads far too low."""
    network = _two_layers(embeddings, codes, embeddings.shape[1])
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    for _ in range(5):
        for rows in torch.randperm(len(codes)).to(codes.device).split(100):
            optimizer.zero_grad()
            F.cross_entropy(network(embeddings[rows]), codes[rows]).backward()
            optimizer.step()
    return lambda z: network(z).detach()


def _whitener(embeddings: Tensor) -> Callable[[Tensor], Tensor]:
    mean = embeddings.mean(0)
    centred = (embeddings - mean).cpu().double()
    # Directions that hold only rounding errors are left out: blown up, they would drown the rest.
    whiten = whitening(centred.T @ centred / len(centred), cutoff=_ROUNDING).to(embeddings)
    return lambda z: (z - mean) @ whiten


def on_whitened(probe: Probe) -> Probe:
    """`probe` with every direction of the embeddings at the same size, which finds what was only made small."""

    def learn(lessons: Sequence[Lesson]) -> list[Reader]:
        whiteners = [_whitener(embeddings) for embeddings, _ in lessons]
        readers = probe([(whiten(z), codes) for whiten, (z, codes) in zip(whiteners, lessons, strict=True)])
        return list(map(_behind, whiteners, readers))

    return learn


PROBES: dict[str, dict[str, Probe]] = {
    "converged": {"linear": linear_probe, "two_layer": two_layer_probe},
    "whitened": {"linear": on_whitened(linear_probe), "two_layer": on_whitened(two_layer_probe)},
    "linear": {"linear": linear_probe, "whitened_linear": on_whitened(linear_probe)},
    "paper": {"paper": paper_probe},
}
PROBES["all"] = PROBES["converged"] | {f"whitened_{name}": probe for name, probe in PROBES["whitened"].items()}


def probes_named(name: str) -> dict[str, Probe]:
    if name not in PROBES:
        raise InputError(f"probe must be one of {', '.join(map(repr, PROBES))}; got {name!r}.")
    return PROBES[name]
