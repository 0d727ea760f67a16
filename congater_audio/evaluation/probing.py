"""The embedding's figures in a sweep: what new probes read from it, and how much else is left in it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.dataset import FILE_KEY
from ..labels import UNKNOWN
from ..measures.folds import Folds, Sources, count_values, cross_validation, has_few_examples, transfer, unknown_unless
from ..measures.intervals import with_interval
from ..measures.leakage import Reading, run_probes
from ..measures.probes import LINEAR, Probe
from ..measures.retention import rebuilt_variance, share_retained
from ..runtime.batches import GROUP
from ..runtime.clips import Clips, check_cells
from ..runtime.collected import Collected, Omega, Tap
from ..tasks.base import Task
from ..tasks.classes import Classification
from ..tasks.numbers import Regression
from ..tasks.unlabelled import centred_cosine
from .wording import percent

_TOO_FEW = "fewer than two of its values have two different clips"
# Five folds learn together, and a loss holds their logits, a softmax and a gradient.
_PROBE_CELLS_A_VALUE = 16


def sources_of(columns: Mapping[str, Tensor], embeddings: Tensor) -> Sources:
    """Read the clips' groups and files from their columns, and find copies by their embeddings."""
    return Sources.of(embeddings, columns.get(GROUP), columns.get(FILE_KEY))


def check_probe_size(clips: Clips) -> None:
    """Refuse domains with so many values that their probes would not fit in memory."""
    for domain in clips.domains:
        values = len(clips.values_seen(domain))
        what = f"Probes for {values:,} values of {domain}"
        check_cells(clips.count, _PROBE_CELLS_A_VALUE * values, what, "Use fewer clips, or no probe.")


@dataclass(frozen=True)
class ProbePlan:
    """Which columns a sweep probes, where in the model, and how."""

    task: Task
    domains: Sequence[str]
    keep: Sequence[str]
    probes: Mapping[str, Probe]
    """Those that read the domains. If it is empty, leakage is not measured."""
    probe_within: bool
    on_frames: bool
    grid: bool
    device: torch.device
    seed: int

    @property
    def taps(self) -> list[Tap]:
        """What to collect from the model. The first stands for the embedding."""
        if self.on_frames:
            return ["frames", "deviations"]
        return ["embedding"]

    @property
    def keys(self) -> list[str]:
        """The columns to probe. For a model without a head, a probe of the label stands in for the score."""
        keys = list(self.keep)
        if self.probes:
            keys = [*self.domains, *keys]
        if not self.task.is_predicted and isinstance(self.task, Classification | Regression):
            keys.append(self.task.key)
        return keys


