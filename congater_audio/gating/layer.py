"""The gates that follow one transformer block."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NoReturn, Self
from urllib.parse import quote

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .activation import check_omega, faded_sigmoid, strength_of, widened

PAPER_BIAS = 5.0
DATA_PARALLEL_REFUSAL = (
    "nn.DataParallel cannot run a gated model, since its replicas would call the original blocks. "
    "Use DistributedDataParallel (accelerate launch or torchrun) instead."
)


def check_domains(domains: Iterable[str]) -> tuple[str, ...]:
    if isinstance(domains, str):
        raise InputError(f"domains must be a list of names, not a bare string. Write domains=[{domains!r}].")
    if not isinstance(domains, Iterable):
        raise InputError(f'domains must be a list of names, such as ["device"]; got {domains!r}.')
    names = tuple(domains)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f'domains must be one or more names, such as ["device"]; got {list(names)}.')
    if duplicates := sorted(name for name, count in Counter(names).items() if count > 1):
        raise InputError(f"domains has duplicates: {', '.join(duplicates)}. Name each domain once.")
    return names


def check_known(domain: str, known: tuple[str, ...]) -> None:
    if domain not in known:
        raise InputError(f"Unknown domain {domain!r}. The known domains are: {', '.join(known)}.")


class Gate(nn.Module):
    """One domain's pre-activation v = W x + b, or v = W (D x) + b through a bottleneck D.

    The weights are plain parameters, so peft's `all-linear` and transformers' `init_weights` pass them by.
    """

    def __init__(self, dim: int, rank: int | None, init_bias: float) -> None:
        super().__init__()
        self.down = None if rank is None else nn.Parameter(torch.randn(rank, dim, dtype=torch.float32) / dim**0.5)
        self.weight = nn.Parameter(torch.zeros(dim, rank or dim, dtype=torch.float32))
        self.bias = nn.Parameter(torch.full((dim,), float(init_bias), dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        if self.down is not None:
            x = F.linear(x, self.down.to(x.dtype))
        if x.dtype == self.bias.dtype and x.device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
            return F.linear(x, self.weight, self.bias)
        # The product may run in half precision; the bias joins in float32, where its small updates survive.
        return F.linear(x, self.weight.to(x.dtype)) + self.bias

    def is_untrained(self) -> bool:
        return not bool(self.weight.any()) and bool((self.bias == self.bias[0]).all())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def never_narrow(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return tensor.to(moved.device, torch.float32) if moved.dtype.itemsize < 4 else moved

        return super()._apply(never_narrow, recurse)


class ConGaterLayer(nn.Module):
    """x ⊙ ∏ t_sigmoid(W_d x + b_d, ω_d), with one gate for each domain d.

    Args:
        dim: Width of the last axis of x.
        domains: The domains' names.
        rank: Width of a linear bottleneck in W; None keeps W square.
        init_bias: b at the start, when W is 0.
        normalize: Standardise each token (a LayerNorm without weights) before W reads it.
    """

    def __init__(
        self,
        dim: int,
        domains: Iterable[str],
        *,
        rank: int | None = None,
        init_bias: float = PAPER_BIAS,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        self.domains = check_domains(domains)
        if not isinstance(dim, int) or dim < 1:
            raise InputError(f"dim must be a positive whole number; got {dim!r}.")
        if rank is not None and not (isinstance(rank, int) and 1 <= rank <= dim):
            raise InputError(f"rank must be None or a whole number from 1 to the width, {dim}; got {rank!r}.")
        if not abs(init_bias) <= torch.finfo(torch.float32).max:
            raise InputError(f"init_bias must be finite; got {init_bias}.")
        self.dim, self.rank, self.normalize = dim, rank, normalize
        # ModuleDict refuses keys that hold a dot or that nn.Module uses itself, such as "type".
        self._keys = {name: "for_" + quote(name).replace(".", "%2E") for name in self.domains}
        self.gates = nn.ModuleDict({key: Gate(dim, rank, init_bias) for key in self._keys.values()})

    def gate(self, domain: str) -> Gate:
        check_known(domain, self.domains)
        gate = self.gates[self._keys[domain]]
        assert isinstance(gate, Gate)
        return gate

    def forward(self, x: Tensor, omega: Mapping[str, float | Tensor] | None = None) -> Tensor:
        """Gate `x`. Each ω is a number, or a tensor with one value a sample; domains not named are off."""
        strengths = {}
        for domain, value in (omega or {}).items():
            check_known(domain, self.domains)
            value = check_omega(value, f"ω for {domain!r}")
            if isinstance(value, Tensor) or value > 0:
                strengths[domain] = strength_of(value)
        return self.scale(x, strengths, source=x) if strengths else x

    def scale(
        self, x: Tensor, strengths: Mapping[str, float | Tensor], *, source: Tensor, batch_axis: int = 0
    ) -> Tensor:
        """Multiply `x` by the gates that `source` gives, each at its strength log2(1 + ω)."""
        if x.shape[-1] != self.dim or source.shape != x.shape:
            raise InputError(
                f"A gate of width {self.dim} was to read shape {tuple(source.shape)} and scale shape "
                f"{tuple(x.shape)}. Both must be equal and end in the width; wrap_transformer takes it as dim=."
            )
        if self.normalize:
            source = F.layer_norm(source, (self.dim,))
        gated = x
        for domain in self.domains:  # a fixed order keeps the rounding independent of how ω was given
            if domain in strengths:
                v = widened(self.gate(domain)(source))
                strength = _along_batch(strengths[domain], x, batch_axis)
                if torch.is_grad_enabled() or torch.compiler.is_compiling():
                    gated = gated * faded_sigmoid(v, strength)
                else:  # the same arithmetic without four new tensors
                    gated = v.sigmoid_().mul_(strength).add_(1 - strength).mul_(gated)
        return gated.to(x.dtype)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, rank={self.rank}, normalize={self.normalize}"

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise InputError(DATA_PARALLEL_REFUSAL)


def _along_batch(strength: float | Tensor, x: Tensor, batch_axis: int) -> float | Tensor:
    if not isinstance(strength, Tensor) or strength.ndim == 0:
        return strength
    if strength.ndim != 1 or strength.shape[0] != x.shape[batch_axis]:
        raise InputError(
            f"ω has shape {tuple(strength.shape)} but the batch has {x.shape[batch_axis]} samples. "
            "Give one number, or one value a sample."
        )
    return strength.to(x.device).reshape(-1, *[1] * (x.ndim - 1 - batch_axis))
