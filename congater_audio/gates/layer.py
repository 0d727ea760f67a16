"""All the gates at one place in a model."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn
from urllib.parse import quote, unquote

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .base import Gate, widened
from .checks import check_domains, check_known, check_omega
from .scaling import PAPER_BIAS, ScalingGate

DATA_PARALLEL_REFUSAL = (
    "nn.DataParallel cannot run a gated model, since its replicas would call the original blocks. "
    "Use DistributedDataParallel (accelerate launch or torchrun) instead."
)


class ConGaterLayer(nn.Module):
    """x ⊙ ∏ t_sigmoid(W_d x + b_d, ω_d), with one gate for each domain d. Gates of other kinds can be added.

    Args:
        dim: Width of the last axis of x.
        domains: The domains' names; without them the layer starts empty.
        rank: Width of a linear bottleneck in W; None keeps W square.
        init_bias: b at the start, when W is 0.
        normalize: Standardise each token (a LayerNorm without weights) before W reads it.
    """

    def __init__(
        self,
        dim: int | None,
        domains: Iterable[str] | None = None,
        *,
        rank: int | None = None,
        init_bias: float = PAPER_BIAS,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.rank, self.normalize = dim, rank, normalize
        self.gates: Any = nn.ModuleDict()
        self.domain_of: dict[str, str] = {}
        for domain in () if domains is None else check_domains(domains):
            self.add(domain, ScalingGate(dim or 0, rank, init_bias))

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.domain_of.values()))

    def add(self, domain: str, gate: Gate) -> None:
        """Gates act in the order of adding. One of the same domain and kind is replaced."""
        key = _key(domain, gate.kind)
        self.gates[key], self.domain_of[key] = gate.train(self.training), domain

    def remove(self, domain: str, kind: str) -> None:
        del self.gates[_key(domain, kind)], self.domain_of[_key(domain, kind)]

    def gate(self, domain: str, kind: str = ScalingGate.kind) -> Any:
        check_known(domain, self.domains)
        return self.gates[_key(domain, kind)]

    def forward(self, x: Tensor, omega: Mapping[str, float | Tensor] | None = None) -> Tensor:
        """Gate `x`. Each ω is a number, or a tensor with one value a sample; domains not named are off."""
        on = {}
        for domain, value in (omega or {}).items():
            check_known(domain, self.domains)
            value = check_omega(value, f"ω for {domain!r}")
            if isinstance(value, Tensor) or value > 0:
                on[domain] = widened(value) if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        return self.run_gates(x, on, source=x) if on else x

    def run_gates(self, x: Tensor, omega: Mapping[str, Tensor], *, source: Tensor, batch_axis: int = 0) -> Tensor:
        """`forward` for values that are already checked."""
        if self.dim not in (None, x.shape[-1]) or source.shape != x.shape:
            raise InputError(
                f"A gate of width {self.dim} was to read shape {tuple(source.shape)} and scale shape "
                f"{tuple(x.shape)}. Both must be equal and end in the width; wrap_transformer takes it as dim=."
            )
        if self.normalize:
            source = F.layer_norm(source, source.shape[-1:])
        gated = x
        for key, domain in self.domain_of.items():
            if domain in omega:
                gate, value = self.gates[key], _along_batch(omega[domain], x, batch_axis)
                gated = gate(gated, value, source) if gate.reads_source else gate(gated, value)
        return gated.to(x.dtype)

    def scale(self, x: Tensor, strengths: Mapping[str, Any], *, source: Tensor, batch_axis: int = 0) -> Tensor:
        """`run_gates` for values of log2(1 + ω), as version 0.1 took them."""
        omega = {domain: 2 ** torch.as_tensor(value) - 1 for domain, value in strengths.items()}
        return self.run_gates(x, omega, source=source, batch_axis=batch_axis)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, rank={self.rank}, normalize={self.normalize}"

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise InputError(DATA_PARALLEL_REFUSAL)


def domain_and_kind(key: str) -> tuple[str, str]:
    domain, _, kind = key.removeprefix("for_").partition(":")
    return unquote(domain), unquote(kind) or ScalingGate.kind


def _key(domain: str, kind: str) -> str:
    # ModuleDict refuses keys that hold a dot or that nn.Module uses itself, such as "type".
    key = "for_" + quote(domain) + ("" if kind == ScalingGate.kind else f":{kind}")
    return key.replace(".", "%2E")


def _along_batch(omega: Tensor, x: Tensor, batch_axis: int) -> Tensor:
    if omega.ndim == 0:
        return omega
    if omega.ndim != 1 or omega.shape[0] != x.shape[batch_axis]:
        raise InputError(
            f"ω has shape {tuple(omega.shape)} but the batch has {x.shape[batch_axis]} samples. "
            "Give one number, or one value a sample."
        )
    return omega.to(x.device).reshape(-1, *[1] * (x.ndim - 1 - batch_axis))