class Prober:
    """Settles the folds of each probed column, and then measures the embeddings of each setting against ω = 0.

    `passes` holds the clips to score and, if probes are to learn there too, the training's clips.
    In the passes that are given here, the first setting is ω = 0.
    """

    def __init__(self, plan: ProbePlan, passes: Sequence[Collected]) -> None:
        self.plan = plan
        scored = passes[0]
        self.columns = scored.columns
        self.reference = scored.taps[plan.taps[0]][0]
        self.notes: list[str] = []

        columns = {key: _joined(passes, key) for key in (*plan.keys, GROUP, FILE_KEY) if key in scored.columns}
        sources = sources_of(columns, self._embeddings(passes, 0, plan.taps[0]).cpu())
        in_training = torch.arange(len(sources.groups)) >= scored.count
        self.sources = sources.at(~in_training)
        copies = int(self.sources.is_copy.sum())
        if copies:
            self.notes.append(f"{copies:,} clips repeat another one. Probes count each recording once.")

        self.folds: dict[str, Folds] = {}
        for key in plan.keys:
            folds, note = self._choose_folds(_shown(key), columns[key], sources, in_training)
            self.notes.append(note)
            if folds is not None:
                self.folds[key] = folds
        self.at_zero = {key: self._read(key, passes, 0, plan.taps[0]) for key in self.folds}
        self.rebuilt_at_zero = self._rebuilt_variance(self.reference)

    @property
    def label_metric(self) -> str | None:
        """The name of the label probe's score, if that stands in for a head."""
        if self.plan.task.is_predicted or self.plan.task.key not in self.folds:
            return None
        if isinstance(self.plan.task, Classification):
            return "label_probe_accuracy"
        return "label_probe_r_squared"

    def unmeasured(self) -> dict[str, str]:
        """Say why, for each domain whose removal cannot be measured."""
        if not self.plan.probes:
            return {}
        reasons = {}
        for domain in self.plan.domains:
            reading = self.at_zero.get(domain)
            opening = f"Removal of {domain} could not be measured on {len(self.reference):,} clips"
            if reading is None:
                reasons[domain] = f"{opening}: {_TOO_FEW}."
            elif not reading.is_clear:
                reasons[domain] = (
                    f"{opening}: at ω = 0 a probe reads {percent(reading.value)}, "
                    f"within noise of chance ({percent(reading.chance)})."
                )
        return reasons

    def cells(self, omega: Omega, passes: Sequence[Collected], index: int) -> dict[str, float]:
        """Measure the setting `omega`, which is number `index` in `passes`."""
        is_off = not any(omega.values())
        tap = self.plan.taps[0]
        cells: dict[str, float] = {}
        for key, at_zero in self.at_zero.items():
            is_domain = key in self.plan.domains
            if is_domain and omega[key] == 0 and not is_off and not self.plan.grid:
                continue  # probes take much of a sweep's time, so along one dial's line the others are not probed
            reading = at_zero if is_off else self._read(key, passes, index, tap)
            if is_domain:
                cells |= self._leakage_cells(key, reading, at_zero)
            elif key in self.plan.keep:
                cells |= self._keep_cells(_shown(key), reading, at_zero)
            else:
                cells |= self._label_cells(reading, at_zero)
            if is_domain and self.plan.on_frames:
                cells |= self._read(key, passes, index, "deviations").cells(f"deviation_leakage[{key}]")

        embeddings = passes[0].taps[tap][index]
        rebuilt = self.rebuilt_at_zero if is_off else self._rebuilt_variance(embeddings)

        def variance_left(rows: Tensor) -> float:
            return share_retained(rebuilt[rows], self.rebuilt_at_zero[rows])

        cells |= with_interval("kept", variance_left, self.sources.groups, self.plan.seed)
        cells["fidelity"] = centred_cosine(embeddings, self.reference).item()
        return cells

    def _choose_folds(
        self, name: str, targets: Tensor, sources: Sources, in_training: Tensor
    ) -> tuple[Folds | None, str]:
        """Return a column's folds, or None if it cannot be probed, and a note that says how it is probed."""
        if not self.plan.probe_within:
            folds = transfer(targets, sources, in_training)
            if folds is not None:
                return folds, f"Probes for {name} learnt on the clips that fitted the gates, which flatters removal."

        scored_targets = targets[~in_training]
        has_few_groups = has_few_examples(scored_targets, self.sources.groups)
        if not has_few_groups:
            targets = unknown_unless(targets, ~in_training)
        folds = cross_validation(targets, sources, self.plan.seed, extra=in_training)
        if folds is None or count_values(scored_targets) < 2:
            return None, f"{name} was not probed: {_TOO_FEW}."

        note = f"Probes for {name} were cross-validated inside the evaluated split."
        if in_training[folds.splits[0].learnt].any():
            note += " It is constant within a group, so they also learnt on the training's groups, "
            note += "which flatters removal."
        elif folds.divides_a_group and GROUP in self.columns:
            note += " Some value has one group only, so folds split that group."
        elif has_few_groups:
            note += " It is constant within a group, and with so few groups they may read it too low."
        return folds, note

    def _embeddings(self, passes: Sequence[Collected], index: int, tap: Tap) -> Tensor:
        return torch.cat([clips.taps[tap][index] for clips in passes]).to(self.plan.device)

    def _read(self, key: str, passes: Sequence[Collected], index: int, tap: Tap) -> Reading:
        probes = self.plan.probes if key in self.plan.domains else LINEAR
        return run_probes(probes, [(self.folds[key], self._embeddings(passes, index, tap))], self.plan.seed)

    def _rebuilt_variance(self, embeddings: Tensor) -> Tensor:
        codes = [self.columns[domain] for domain in self.plan.domains]
        return rebuilt_variance(embeddings, self.reference, codes, self.sources.groups)

    def _leakage_cells(self, domain: str, reading: Reading, at_zero: Reading) -> dict[str, float]:
        cells = reading.cells(f"leakage[{domain}]")
        cells |= {f"leakage_{probe}[{domain}]": score for probe, score in reading.by_probe.items()}
        return cells | with_interval(f"removed[{domain}]", reading.removed_of(at_zero), reading.groups, self.plan.seed)

    def _keep_cells(self, name: str, reading: Reading, at_zero: Reading) -> dict[str, float]:
        removed = reading.removed_of(at_zero)
        share_left = with_interval(f"kept[{name}]", lambda rows: 1 - removed(rows), reading.groups, self.plan.seed)
        return reading.cells(f"readable[{name}]") | share_left

    def _label_cells(self, reading: Reading, at_zero: Reading) -> dict[str, float]:
        def change(rows: Tensor) -> float:
            return reading(rows) - at_zero(rows)

        metric = str(self.label_metric)
        cells = with_interval(metric, reading, reading.groups, self.plan.seed)
        cells |= with_interval(f"{metric}_change", change, reading.groups, self.plan.seed)
        cells[f"{metric}_constant"] = reading.chance
        return cells


def _joined(passes: Sequence[Collected], key: str) -> Tensor:
    """Join a column over all passes, as codes or as rows of numbers. It is unknown in a pass that lacks it."""
    example = passes[0].columns[key]
    unknown = torch.nan if example.is_floating_point() else UNKNOWN
    parts = []
    for clips in passes:
        if key in clips.columns:
            parts.append(clips.columns[key])
        else:
            parts.append(example.new_full((clips.count, *example.shape[1:]), unknown))
    column = torch.cat(parts)
    if column.is_floating_point() or column.ndim > 1:
        return column.reshape(len(column), -1).float()
    return column


def _shown(key: str) -> str:
    """Drop the prefix that a column of `keep` has in a batch if its own name means something else there."""
    return key.removeprefix("keep:")
