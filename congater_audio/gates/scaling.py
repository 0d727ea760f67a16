"""The paper's gate, which scales each channel by a t-sigmoid.

As ω rises, a t-sigmoid fades from the constant 1 into a sigmoid.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .base import GATES, Gate, widened
from .checks import check_omega, omega_tensor

PAPER_BIAS = 5.0
"""With this bias an untrained gate is almost open: σ(5) = 0.993."""


def t_sigmoid(v: Tensor, omega: Tensor) -> Tensor:
    """Return 1 − c / (1 + exp(v)) with c = log2(1 + ω).

    It is computed as (1 − c) + c · σ(v). That form has finite gradients for every v, and is exactly
    1 at ω = 0 and exactly σ(v) at ω = 1.
    """
    share = torch.log2(1 + omega)
    return torch.sigmoid(v) * share + (1 - share)


class TSigmoid(nn.Module):
    """Computes 1 − log2(1 + ω) / (1 + exp(v)): the constant 1 at ω = 0, and the sigmoid at ω = 1.

    `omega` is a number, or a tensor that broadcasts against `v`. The arithmetic is done in at least
    float32.
    """

    def forward(self, v: Tensor, omega: float | Tensor) -> Tensor:
        gate = t_sigmoid(widened(v), omega_tensor(check_omega(omega)))
        if v.is_floating_point():
            return gate.to(v.dtype)
        return gate


@GATES.register("scaling")
class ScalingGate(Gate):
    """Computes x ⊙ t_sigmoid(v, ω), where v = weight · source + bias.

    With a `rank`, the source first passes the bottleneck `down`. The weights are plain parameters
    and no nn.Linear, so that peft's `all-linear` and transformers' `init_weights` pass them by.
    """

    reads_source = True

    def __init__(self, dim: int, rank: int | None = None, init_bias: float = PAPER_BIAS) -> None:
        super().__init__()
        if not isinstance(dim, int) or dim < 1:
            raise InputError(f"dim must be a positive whole number; got {dim!r}.")
        if rank is not None and not (isinstance(rank, int) and 1 <= rank <= dim):
            raise InputError(f"rank must be None or a whole number from 1 to the width, {dim}; got {rank!r}.")
        if not abs(init_bias) <= torch.finfo(torch.float32).max:  # also true of NaN
            raise InputError(f"init_bias must be finite; got {init_bias}.")
        self.down: nn.Parameter | None = None
        if rank is not None:
            self.down = nn.Parameter(torch.randn(rank, dim, dtype=torch.float32) / dim**0.5)
        self.weight = nn.Parameter(torch.zeros(dim, rank or dim, dtype=torch.float32))
        self.bias = nn.Parameter(torch.full((dim,), float(init_bias), dtype=torch.float32))

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any]:
        rank = len(state["down"]) if "down" in state else None
        return {"dim": len(state["bias"]), "rank": rank}

    def options(self) -> dict[str, Any]:
        options = super().options()
        if self.is_untrained():  # its weights will not be stored
            options["init_bias"] = self.bias[0].item()
        return options

    def is_untrained(self) -> bool:
        has_one_bias = bool((self.bias == self.bias[0]).all())
        return has_one_bias and not self.weight.any()

    def forward(self, x: Tensor, omega: Tensor, source: Tensor | None = None) -> Tensor:
        if source is None:
            source = x
        v = widened(self._pre_activation(source))
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            return x * t_sigmoid(v, omega)
        # The same arithmetic in place, which spares four tensors as large as x.
        share = torch.log2(1 + omega)
        gate = v.sigmoid_().mul_(share).add_(1 - share)
        return gate.mul_(x)

    def _pre_activation(self, source: Tensor) -> Tensor:
        if self.down is not None:
            source = F.linear(source, self.down.to(source.dtype))
        on_plain_cpu = source.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
        if on_plain_cpu and source.dtype == self.bias.dtype:
            return F.linear(source, self.weight, self.bias)
        # The product may run in half precision. The bias joins in float32, where small updates survive.
        return F.linear(source, self.weight.to(source.dtype)) + self.bias
