"""Probes: small new models that try to read a column from frozen embeddings.

They are written in torch, since a sweep trains hundreds of them. Most of their steps are too small
to fill a processor, so all folds of a probe learn together, along the first axis of every tensor.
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

# A direction with under this share of the largest variance holds only float32's rounding errors.
_ROUNDING = 1e-11

# With these, the two-layer probe reads as much as scikit-learn's MLPClassifier, as the tests check.
_HIDDEN_UNITS = 256
_BATCH_SIZE = 128
_EPOCHS = 100
# A large corpus gets larger batches instead of more steps, and a small one gets more epochs.
_MOST_STEPS_AN_EPOCH = 50
_LEAST_STEPS = 600
# At this loss a probe knows its clips by heart, and more steps would teach it nothing.
_CONVERGED_LOSS = 0.015

_PAPER_EPOCHS = 5
_PAPER_BATCH_SIZE = 100
_PAPER_RATE = 1e-4

Scaling: TypeAlias = Literal["raw", "standardised", "whitened"]


class ProbeProblem(NamedTuple):
    """A probe learns `targets` from the embeddings `x`, and then answers for the embeddings `held_out`."""

    x: Tensor
    targets: Tensor
    held_out: Tensor


class _Stack(NamedTuple):
    """Several problems along the first axis, padded with zeros."""

    x: Tensor
    codes: Tensor
    weights: Tensor
    """They balance the classes, add up to 1 in each problem, and are 0 for padding."""
    held_out: Tensor


class Probe(NamedTuple):
    """A way to scale embeddings, and a way to learn from them."""

    scaling: Scaling
    learn: Callable[[_Stack, torch.Generator], Tensor]
    """Returns the logits of the held-out clips, `[problems, classes, clips]`."""


def principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the axes that the centred rows of `x` span, as columns, and their variances in rising order."""
    x = x.cpu().double()
    # With few rows, their Gram matrix is smaller than the covariance and has the same eigenvalues.
    has_few_rows = len(x) < x.shape[1]
    products = x @ x.T if has_few_rows else x.T @ x
    variances, axes = torch.linalg.eigh(products / len(x))
    is_spanned = variances >= _ROUNDING * variances[-1]
    axes = axes[:, is_spanned]
    if has_few_rows:
        axes = F.normalize(x.T @ axes, dim=0)
    return axes, variances[is_spanned].clamp(min=1e-30)


def _scaled(problem: ProbeProblem, scaling: Scaling) -> ProbeProblem:
    """Scale the embeddings and turn them to their principal axes, of which gated embeddings have few.

    Whitening lets a probe find what the gates only made small.
    """
    if scaling == "raw":
        return problem
    mean = problem.x.mean(0)
    x = problem.x - mean
    held_out = problem.held_out - mean
    if scaling == "standardised":
        deviation = problem.x.std(0, correction=0)
        deviation = torch.where(deviation > 0, deviation, 1)
        x = x / deviation
        held_out = held_out / deviation
    axes, variances = principal_axes(x)
    if scaling == "whitened":
        axes = axes / variances.sqrt()
    axes = axes.to(x.dtype).to(x.device)  # in this order, since Apple's GPU has no float64
    return ProbeProblem(x @ axes, problem.targets, held_out @ axes)


def _stacked(problems: Sequence[ProbeProblem]) -> _Stack:
    width = max(problem.x.shape[1] for problem in problems)
    device = problems[0].x.device
    layers = []
    for x, targets, held_out in problems:
        padding = (0, width - x.shape[1])
        _, codes = targets.unique(return_inverse=True)
        weights = balancing_weights(torch.bincount(codes))[codes] / len(codes)
        layers.append((F.pad(x, padding), codes, weights, F.pad(held_out, padding)))
    stacked = [pad_sequence(list(part), batch_first=True).to(device) for part in zip(*layers, strict=True)]
    return _Stack(*stacked)


def _logistic_regression(stack: _Stack, generator: torch.Generator) -> Tensor:
    """Solve a logistic regression with scikit-learn's default penalty, C = 1."""
    clips = (stack.weights > 0).sum(1)[:, None, None]
    # L-BFGS needs few steps when every axis has the same curvature. The 10 stands for the penalty's part in it.
    scale = ((stack.x.square().sum(1, keepdim=True) + 10) / clips).rsqrt()
    x = _with_intercept(stack.x * scale)
    held_out = _with_intercept(stack.held_out * scale)
    penalty = F.pad(scale, (0, 1)).square() / (2 * clips)  # the intercept has none

    classes = int(stack.codes.max()) + 1
    slopes = x.new_zeros(len(x), classes, x.shape[1], requires_grad=True)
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


def _with_intercept(x: Tensor) -> Tensor:
    """Add a feature that is always 1, and put the clips on the last axis."""
    return F.pad(x, (0, 1), value=1).mT.contiguous()


