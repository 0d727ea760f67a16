"""The dial and its baselines, cross-validated on embeddings."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from sklearn.base import clone
from torch import Tensor

from ..errors import InputError
from ..measures.folds import (
    FOLDS,
    Folds,
    Sources,
    count_values,
    cross_validation,
    fold_numbers,
    groups_a_value,
    known,
    only,
)
from ..measures.intervals import with_interval
from ..measures.leakage import Reading, read
from ..measures.probes import LINEAR, Probe
from ..measures.verification import equal_error_rate, trials
from ..progress import counted
from ..tasks.tags import mean_average_precision
from .baselines import CENTRING, baselines
from .comparison import DIAL, NO_GATE, Comparison

Columns = Mapping[str, Tensor]
Split = tuple[Tensor, Tensor]
"""The rows that a method is fitted on, and those that it is tested on."""


@dataclass(frozen=True)
class Protocol:
    """How `compare` cross-validates. `eraser` is a `DomainEraser`, and `omegas` are sorted and start at 0."""

    eraser: Any
    omegas: Sequence[float]
    folds: int
    probes: Mapping[str, Probe]
    seed: int


def compare_columns(
    x: Tensor, y: Tensor, tags: bool, domains: Columns, keep: Columns, sources: Sources, protocol: Protocol
) -> Comparison:
    folds, seed = protocol.folds, protocol.seed
    main = max(domains, key=lambda name: count_values(domains[name]))
    left_out = count_values(domains[main]) >= 2 * folds  # a probe needs two values in each fold
    splits = (_without_values if left_out else _without_groups)(domains[main], sources, folds, seed)
    units = Sources.listed(len(x), domains[main]).groups if left_out else sources.groups
    columns = {"score": only(y, (y >= 0).all(1)) if tags else y} | {f"readable[{name}]": keep[name] for name in keep}
    scored = {
        name: [Folds([(a[known(column[a])], b[known(column[b])])], column, units) for a, b in splits]
        for name, column in columns.items()
    }
    for name, each in scored.items():
        if any(count_values(one.targets[one.parts[0][0]]) < 2 or not len(one.parts[0][1]) for one in each):
            raise InputError(f"Too few clips have a label for {name}: each of {folds} folds must learn two values.")
    probed = {name: _probe_folds(name, domains[name], sources, units, splits, seed) for name in domains}

    fits = (_fitted(x, y, tags, domains, keep, sources, train, protocol) for train, _ in splits)
    fitted, ranks = zip(*counted(fits, "Fitting", len(splits)), strict=True)

    rows, before = [], dict[str, Reading]()
    for method, omega in counted(fitted[0], "Scoring", len(fitted[0])):
        changed = [methods[method, omega]() for methods in fitted]
        row: dict[str, Any] = {"method": method, "omega": omega, "needs_domain": method == CENTRING}
        for name, each in scored.items():
            reading = read(LINEAR, [*zip(each, changed, strict=True)], seed)
            reading = replace(reading, metric=mean_average_precision) if tags and name == "score" else reading
            row |= with_interval(name, reading, reading.groups, seed)
        for name, by_split in probed.items():
            reading = read(protocol.probes, [(one, changed[number]) for number, one in by_split.items()], seed)
            row |= reading.figures("leakage", name)
            removed = reading.removed_of(before.setdefault(name, reading))
            row |= with_interval(f"removed[{name}]", removed, reading.groups, seed)
        if left_out:
            pairs = torch.cat([trials(changed[n], domains[main], splits[n][0], one) for n, one in probed[main].items()])
            row |= with_interval(f"equal_error_rate[{main}]", partial(equal_error_rate, pairs), pairs[:, 2], seed)
        rows.append(row)

    whole = f"whole values of {main}" if left_out else f"whole groups, since {main} has under {2 * folds} values"
    notes = [
        f"{len(splits)} folds leave out {whole}. Each method is fitted on the other folds, and so is a linear head.",
        f"Probes are cross-validated within each fold's test clips, {sum(len(test) for _, test in splits):,} in all.",
        f"At ω = 1 the dial leaves {', '.join(map(str, ranks))} directions open. As many principal axes are kept.",
        "Centring takes its means from the clips that are probed, which pushes its leakage down, even below chance.",
    ]
    if copies := int(sources.is_copy.sum()):
        notes.append(f"{copies:,} clips repeat another one, and were left out.")
    for name, by_split in probed.items():
        if any(torch.isin(one.parts[0][0], splits[number][0]).any() for number, one in by_split.items()):
            notes.append(f"Probes for {name} also learn on the other folds' groups, which flatters removal.")
    metric = "mean_average_precision" if tags else "balanced_accuracy" if y.ndim == 1 else "r_squared"
    return Comparison(pd.DataFrame(rows).astype({"omega": float}), tuple(domains), metric, notes)


def _fitted(
    x: Tensor, y: Tensor, tags: bool, domains: Columns, keep: Columns, sources: Sources, rows: Tensor, how: Protocol
) -> tuple[dict[tuple[str, float | None], Callable[[], Tensor]], int]:
    """By method and ω, what gives the changed embeddings after a fit on `rows`; and the dial's open directions."""
    removed, kept = ({name: _typed(one[rows]) for name, one in some.items()} for some in (domains, keep))
    label, groups = y[rows] if tags else _typed(y[rows]), sources.groups[rows].unique(return_inverse=True)[1]
    eraser = clone(how.eraser).fit(x[rows], label, domain=removed, keep=kept, groups=groups)
    rank = min(eraser.open_channels_.values())
    dial = [((DIAL if omega else NO_GATE, omega), partial(_gated, eraser, x, omega)) for omega in how.omegas]
    others = [((name, None), change) for name, change in baselines(x, y, [*domains.values()], rows, rank).items()]
    return dict([*dial, *others]), rank


