"""The t-sigmoid: a sigmoid that a dial fades into the constant 1."""

import math
import numbers

import torch
from torch import Tensor, nn

from ..errors import InputError


def check_omega(omega: object, name: str = "ω") -> float | Tensor:
    """Return `omega` as a float or a tensor, having made sure that it lies in [0, 1]."""
    if isinstance(omega, Tensor):
        # A compiled graph cannot branch on a tensor's values.
        if not torch.compiler.is_compiling() and not bool(((omega >= 0) & (omega <= 1)).all()):
            raise InputError(f"Every {name} must lie in [0, 1] and not be NaN; got {omega}.")
        return omega
    if not isinstance(omega, numbers.Real):
        raise InputError(f"{name} must be a number in [0, 1]; got {omega!r}.")
    if not 0 <= float(omega) <= 1:
        raise InputError(f"{name} must lie in [0, 1] and not be NaN; got {omega}. 0 is off and 1 is full removal.")
    return float(omega)


def strength_of(omega: float | Tensor) -> float | Tensor:
    """log2(1 + ω): the share of the sigmoid in the gate."""
    if isinstance(omega, Tensor):
        return torch.log2(1 + widened(omega))
    return math.log2(1 + omega)


def widened(tensor: Tensor) -> Tensor:
    """At least float32: in bfloat16 a gate near 1 rounds to exactly 1."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def faded_sigmoid(v: Tensor, strength: float | Tensor) -> Tensor:
    """1 − c / (1 + exp(v)), written as (1 − c) + c · σ(v).

    This form has finite gradients for every v, and is exactly 1 at c = 0 and exactly σ(v) at c = 1.
    """
    return torch.sigmoid(v) * strength + (1 - strength)


class TSigmoid(nn.Module):
    """t_sigmoid(v, ω) = 1 − log2(1 + ω) / (1 + exp(v)): the constant 1 at ω = 0, the sigmoid at ω = 1.

    `omega` is a number or a tensor that broadcasts against `v`. The arithmetic is done in at least float32.
    """

    def forward(self, v: Tensor, omega: float | Tensor) -> Tensor:
        gate = faded_sigmoid(widened(v), strength_of(check_omega(omega)))
        return gate.to(v.dtype) if v.is_floating_point() else gate