class _Networks(nn.Module):
    """For each problem of a stack, a linear layer, a ReLU and another linear layer."""

    def __init__(self, stack: _Stack, hidden: int, rate: float, generator: torch.Generator) -> None:
        super().__init__()
        self.stack = stack
        self.generator = generator
        width = stack.x.shape[2]
        classes = int(stack.codes.max()) + 1
        self.first = self._initial(hidden, width, fan_in=width)
        self.first_bias = self._initial(hidden, 1, fan_in=width)
        self.second = self._initial(classes, hidden, fan_in=hidden)
        self.second_bias = self._initial(classes, 1, fan_in=hidden)
        self.optimizer = torch.optim.AdamW(self.parameters(), rate, fused=True)

    def _initial(self, rows: int, columns: int, fan_in: int) -> nn.Parameter:
        """Draw weights as `nn.Linear` does."""
        uniform = 2 * torch.rand(len(self.stack.x), rows, columns, generator=self.generator) - 1
        return nn.Parameter((uniform / fan_in**0.5).to(self.stack.x.device))

    def forward(self, x: Tensor) -> Tensor:
        hidden = torch.baddbmm(self.first_bias, self.first, x.mT).relu_()
        return torch.baddbmm(self.second_bias, self.second, hidden)

    def train_epoch(self, steps: int) -> float:
        """Go through the clips once, and return the mean loss."""
        x, codes, weights, _ = self.stack
        problems, clips, _ = x.shape
        order = torch.randperm(clips, generator=self.generator).to(x.device)
        total = x.new_zeros(())
        for rows in order.tensor_split(steps):
            losses = F.cross_entropy(self(x[:, rows]), codes[:, rows], reduction="none")
            loss = (losses * weights[:, rows]).sum()
            self.optimizer.zero_grad()
            (loss * clips).backward()  # keeps the gradients far above Adam's epsilon
            self.optimizer.step()
            total += loss.detach()
        return total.item() / problems


def _two_layers(stack: _Stack, generator: torch.Generator) -> Tensor:
    """Train two layers until they have learnt their clips, or until the epochs run out."""
    _, clips, width = stack.x.shape
    size = stack.x.square().mean().sqrt().clamp(min=1e-12)
    stack = stack._replace(x=stack.x / size, held_out=stack.held_out / size)

    # An Adam step moves a unit's input by about √width times the rate.
    rate = min(0.06 / width**0.5, 0.02)
    steps = min(math.ceil(clips / _BATCH_SIZE), _MOST_STEPS_AN_EPOCH)
    epochs = max(_EPOCHS, _LEAST_STEPS // steps)
    networks = _Networks(stack, _HIDDEN_UNITS, rate, generator)
    for epoch in range(epochs):
        decay = min(1, 3 * (1 - epoch / epochs))  # falls to zero over the last third
        networks.optimizer.param_groups[0]["lr"] = rate * decay
        if networks.train_epoch(steps) < _CONVERGED_LOSS:
            break
    return networks(stack.held_out)


def _as_in_the_paper(stack: _Stack, generator: torch.Generator) -> Tensor:
    """Train two layers briefly, without balancing the classes. On a small corpus this reads far too low."""
    _, clips, width = stack.x.shape
    unbalanced = stack._replace(weights=stack.weights.sign() / clips)
    networks = _Networks(unbalanced, width, _PAPER_RATE, generator)
    for _ in range(_PAPER_EPOCHS):
        networks.train_epoch(math.ceil(clips / _PAPER_BATCH_SIZE))
    return networks(stack.held_out)


LINEAR = {"linear": Probe("standardised", _logistic_regression)}
"""The plain linear probe, which also stands in for a new head."""
_TWO_LAYER = {"two_layer": Probe("standardised", _two_layers)}
_WHITENED_LINEAR = {"whitened_linear": Probe("whitened", _logistic_regression)}
_WHITENED_TWO_LAYER = {"whitened_two_layer": Probe("whitened", _two_layers)}

PROBES: dict[str, dict[str, Probe]] = {
    "converged": LINEAR | _TWO_LAYER,
    "whitened": _WHITENED_LINEAR | _WHITENED_TWO_LAYER,
    "linear": LINEAR | _WHITENED_LINEAR,
    "paper": {"paper": Probe("raw", _as_in_the_paper)},
    "all": LINEAR | _TWO_LAYER | _WHITENED_LINEAR | _WHITENED_TWO_LAYER,
}
"""The sets of probes that a user can choose with `probe=`."""


def probes_named(name: str) -> dict[str, Probe]:
    """Return the set of probes that `probe=` names."""
    if name not in PROBES:
        raise InputError(f"probe must be one of {', '.join(map(repr, PROBES))}; got {name!r}.")
    return PROBES[name]


@torch.enable_grad()
def answers(probes: Mapping[str, Probe], problems: Sequence[ProbeProblem], seed: int) -> dict[str, Tensor]:
    """Train each probe, and return its answers for the held-out clips of one problem after another.

    Numbers are read by a ridge regression, whichever probes are given.
    """
    if problems[0].targets.ndim > 1:
        return {"linear": torch.cat([_ridge_regression(problem) for problem in problems])}
    stacks: dict[Scaling, _Stack] = {}
    by_probe = {}
    for name, (scaling, learn) in probes.items():
        if scaling not in stacks:
            stacks[scaling] = _stacked([_scaled(problem, scaling) for problem in problems])
        logits = learn(stacks[scaling], torch.Generator().manual_seed(seed)).detach().cpu()
        by_probe[name] = torch.cat([_best_classes(*pair) for pair in zip(problems, logits, strict=True)])
    return by_probe


def _best_classes(problem: ProbeProblem, padded_logits: Tensor) -> Tensor:
    classes = problem.targets.unique()
    logits = padded_logits[: len(classes), : len(problem.held_out)]
    return classes[logits.argmax(0)]


def _ridge_regression(problem: ProbeProblem) -> Tensor:
    x, targets, held_out = (part.cpu().double().numpy() for part in _scaled(problem, "standardised"))
    penalties = [len(x) * 10.0**power for power in range(-4, 4)]
    predictions = RidgeCV(penalties).fit(x, targets).predict(held_out)
    return torch.from_numpy(predictions).float().reshape(len(held_out), -1)
