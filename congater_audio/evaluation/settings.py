"""Which dials a sweep or a tuning turns, and the settings of ω that it tries."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from ..errors import InputError
from ..gates.checks import check_omega
from ..runtime.collected import Omega
from ..wrapper.controls import chosen_domains, controller_of, get_omega, is_wrapped

MAX_SETTINGS = 51 * 51
"""Two dials in steps of 0.02. Each setting runs the model's upper part on every clip."""


def dials_to_turn(model: nn.Module, domains: Sequence[str] | None) -> tuple[str, ...]:
    """Return the dials that `domains` names, or else all dials but those that `adapt` added.

    An adapted dial acts only on its own recorder's clips, so there is seldom a reason to turn it.
    """
    dials = chosen_domains(model, domains)
    if domains is not None:
        return dials
    adapted = controller_of(model).dials("adapted")
    trained = tuple(dial for dial in dials if dial not in adapted)
    if not trained:
        raise InputError(f"This model has adapted dials only. Name one to turn, as in domains={adapted[:1]}.")
    return trained


def resting_omega(model: nn.Module, turned: Sequence[str]) -> Omega:
    """Return the present ω of the adapted dials that are not turned."""
    if not is_wrapped(model):
        return {}
    omega = get_omega(model)
    return {dial: float(omega[dial]) for dial in controller_of(model).dials("adapted") if dial not in turned}


def checked_values(values: Iterable[float]) -> list[float]:
    """Check values of ω, and sort them. 0 is added, since everything is compared with it."""
    checked = {0.0}
    for value in values:
        checked.add(float(check_omega(value)))
        _check_count(len(checked))  # inside the loop, since `values` may never end
    return sorted(checked)


def _check_count(settings: int) -> None:
    if settings > MAX_SETTINGS:
        raise InputError(
            f"That asks for more than {MAX_SETTINGS:,} settings of ω (a grid of 51 × 51). Use fewer values or domains."
        )


def grid_of(base: Mapping[str, float], domains: Sequence[str], values: Sequence[float]) -> list[Omega]:
    """Return every combination of `values` for `domains`. All other dials stay as in `base`."""
    _check_count(len(values) ** len(domains))
    settings = []
    for combination in itertools.product(values, repeat=len(domains)):
        turned = dict(zip(domains, combination, strict=True))
        settings.append({**base, **turned})
    return settings


def settings_of(turned: Sequence[str], omegas: Iterable[float], *, grid: bool) -> list[Omega]:
    """Return the settings of a sweep. The first has all dials at 0.

    Each dial is turned alone, and then all are turned together. A grid has every combination instead.
    """
    values = checked_values(omegas)
    all_off = dict.fromkeys(turned, 0.0)
    if grid:
        if len(turned) != 2:
            raise InputError(f"A grid needs exactly two domains, and there are {len(turned)}. Name the two to turn.")
        return grid_of(all_off, turned, values)

    lines = [[domain] for domain in turned]
    if len(turned) > 1:
        lines.append(list(turned))
    _check_count(len(lines) * len(values))
    settings = [all_off]
    for dials in lines:
        settings += [all_off | dict.fromkeys(dials, value) for value in values[1:]]
    return settings
