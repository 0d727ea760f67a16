"""All the gates at one place in a model."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn
from urllib.parse import quote, unquote

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .base import Gate
from .checks import check_domains, check_known, check_omega, omega_tensor
from .scaling import PAPER_BIAS, ScalingGate

DATA_PARALLEL_REFUSAL = (
    "nn.DataParallel cannot run a gated model, since its replicas would call the original blocks. "
    "Use DistributedDataParallel (accelerate launch or torchrun) instead."
)


class ConGaterLayer(nn.Module):
    """Computes x ⊙ ∏ t_sigmoid(W_d x + b_d, ω_d), with one gate for each domain d.

    Gates of other kinds can be added to it.

    Args:
        dim: The width of the last axis of x.
        domains: The domains' names. Without them the layer starts empty.
        rank: The width of a linear bottleneck in W. None keeps W square.
        init_bias: The value of b at the start, when W is 0.
        normalize: Standardise each token, as a LayerNorm without weights does, before W reads it.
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
        self.dim = dim
        self.rank = rank
        self.normalize = normalize
        self.gates: Any = nn.ModuleDict()
        self.domain_of: dict[str, str] = {}
        """For each key of `gates`, in the order in which they act."""
        if domains is not None:
            for domain in check_domains(domains):
                self.add(domain, ScalingGate(dim or 0, rank, init_bias))

    @property
    def domains(self) -> tuple[str, ...]:
        """The domains that have a gate here."""
        return tuple(dict.fromkeys(self.domain_of.values()))

    def add(self, domain: str, gate: Gate) -> None:
        """Add a gate behind the others, or in place of the one with the same domain and kind."""
        key = _key(domain, gate.kind)
        self.gates[key] = gate.train(self.training)
        self.domain_of[key] = domain

    def remove(self, domain: str, kind: str) -> None:
        """Remove the domain's gate of this kind."""
        key = _key(domain, kind)
        del self.gates[key]
        del self.domain_of[key]

    def gate(self, domain: str, kind: str = ScalingGate.kind) -> Any:
        """Return the domain's gate of this kind."""
        check_known(domain, self.domains)
        return self.gates[_key(domain, kind)]

    def depths_read(self, omega: Mapping[str, Tensor]) -> list[int]:
        """Return the depths that are read by the gates of the domains in `omega`."""
        depths: set[int] = set()
        for key, domain in self.domain_of.items():
            if domain in omega:
                depths.update(self.gates[key].depths)
        return sorted(depths)

    def forward(self, x: Tensor, omega: Mapping[str, float | Tensor] | None = None) -> Tensor:
        """Gate `x`. Each ω is a number, or a tensor with one value a sample. Other domains are off."""
        turned_on = {}
        for domain, value in (omega or {}).items():
            check_known(domain, self.domains)
            value = check_omega(value, f"ω for {domain!r}")
            if isinstance(value, Tensor) or value > 0:
                turned_on[domain] = omega_tensor(value)
        if not turned_on:
            return x
        return self.run_gates(x, turned_on, source=x)

    def run_gates(
        self,
        x: Tensor,
        omega: Mapping[str, Tensor],
        *,
        source: Tensor,
        batch_axis: int = 0,
        depths: Mapping[int, Tensor] | None = None,
    ) -> Tensor:
        """Gate `x` with values of ω that are already checked.

        Scaling gates read `source`. `depths` has `[batch, 2 * width]` for each of `depths_read`.
        """
        if self.dim not in (None, x.shape[-1]) or source.shape != x.shape:
            raise InputError(
                f"A gate of width {self.dim} was to read shape {tuple(source.shape)} and scale shape "
                f"{tuple(x.shape)}. Both must be equal and end in the width; wrap_transformer takes it as dim=."
            )
        if self.normalize:
            source = F.layer_norm(source, source.shape[-1:])
        gated = x
        for gates, domains in self._neighbours():
            if not any(domain in omega for domain in domains):
                continue
            omegas = [_omega_for(x, omega.get(domain), batch_axis) for domain in domains]
            reading = None
            if gates[0].depths:
                reading = _depths_for(x, depths, gates[0].depths, batch_axis)
            elif gates[0].reads_source:
                reading = source
            gated = gates[0].jointly(gates, gated, omegas, reading)
        return gated.to(x.dtype)

    def _neighbours(self) -> list[tuple[list[Gate], list[str]]]:
        """Split the gates into runs of one class that read the same depths, each with its domains."""
        runs: list[tuple[list[Gate], list[str]]] = []
        previous = None
        for key, domain in self.domain_of.items():
            gate = self.gates[key]
            if previous is None or gate.kind != previous.kind or gate.depths != previous.depths:
                runs.append(([], []))
            gates, domains = runs[-1]
            gates.append(gate)
            domains.append(domain)
            previous = gate
        return runs

    def extra_repr(self) -> str:
        return f"dim={self.dim}, rank={self.rank}, normalize={self.normalize}"

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise InputError(DATA_PARALLEL_REFUSAL)


def _key(domain: str, kind: str) -> str:
    # ModuleDict refuses keys that hold a dot or that nn.Module uses itself, such as "type".
    key = "for_" + quote(domain)
    if kind != ScalingGate.kind:
        key += f":{kind}"
    return key.replace(".", "%2E")


def domain_and_kind(key: str) -> tuple[str, str]:
    """Return the domain and the kind of the gate that a layer keeps under `key`."""
    domain, _, kind = key.removeprefix("for_").partition(":")
    return unquote(domain), unquote(kind) or ScalingGate.kind


def _omega_for(x: Tensor, omega: Tensor | None, batch_axis: int) -> Tensor | None:
    """Shape an ω that has one value a sample so that it broadcasts against `x`."""
    if omega is None or omega.ndim == 0:
        return omega
    if omega.ndim != 1 or omega.shape[0] != x.shape[batch_axis]:
        raise InputError(
            f"ω has shape {tuple(omega.shape)} but the batch has {x.shape[batch_axis]} samples. "
            "Give one number, or one value a sample."
        )
    later_axes = x.ndim - 1 - batch_axis
    return omega.to(x.device).reshape(-1, *[1] * later_axes)


def _depths_for(x: Tensor, depths: Mapping[int, Tensor] | None, wanted: tuple[int, ...], batch_axis: int) -> Tensor:
    """Stack the wanted depths, with an axis of size 1 for each axis of frames in `x`."""
    if depths is None:
        raise InputError(
            "A gate that is on reads the model's depths, but the head was called on its own. "
            "Call the whole model, or set that dial to 0."
        )
    stacked = torch.stack([depths[depth].to(x.device) for depth in wanted], dim=1)
    if stacked.shape[0] != x.shape[batch_axis]:
        raise InputError(
            f"The model's blocks ran on {stacked.shape[0]} clips and its head on {x.shape[batch_axis]}, "
            "so a gate cannot read its depths. Wrap the part of the model that has one row a clip throughout."
        )
    for _ in range(x.ndim - 2 - batch_axis):
        stacked = stacked.unsqueeze(1)
    return stacked
