"""Probes: new networks that try to read a domain from frozen embeddings.

They are written in torch, since a sweep over a large corpus trains hundreds of them and wants the GPU.
"""

import math
import warnings
from collections.abc import Callable
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..labels import balancing_weights
from ..whitening import whitening

Probe: TypeAlias = Callable[[Tensor, Tensor], Callable[[Tensor], Tensor]]
"""Learns from embeddings and class numbers, and returns a function from embeddings to logits."""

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


@torch.enable_grad()
def linear_probe(embeddings: Tensor, codes: Tensor) -> Callable[[Tensor], Tensor]:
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


class _TwoLayers:
    """Linear, ReLU, linear on the clips `x`. A sweep takes 100,000 such small steps, so the gradients are written out.

    Gated embeddings span few directions. The first layer is then multiplied with those, and not with every clip:
    the same steps, for less.
    """

    def __init__(self, x: Tensor, codes: Tensor) -> None:
        self.network, self.codes = _two_layers(x, codes, _HIDDEN).requires_grad_(False), codes
        self.weights = balancing_weights(torch.bincount(codes))[codes, None]
        exact = x.cpu().double()
        span = F.normalize(whitening(exact.T @ exact, cutoff=_ROUNDING), dim=0).to(x)
        self.span = span if span.shape[1] * (len(span) + _BATCH) < len(span) * _BATCH else None
        self.x = x if self.span is None else x @ span
        self.parameters = list(self.network.parameters())

    def set_gradients(self, rows: Tensor) -> None:
        """Of the class-balanced cross-entropy."""
        first, first_bias, second, second_bias = self.parameters
        x, weights = self.x[rows], self.weights[rows]
        hidden = F.linear(x, first if self.span is None else first @ self.span, first_bias).relu_()
        errors = F.linear(hidden, second, second_bias).softmax(1)
        errors.scatter_add_(1, self.codes[rows, None], -torch.ones_like(weights))
        errors *= weights / weights.sum()
        inner = (errors @ second).mul_(hidden.sign())
        first.grad = inner.T @ x if self.span is None else inner.T @ x @ self.span.T
        first_bias.grad, second.grad, second_bias.grad = inner.sum(0), errors.T @ hidden, errors.sum(0)


@torch.no_grad()
def two_layer_probe(embeddings: Tensor, codes: Tensor) -> Callable[[Tensor], Tensor]:
    """A class-balanced ReLU network on standardised embeddings, trained until its loss stops falling at three rates."""
    standardise = _standardiser(embeddings)
    x, weights = standardise(embeddings), balancing_weights(torch.bincount(codes))
    learner = _TwoLayers(x, codes)
    network, rates = learner.network, iter(_RATES)
    optimizer = torch.optim.AdamW(learner.parameters, next(rates), weight_decay=0.01, fused=True)
    size = min(len(x), max(_BATCH, len(x) // _SHORTEST_ROUND))
    epochs = math.ceil(_SHORTEST_ROUND * size / len(x))
    best = math.inf
    for _ in range(_MOST_ROUNDS):
        order = torch.cat([torch.randperm(len(x)) for _ in range(epochs)]).to(x.device)
        for rows in order.split(size):
            learner.set_gradients(rows)
            optimizer.step()
        loss = F.cross_entropy(network(x), codes, weight=weights).item()
        if loss < _LEAST_GAIN:  # it has learnt every clip
            break
        if not loss < best - max(_LEAST_GAIN, 0.01 * loss):
            if (rate := next(rates, None)) is None:
                break
            optimizer.param_groups[0]["lr"] = rate
        best = min(best, loss)
    else:
        warnings.warn("A two-layer probe had not converged, so leakage may be higher than shown.", stacklevel=2)
    return lambda z: network(standardise(z)).detach()


@torch.enable_grad()
def paper_probe(embeddings: Tensor, codes: Tensor) -> Callable[[Tensor], Tensor]:
    """The paper's: two layers on raw embeddings, 5 epochs at rate 1e-4. On a small corpus it reads far too low."""
    network = _two_layers(embeddings, codes, embeddings.shape[1])
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    for _ in range(5):
        for rows in torch.randperm(len(codes)).to(codes.device).split(100):
            optimizer.zero_grad()
            F.cross_entropy(network(embeddings[rows]), codes[rows]).backward()
            optimizer.step()
    return lambda z: network(z).detach()


def on_whitened(probe: Probe) -> Probe:
    """`probe` with every direction of the embeddings at the same size, which finds what was only made small."""

    def learn(embeddings: Tensor, codes: Tensor) -> Callable[[Tensor], Tensor]:
        mean = embeddings.mean(0)
        centred = (embeddings - mean).cpu().double()
        # Directions that hold only rounding errors are left out: blown up, they would drown the rest.
        whiten = whitening(centred.T @ centred / len(centred), cutoff=_ROUNDING).to(embeddings)
        read = probe((embeddings - mean) @ whiten, codes)
        return lambda z: read((z - mean) @ whiten)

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
