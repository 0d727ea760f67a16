"""Refusing domain names and values of ω that cannot be used."""

import numbers
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from ..errors import InputError
from .base import widened


def check_omega(omega: object, name: str = "ω") -> float | Tensor:
    """Return `omega` as a float or a tensor, having made sure that it lies in [0, 1]."""
    if isinstance(omega, Tensor):
        if torch.compiler.is_compiling():  # a compiled graph cannot branch on a tensor's values
            return omega
        in_range = (omega >= 0) & (omega <= 1)
        if not in_range.all():
            raise InputError(f"Every {name} must lie in [0, 1] and not be NaN; got {omega}.")
        return omega
    if not isinstance(omega, numbers.Real):
        raise InputError(f"{name} must be a number in [0, 1]; got {omega!r}.")
    if not 0 <= float(omega) <= 1:
        raise InputError(f"{name} must lie in [0, 1] and not be NaN; got {omega}. 0 is off and 1 is full removal.")
    return float(omega)


def omega_tensor(omega: float | Tensor) -> Tensor:
    """Return a checked ω as a tensor of at least float32, without rounding a number."""
    if isinstance(omega, Tensor):
        return widened(omega)
    return torch.tensor(omega, dtype=torch.float64)


def check_domains(domains: Iterable[str]) -> tuple[str, ...]:
    """Return the domains' names, having made sure that there are some and that they differ."""
    if isinstance(domains, str):
        raise InputError(f"domains must be a list of names, not a bare string. Write domains=[{domains!r}].")
    if not isinstance(domains, Iterable):
        raise InputError(f'domains must be a list of names, such as ["device"]; got {domains!r}.')
    names = tuple(domains)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError(f'domains must be one or more names, such as ["device"]; got {list(names)}.')
    duplicates = sorted(name for name, count in Counter(names).items() if count > 1)
    if duplicates:
        raise InputError(f"domains has duplicates: {', '.join(duplicates)}. Name each domain once.")
    return names


def check_known(domain: str, known: tuple[str, ...]) -> None:
    """Refuse a domain that is not among the `known` ones."""
    if domain not in known:
        raise InputError(f"Unknown domain {domain!r}. The known domains are: {', '.join(known)}.")
