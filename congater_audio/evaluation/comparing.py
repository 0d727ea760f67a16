"""Cross-validating the dial and its baselines on embeddings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from sklearn.base import clone
from torch import Tensor

from ..data.arrays import ClipColumns
from ..defaults import AUDIT_PROBE
from ..errors import InputError
from ..measures.folds import (
    FOLDS,
    Folds,
    Sources,
    Split,
    count_values,
    cross_validation,
    fewest_groups_of_a_value,
    is_known,
    splits_without_values,
    unknown_unless,
)
from ..measures.intervals import with_interval
from ..measures.leakage import Reading, run_probes
from ..measures.probes import LINEAR, Probe, probes_named
from ..measures.verification import equal_error_rate, verification_trials
from ..progress import counted
from ..tasks.classes import Classification
from ..tasks.numbers import Regression
from ..tasks.tags import Tagging, mean_average_precision
from .baselines import CENTRING, Transformed, baselines
from .comparison import DIAL, NO_GATE, Comparison
from .wording import percent, probes_in_words

Columns = Mapping[str, Tensor]


@dataclass(frozen=True)
class Protocol:
    """How `compare` cross-validates."""

    eraser: Any
    """The `DomainEraser` whose settings each fold copies."""
    omegas: Sequence[float]
    """They are sorted, and start at 0."""
    folds: int
    probes: Mapping[str, Probe]
    seed: int


class _Method(NamedTuple):
    name: str
    omega: float | None = None


class _Fit(NamedTuple):
    """All methods, as fitted on one split."""

    methods: dict[_Method, Transformed]
    open_directions: int


def compare_columns(
    x: Tensor, y: Tensor, tags: bool, domains: Columns, keep: Columns, sources: Sources, protocol: Protocol
) -> Comparison:
    """Fit the dial and each baseline on some folds, and measure the task and the leakage on the others.

    Args:
        x: Embeddings `[clips, width]`.
        y: The task's classes `[clips]`, or its numbers or tags `[clips, columns]`.
        tags: Whether `y` holds tags.
        domains: The codes of each domain to remove.
        keep: Further columns that the dial is to leave readable.
        sources: The clips' groups, files and copies.
        protocol: How to cross-validate.
    """
    return _Comparer(x, y, tags, domains, keep, sources, protocol).run()


class _Comparer:
    """Settles all folds when it is made, so that unfit data is refused before any method is fitted."""

    def __init__(
        self, x: Tensor, y: Tensor, tags: bool, domains: Columns, keep: Columns, sources: Sources, protocol: Protocol
    ) -> None:
        self.x = x
        self.y = y
        self.tags = tags
        self.domains = domains
        self.keep = keep
        self.sources = sources
        self.protocol = protocol

        self.main_domain = max(domains, key=lambda name: count_values(domains[name]))
        main_codes = domains[self.main_domain]
        # A probe needs two values in each fold.
        self.leaves_out_values = count_values(main_codes) >= 2 * protocol.folds
        # Intervals resample these units, which are what the folds leave out.
        if self.leaves_out_values:
            self.splits = splits_without_values(main_codes, sources, protocol.folds, protocol.seed)
            self.units = Sources.listed(len(x), main_codes).groups
        else:
            self.splits = self._splits_without_groups(main_codes)
            self.units = sources.groups

        labels = unknown_unless(y, (y >= 0).all(1)) if tags else y
        self.head_folds = {"score": self._head_folds("the task", labels)}
        for name, column in keep.items():
            self.head_folds[f"readable[{name}]"] = self._head_folds(repr(name), column)
        self.probe_folds = {name: self._probe_folds(name) for name in domains}
        self.ungated: dict[str, Reading] = {}

    def run(self) -> Comparison:
        fits = [self._fit(split.learnt) for split in counted(self.splits, "Fitting", len(self.splits))]
        methods = list(fits[0].methods)
        rows = []
        for method in counted(methods, "Scoring", len(methods)):
            by_split = [fit.methods[method]() for fit in fits]
            row = {"method": method.name, "omega": method.omega, "needs_domain": method.name == CENTRING}
            rows.append(row | self._head_cells(by_split) | self._leakage_cells(by_split))
        table = pd.DataFrame(rows).astype({"omega": float})
        metric, constant_name = self._score_names()
        return Comparison(table, tuple(self.domains), metric, list(self._notes(fits)), constant_name)

    def _score_names(self) -> tuple[str, str]:
        """Return the name of the task's metric, and that of its constant answer."""
        if self.tags:
            return "mean_average_precision", Tagging.constant_name
        if self.y.ndim == 1:
            return "balanced_accuracy", Classification.constant_name
        return "r_squared", Regression.constant_name

    def _splits_without_groups(self, codes: Tensor) -> list[Split]:
        folds = cross_validation(codes, self.sources, self.protocol.seed, count=self.protocol.folds)
        if folds is None:
            raise InputError("A domain needs two values with two different clips each. Add clips.")
        return folds.splits

    def _head_folds(self, name: str, targets: Tensor) -> list[Folds]:
        """Return for each split the labelled clips on which a linear head learns and is scored."""
        known = is_known(targets)
        by_split = []
        for learnt, scored in self.splits:
            labelled = Split(learnt[known[learnt]], scored[known[scored]])
            if count_values(targets[labelled.learnt]) < 2 or not len(labelled.scored):
                raise InputError(
                    f"Too few clips have a label for {name}: each of {self.protocol.folds} folds must learn two values."
                )
            by_split.append(Folds([labelled], targets, self.units))
        return by_split

    def _probe_folds(self, name: str) -> dict[int, Folds]:
        """Return a domain's probe folds among each split's test clips, by the number of the split.

        An attribute of the units, such as a speaker's gender, is learnt from other units. If a split's
        test clips have too few of those, the probe also learns from the split's other clips.
        """
        codes = self.domains[name]
        has_one_value_a_unit = fewest_groups_of_a_value(codes, self.units) < math.inf
        is_attribute = has_one_value_a_unit and count_values(codes) < len(self.units.unique())
        sources = self.sources._replace(groups=self.units) if is_attribute else self.sources
        rows = torch.arange(len(codes))
        by_split = {}
        for number, (learnt, scored) in enumerate(self.splits):
            extra = torch.zeros_like(sources.is_copy)
            if is_attribute and fewest_groups_of_a_value(codes[scored], self.units[scored]) < FOLDS:
                extra = torch.isin(rows, learnt)
            usable_codes = unknown_unless(codes, extra | torch.isin(rows, scored))
            folds = cross_validation(usable_codes, sources, self.protocol.seed, extra)
            if folds is not None:
                by_split[number] = folds._replace(groups=self.units)
        if not by_split:
            raise InputError(f"No fold has two values of {name!r} with two clips each. Use fewer folds, or add clips.")
        return by_split

    def _fit(self, rows: Tensor) -> _Fit:
        label = self.y
        if self.tags:
            label = label.double().masked_fill(label < 0, torch.nan)  # the eraser takes tags as numbers
        _, groups = self.sources.groups.unique(return_inverse=True)
        columns = ClipColumns(label, self.domains, self.keep, groups)
        eraser = clone(self.protocol.eraser).fit_columns(self.x[rows], columns.of_clips(rows))
        open_directions = min(eraser.open_channels_.values())

        def gated(omega: float) -> Tensor:
            return eraser.set_params(omega=omega).transform(self.x)

        methods: dict[_Method, Transformed] = {}
        for omega in self.protocol.omegas:
            methods[_Method(DIAL if omega else NO_GATE, omega)] = partial(gated, omega)
        for name, transformed in baselines(self.x, self.y, list(self.domains.values()), rows, open_directions).items():
            methods[_Method(name)] = transformed
        return _Fit(methods, open_directions)

    def _head_cells(self, by_split: Sequence[Tensor]) -> dict[str, float]:
        """Score a new linear head for the task, and one for each column of `keep`."""
        seed = self.protocol.seed
        cells: dict[str, float] = {}
        for column, folds in self.head_folds.items():
            reading = run_probes(LINEAR, list(zip(folds, by_split, strict=True)), seed)
            if column == "score":
                reading = self._with_the_tasks_metric(reading)
                cells["score_constant"] = reading.chance
            cells |= with_interval(column, reading, reading.groups, seed)
        return cells

    def _with_the_tasks_metric(self, reading: Reading) -> Reading:
        """Tags are read as numbers, but scored by their precision. A constant answer gets its own score as chance."""
        if self.tags:
            constant = mean_average_precision(torch.zeros_like(reading.truth), reading.truth)
            return replace(reading, metric=mean_average_precision, chance=constant)
        if self.y.ndim == 1:
            return replace(reading, chance=1 / count_values(reading.truth))
        return reading

    def _leakage_cells(self, by_split: Sequence[Tensor]) -> dict[str, float]:
        seed = self.protocol.seed
        cells: dict[str, float] = {}
        for name, folds_by_split in self.probe_folds.items():
            problems = [(folds, by_split[number]) for number, folds in folds_by_split.items()]
            reading = run_probes(self.protocol.probes, problems, seed)
            ungated = self.ungated.setdefault(name, reading)  # the first method is no gate
            cells |= reading.cells(f"leakage[{name}]")
            cells |= with_interval(f"removed[{name}]", reading.removed_of(ungated), reading.groups, seed)
        if self.leaves_out_values:
            cells |= self._verification_cells(by_split)
        return cells

    def _verification_cells(self, by_split: Sequence[Tensor]) -> dict[str, float]:
        speakers = self.domains[self.main_domain]
        parts = []
        for number, folds in self.probe_folds[self.main_domain].items():
            parts.append(verification_trials(by_split[number], speakers, self.splits[number].learnt, folds))
        trials = torch.cat(parts)
        speaker_of_trial = trials[:, 2]
        column = f"equal_error_rate[{self.main_domain}]"
        return with_interval(column, partial(equal_error_rate, trials), speaker_of_trial, self.protocol.seed)

    def _notes(self, fits: Sequence[_Fit]) -> Iterator[str]:
        left_out = f"whole values of {self.main_domain}"
        if not self.leaves_out_values:
            left_out = f"whole groups, since {self.main_domain} has under {2 * self.protocol.folds} values"
        yield (
            f"{len(self.splits)} folds leave out {left_out}. "
            "Each method is fitted on the other folds, and so is a linear head."
        )
        tested = sum(len(split.scored) for split in self.splits)
        yield (
            f"Leakage is the best of {probes_in_words(self.protocol.probes)}. They are cross-validated within each "
            f"fold's test clips, {tested:,} in all, since a method looks too good on the clips that fitted it."
        )
        for name in self.domains:
            yield from self._beside_an_audit(name)

        counts = [fit.open_directions for fit in fits]
        directions = f"{min(counts)} to {max(counts)} directions open, depending on the fold"
        if min(counts) == max(counts):
            directions = f"{counts[0]} of {self.x.shape[1]:,} directions open"
        yield f"At ω = 1 the dial leaves {directions}. The principal axes are as many."
        yield "Centring takes its means from the clips that are probed. That lowers its leakage, even below chance."
        copies = int(self.sources.is_copy.sum())
        if copies:
            yield f"{copies:,} clips repeat another one, and were left out."
        for name in self.domains:
            if self._probes_learn_from_other_folds(name):
                yield f"Probes for {name} also learn on the other folds' groups, which flatters removal."

    def _beside_an_audit(self, name: str) -> Iterator[str]:
        """Measure the ungated leakage as `audit` does, and say why the table's figure differs from it."""
        seed = self.protocol.seed
        folds = cross_validation(self.domains[name], self.sources, seed)
        if folds is None:
            return
        audited = run_probes(probes_named(AUDIT_PROBE), [(folds, self.x)], seed)
        here = self.ungated[name]
        own_folds = next(iter(self.probe_folds[name].values()))
        reason = (
            f"An audit's probes learn from about {len(folds.splits[0].learnt):,} clips, "
            f"and these from about {len(own_folds.splits[0].learnt):,}."
        )
        if here.chance != audited.chance:
            reason += f" These also choose among fewer values: chance is {percent(here.chance)} here, "
            reason += f"and {percent(audited.chance)} there."
        yield (
            f"Without a gate, an audit of these embeddings reads {name} at about {percent(audited.value)}, "
            f"and this table at {percent(here.value)}. {reason}"
        )

    def _probes_learn_from_other_folds(self, name: str) -> bool:
        return any(
            torch.isin(folds.splits[0].learnt, self.splits[number].learnt).any()
            for number, folds in self.probe_folds[name].items()
        )
