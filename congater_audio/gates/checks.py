"""Refusing domain names and values of ω that cannot be used."""

import numbers
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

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