def _typed(column: Tensor) -> Tensor:
    """Numbers as decimals, since the eraser takes whole ones for classes. Their offset means nothing to it."""
    return column if column.ndim == 1 or column.nan_to_num().frac().any() else column.double() + 0.5


def _gated(eraser: Any, x: Tensor, omega: float) -> Tensor:
    return eraser.set_params(omega=omega).transform(x)


def _without_values(codes: Tensor, sources: Sources, count: int, seed: int) -> list[Split]:
    """A group with values in several folds, such as one sound on many microphones, is tested in one and not learnt."""
    by_group = fold_numbers(sources.groups, count, seed)
    by_value = by_group.masked_scatter(known(codes), fold_numbers(codes[known(codes)], count, seed))
    owners, counts = torch.stack([sources.groups, by_value]).unique(dim=1)[0].unique(return_counts=True)
    by_group = torch.where(torch.isin(sources.groups, owners[counts > 1]), by_group, by_value)
    masks = [((by_value != k) & (by_group != k), (by_value == k) & (by_group == k)) for k in range(count)]
    rows = torch.arange(len(codes))
    return [(rows[train & ~sources.is_copy], rows[test & ~sources.is_copy]) for train, test in masks if test.any()]


def _without_groups(codes: Tensor, sources: Sources, count: int, seed: int) -> list[Split]:
    if (folds := cross_validation(codes, sources, seed, count=count)) is None:
        raise InputError("A domain needs two values with two different clips each. Add clips.")
    return folds.parts


def _probe_folds(
    name: str, codes: Tensor, sources: Sources, units: Tensor, splits: Sequence[Split], seed: int
) -> dict[int, Folds]:
    """For each split in which a probe can be run. Where `units` are speakers, gender is learnt from other speakers."""
    rows, found = torch.arange(len(codes)), {}
    is_attribute = groups_a_value(codes, units) < math.inf and count_values(codes) < len(units.unique())
    among = sources._replace(groups=units) if is_attribute else sources
    for number, (train, test) in enumerate(splits):
        extra = torch.isin(rows, train) & (is_attribute and groups_a_value(codes[test], units[test]) < FOLDS)
        if (folds := cross_validation(only(codes, extra | torch.isin(rows, test)), among, seed, extra)) is not None:
            found[number] = folds._replace(groups=units)
    if not found:
        raise InputError(f"No fold has two values of {name!r} with two clips each. Use fewer folds, or add clips.")
    return found
