"""The paper's gate, which scales each channel by a t-sigmoid: a sigmoid that ω fades into the constant 1."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .base import GATES, Gate, widened
from .checks import check_omega

PAPER_BIAS = 5.0


def t_sigmoid(v: Tensor, omega: Tensor) -> Tensor:
    """1 − c / (1 + exp(v)) with c = log2(1 + ω), written as (1 − c) + c · σ(v).

    This form has finite gradients for every v, and is exactly 1 at ω = 0 and exactly σ(v) at ω = 1.
    """
    share = torch.log2(1 + omega)
    return torch.sigmoid(v) * share + (1 - share)


class TSigmoid(nn.Module):
    """t_sigmoid(v, ω) = 1 − log2(1 + ω) / (1 + exp(v)): the constant 1 at ω = 0, the sigmoid at ω = 1.

    `omega` is a number or a tensor that broadcasts against `v`. The arithmetic is done in at least float32.
    """

    def forward(self, v: Tensor, omega: float | Tensor) -> Tensor:
        omega = check_omega(omega)
        gate = t_sigmoid(
            widened(v), widened(omega) if isinstance(omega, Tensor) else torch.tensor(omega, dtype=torch.float64)
        )
        return gate.to(v.dtype) if v.is_floating_point() else gate


@GATES.register("scaling")
class ScalingGate(Gate):
    """x ⊙ t_sigmoid(v, ω) with v = W s + b, or v = W (D s) + b through a bottleneck D, for the source s.

    The weights are plain parameters, so peft's `all-linear` and transformers' `init_weights` pass them by.
    """

    reads_source = True

    def __init__(self, dim: int, rank: int | None = None, init_bias: float = PAPER_BIAS) -> None:
        super().__init__()
        if not isinstance(dim, int) or dim < 1:
            raise InputError(f"dim must be a positive whole number; got {dim!r}.")
        if rank is not None and not (isinstance(rank, int) and 1 <= rank <= dim):
            raise InputError(f"rank must be None or a whole number from 1 to the width, {dim}; got {rank!r}.")
        if not abs(init_bias) <= torch.finfo(torch.float32).max:
            raise InputError(f"init_bias must be finite; got {init_bias}.")
        self.down = None if rank is None else nn.Parameter(torch.randn(rank, dim, dtype=torch.float32) / dim**0.5)
        self.weight = nn.Parameter(torch.zeros(dim, rank or dim, dtype=torch.float32))
        self.bias = nn.Parameter(torch.full((dim,), float(init_bias), dtype=torch.float32))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        return {"dim": len(state["bias"]), "rank": len(state["down"]) if "down" in state else None}

    def options(self) -> dict[str, Any]:
        options = super().options()
        return options | {"init_bias": self.bias[0].item()} if self.is_untrained() else options

    def forward(self, x: Tensor, omega: Tensor, source: Tensor | None = None) -> Tensor:
        v = widened(self._pre_activation(x if source is None else source))
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return x * t_sigmoid(v, omega)
        share = torch.log2(1 + omega)
        return v.sigmoid_().mul_(share).add_(1 - share).mul_(x)  # the same arithmetic without four new tensors

    def _pre_activation(self, x: Tensor) -> Tensor:
        if self.down is not None:
            x = F.linear(x, self.down.to(x.dtype))
        if x.dtype == self.bias.dtype and x.device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
            return F.linear(x, self.weight, self.bias)
        # The product may run in half precision; the bias joins in float32, where its small updates survive.
        return F.linear(x, self.weight.to(x.dtype)) + self.bias

    def is_untrained(self) -> bool:
        return not bool(self.weight.any()) and bool((self.bias == self.bias[0]).all())
