"""The settings of ω that a sweep or a tuning tries."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from ..errors import InputError
from ..gates.checks import check_omega
from ..runtime.collected import Omega

MAX_SETTINGS = 2_601


def checked_values(values: Iterable[float]) -> list[float]:
    """Sorted and with 0, against which everything is compared."""
    checked = {0.0}
    for value in values:
        checked.add(float(check_omega(value)))
        check_size(len(checked))
    return sorted(checked)


def check_size(settings: int) -> None:
    if settings > MAX_SETTINGS:
        raise InputError(
            f"That asks for more than {MAX_SETTINGS:,} settings of ω (a grid of 51 × 51). Use fewer values or domains."
        )


def grid_of(base: Mapping[str, float], domains: Sequence[str], values: Sequence[float]) -> list[Omega]:
    check_size(len(values) ** len(domains))
    points = itertools.product(values, repeat=len(domains))
    return [{**base, **dict(zip(domains, point, strict=True))} for point in points]


def settings_of(turned: Sequence[str], omegas: Iterable[float], *, grid: bool) -> list[Omega]:
    off, values = dict.fromkeys(turned, 0.0), checked_values(omegas)
    if grid:
        if len(turned) != 2:
            raise InputError(f"A grid needs exactly two domains, and there are {len(turned)}. Name the two to turn.")
        return grid_of(off, turned, values)
    check_size((len(turned) + (len(turned) > 1)) * len(values))
    together = [dict.fromkeys(turned, value) for value in values[1:] if len(turned) > 1]
    return [off, *(off | {domain: value} for domain in turned for value in values[1:]), *together]
