"""Probes: new models that try to read a column from frozen embeddings.

They are written in torch, since a sweep trains hundreds of them. The folds of one probe learn together, along the first
axis of every tensor, because most steps are too small to fill a processor.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeCV
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from ..labels import balancing_weights

ROUNDING = 1e-11
"""A direction with under this share of the largest variance holds only rounding errors."""
_HIDDEN, _BATCH, _MOST_BATCHES = 256, 128, 50
_EPOCHS, _LEAST_STEPS, _LEARNT = 100, 600, 0.015

Scaling: TypeAlias = Literal["raw", "standardised", "whitened"]


class Fold(NamedTuple):
    """A probe learns `targets` from the embeddings `x`, and answers for the embeddings `held_out`."""

    x: Tensor
    targets: Tensor
    held_out: Tensor


class _Stack(NamedTuple):
    """Folds along the first axis, padded with zeros. `weights` balance each fold's classes, and add up to 1."""

    x: Tensor
    codes: Tensor
    weights: Tensor
    held_out: Tensor


class Probe(NamedTuple):
    """`learn` gives the held-out clips' logits, `[folds, classes, clips]`."""

    scaling: Scaling
    learn: Callable[[_Stack, torch.Generator], Tensor]


def principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The axes that the rows of centred `x` span, as columns, and the variance along each, in rising order."""
    x = x.cpu().double()
    few = len(x) < x.shape[1]  # the rows' Gram matrix is then the smaller one, and has the same eigenvalues
    variances, axes = torch.linalg.eigh((x @ x.T if few else x.T @ x) / len(x))
    spanned = variances >= ROUNDING * variances[-1]
    return F.normalize(x.T @ axes[:, spanned], dim=0) if few else axes[:, spanned], variances[spanned].clamp(min=1e-30)


def _scaled(fold: Fold, scaling: Scaling) -> Fold:
    """Along the principal axes, of which gated embeddings have few. Whitening finds what was only made small."""
    if scaling == "raw":
        return fold
    mean, deviation = fold.x.mean(0), fold.x.std(0, correction=0)
    unit = 1 if scaling == "whitened" else torch.where(deviation > 0, deviation, 1)
    x, held_out = (fold.x - mean) / unit, (fold.held_out - mean) / unit
    axes, variances = principal_axes(x)
    axes = (axes / variances.sqrt() if scaling == "whitened" else axes).to(x.dtype).to(x.device)
    return Fold(x @ axes, fold.targets, held_out @ axes)


def _stacked(folds: Sequence[Fold]) -> _Stack:
    width, device = max(fold.x.shape[1] for fold in folds), folds[0].x.device
    xs, held_out = ([F.pad(fold[part], (0, width - fold.x.shape[1])) for fold in folds] for part in (0, 2))
    codes = [fold.targets.unique(return_inverse=True)[1] for fold in folds]
    weights = [balancing_weights(torch.bincount(one))[one] / len(one) for one in codes]
    return _Stack(*(pad_sequence(parts, batch_first=True).to(device) for parts in (xs, codes, weights, held_out)))


def _logistic_regression(stack: _Stack, generator: torch.Generator) -> Tensor:
    """With scikit-learn's default penalty (C = 1), solved in whitened coordinates, where L-BFGS needs few steps."""
    clips = (stack.weights > 0).sum(1)[:, None, None]
    scale = ((stack.x.square().sum(1, keepdim=True) + 10) / clips).rsqrt()
    x, held_out = (F.pad(one * scale, (0, 1), value=1).mT.contiguous() for one in (stack.x, stack.held_out))
    penalty = F.pad(scale, (0, 1)).square() / (2 * clips)
    slopes = x.new_zeros(len(x), int(stack.codes.max()) + 1, x.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [slopes], max_iter=2000, history_size=10, tolerance_grad=1e-4, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        losses = F.cross_entropy(slopes @ x, stack.codes, reduction="none")
        loss = (losses * stack.weights).sum() + (penalty * slopes.square()).sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return slopes @ held_out


class _Networks(nn.Module):
    """Linear, ReLU, linear, for each fold, with `nn.Linear`'s initialisation."""

    def __init__(self, stack: _Stack, hidden: int, rate: float, generator: torch.Generator) -> None:
        super().__init__()
        (folds, _, width), classes = stack.x.shape, int(stack.codes.max()) + 1
        shapes = [(hidden, width, width), (hidden, 1, width), (classes, hidden, hidden), (classes, 1, hidden)]
        starts = [(2 * torch.rand(folds, *shape, generator=generator) - 1) / fan**0.5 for *shape, fan in shapes]
        self.layers, self.stack, self.generator = nn.ParameterList(starts).to(stack.x.device), stack, generator
        self.optimizer = torch.optim.AdamW(self.layers, rate, fused=True)

    def forward(self, x: Tensor) -> Tensor:
        first, first_bias, second, second_bias = self.layers
        return torch.baddbmm(second_bias, second, torch.baddbmm(first_bias, first, x.mT).relu_())

    def epoch(self, batches: int) -> float:
        """Returns the mean loss."""
        x, codes, weights, _ = self.stack
        total = x.new_zeros(())
        for rows in torch.randperm(x.shape[1], generator=self.generator).to(x.device).tensor_split(batches):
            loss = (F.cross_entropy(self(x[:, rows]), codes[:, rows], reduction="none") * weights[:, rows]).sum()
            self.optimizer.zero_grad()
            (loss * x.shape[1]).backward()
            self.optimizer.step()
            total += loss.detach()
        return total.item() / len(x)


def _two_layers(stack: _Stack, generator: torch.Generator) -> Tensor:
    """Trained until it has learnt its clips, or for 100 epochs, in whose last third the rate falls to zero."""
    _, clips, width = stack.x.shape
    size = stack.x.square().mean().sqrt().clamp(min=1e-12)
    stack = stack._replace(x=stack.x / size, held_out=stack.held_out / size)
    # An Adam step moves a unit's input by about √width times the rate.
    rate, batches = min(0.06 / width**0.5, 0.02), min(math.ceil(clips / _BATCH), _MOST_BATCHES)
    networks, epochs = _Networks(stack, _HIDDEN, rate, generator), max(_EPOCHS, _LEAST_STEPS // batches)
    for epoch in range(epochs):
        networks.optimizer.param_groups[0]["lr"] = rate * min(1, 3 * (1 - epoch / epochs))
        if networks.epoch(batches) < _LEARNT:
            break
    return networks(stack.held_out)


def _as_in_the_paper(stack: _Stack, generator: torch.Generator) -> Tensor:
    """Two layers, 5 epochs at rate 1e-4, unbalanced. On a small corpus it reads far too low."""
    _, clips, width = stack.x.shape
    networks = _Networks(stack._replace(weights=stack.weights.sign() / clips), width, 1e-4, generator)
    for _ in range(5):
        networks.epoch(math.ceil(clips / 100))
    return networks(stack.held_out)


_ALL = {
    "linear": Probe("standardised", _logistic_regression),
    "two_layer": Probe("standardised", _two_layers),
    "whitened_linear": Probe("whitened", _logistic_regression),
    "whitened_two_layer": Probe("whitened", _two_layers),
}
PROBES: dict[str, dict[str, Probe]] = {
    "converged": {name: _ALL[name] for name in ("linear", "two_layer")},
    "whitened": {name: _ALL[f"whitened_{name}"] for name in ("linear", "two_layer")},
    "linear": {name: _ALL[name] for name in ("linear", "whitened_linear")},
    "paper": {"paper": Probe("raw", _as_in_the_paper)},
    "all": _ALL,
}
LINEAR = {"linear": _ALL["linear"]}


def probes_named(name: str) -> dict[str, Probe]:
    if name not in PROBES:
        raise InputError(f"probe must be one of {', '.join(map(repr, PROBES))}; got {name!r}.")
    return PROBES[name]


@torch.enable_grad()
def answers(probes: Mapping[str, Probe], folds: Sequence[Fold], seed: int) -> dict[str, Tensor]:
    """Each probe's classes for the held-out clips, fold after fold. Numbers are read by a ridge regression instead."""
    if folds[0].targets.ndim > 1:
        return {"linear": torch.cat([_ridge_regression(_scaled(fold, "standardised")) for fold in folds])}
    scalings = {probe.scaling for probe in probes.values()}
    stacks = {scaling: _stacked([_scaled(fold, scaling) for fold in folds]) for scaling in scalings}
    classes, found = [fold.targets.unique() for fold in folds], {}
    for name, (scaling, learn) in probes.items():
        logits = learn(stacks[scaling], torch.Generator().manual_seed(seed)).detach().cpu()
        each = zip(classes, logits, folds, strict=True)
        found[name] = torch.cat([own[one[: len(own), : len(fold.held_out)].argmax(0)] for own, one, fold in each])
    return found


def _ridge_regression(fold: Fold) -> Tensor:
    x, targets, held_out = (part.cpu().double().numpy() for part in fold)
    ridge = RidgeCV([len(x) * 10.0**power for power in range(-4, 4)]).fit(x, targets)
    return torch.from_numpy(ridge.predict(held_out)).float().reshape(len(held_out), -1)
