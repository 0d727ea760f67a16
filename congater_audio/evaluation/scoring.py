"""One row of a sweep: the figures for one setting of ω."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..data.dataset import FILE_KEY
from ..measures.folds import Folds, Sources, count_values, cross_validation, has_few_examples, known, only, transfer
from ..measures.intervals import Statistic, with_interval
from ..measures.leakage import Reading, read
from ..measures.probes import LINEAR, Probe
from ..measures.retention import rebuilt_variance, share_kept
from ..runtime.batches import GROUP
from ..runtime.clips import Clips
from ..runtime.collected import Collected, Omega
from ..tasks.base import LabelTask, Task
from ..tasks.classes import Classification
from ..tasks.numbers import Regression
from ..tasks.unlabelled import centred_cosine
from .tables import Names, name_of, percent

_CLIPS_A_PAIR = 5
_TOO_FEW = "fewer than two of its values have two different clips"


def sources_of(columns: Mapping[str, Tensor], embeddings: Tensor) -> Sources:
    return Sources.of(embeddings, columns.get(GROUP), columns.get(FILE_KEY))


@dataclass
class Scorer:
    """`splits` are the clips to score and, if probes learn there too, the training's. Their first setting is ω = 0."""

    task: Task
    domains: Sequence[str]
    keep: Sequence[str]
    train: Clips | None
    names: Names
    probes: Mapping[str, Probe]
    tap: str
    device: torch.device
    probe_within: bool
    per_class: bool
    grid: bool
    seed: int
    notes: list[str] = field(default_factory=list)
    unmeasured: dict[str, str] = field(default_factory=dict)

    @property
    def probed(self) -> list[str]:
        """A model without a head has no score of its own, so a new linear probe shows what it keeps of the label."""
        has_no_head = not self.task.is_predicted and isinstance(self.task, Classification | Regression)
        return [*(self.domains if self.probes else ()), *self.keep, *[self.task.key] * has_no_head]

    def prepare(self, splits: Sequence[Collected]) -> None:
        """Settle how each column is probed, and measure everything at ω = 0."""
        scored = splits[0]
        self.columns, self._logits = scored.columns, scored.logits[:1]
        columns = {key: _pooled(splits, key) for key in (*self.probed, GROUP, FILE_KEY) if key in scored.columns}
        sources = sources_of(columns, self._embeddings(splits, 0).cpu())
        in_train = torch.arange(len(sources.groups)) >= scored.count
        self.sources, self._reference = sources.at(~in_train), scored.taps[self.tap][0]
        if copies := int(self.sources.is_copy.sum()):
            self.notes.append(f"{copies:,} clips repeat another one. Probes count each recording once.")
        chosen = {key: self._choose_folds(key, columns[key], sources, in_train) for key in self.probed}
        self._folds = {key: folds for key, folds in chosen.items() if folds is not None}
        self._before = {key: self._read(key, splits, 0) for key in self._folds}
        self._rebuilt = self._rebuilt_from(self._reference)
        for domain in self.domains if self.probes else ():
            start = f"Removal of {domain} could not be measured on {scored.count:,} clips"
            if (before := self._before.get(domain)) is None:
                self.unmeasured[domain] = f"{start}: {_TOO_FEW}."
            elif not before.is_clear:
                reads, chance = percent(before.value), percent(before.chance)
                self.unmeasured[domain] = f"{start}: at ω = 0 a probe reads {reads}, within noise of chance ({chance})."

    @property
    def metric(self) -> str | None:
        if self.task.is_predicted:
            return self.task.metric_name
        name = "label_probe_accuracy" if isinstance(self.task, Classification) else "label_probe_r_squared"
        return name if self.task.key in self._folds else None

    def _choose_folds(self, key: str, targets: Tensor, sources: Sources, in_train: Tensor) -> Folds | None:
        name = _shown(key)
        if not self.probe_within and (folds := transfer(targets, sources, in_train)) is not None:
            self.notes.append(f"Probes for {name} learnt on the clips that fitted the gates, which flatters removal.")
            return folds
        own = targets[~in_train]
        few = has_few_examples(own, self.sources.groups)
        folds = cross_validation(targets if few else only(targets, ~in_train), sources, self.seed, in_train)
        if folds is None or count_values(own) < 2:
            self.notes.append(f"{name} was not probed: {_TOO_FEW}.")
            return None
        how = " It is constant within a group, and with so few groups they may read it too low." * few
        if in_train[folds.parts[0][0]].any():
            how = (
                " It is constant within a group, so they also learnt on the training's groups, which flatters removal."
            )
        elif folds.splits_groups and GROUP in self.columns:
            how = " Some value has one group only, so folds split that group."
        self.notes.append(f"Probes for {name} were cross-validated inside the evaluated split.{how}")
        return folds

    def row(self, omega: Omega, splits: Sequence[Collected], index: int) -> dict[str, Any]:
        """`index` is the setting's place in `splits`. All entries are numbers but `worst_pair[d]`."""
        row: dict[str, Any] = {f"omega[{domain}]": value for domain, value in omega.items()}
        is_off, embeddings = not any(omega.values()), splits[0].taps[self.tap][index]
        if self.task.is_predicted:
            row |= self._task_figures(splits[0].logits[index])
        for key, before in self._before.items():
            # Probes take much of a sweep's time, so along one domain's line the others are not probed.
            if key not in self.domains or self.grid or omega[key] > 0 or is_off:
                row |= self._probe_figures(key, before if is_off else self._read(key, splits, index), before)
                if key in self.domains and "deviations" in splits[0].taps:
                    row |= self._read(key, splits, index, "deviations").figures("deviation_leakage", key)
        rebuilt = self._rebuilt if is_off else self._rebuilt_from(embeddings)
        row |= self._bounded("kept", lambda rows: share_kept(rebuilt[rows], self._rebuilt[rows]))
        return row | {"fidelity": centred_cosine(embeddings, self._reference).item()}

    def _embeddings(self, splits: Sequence[Collected], index: int, tap: str | None = None) -> Tensor:
        return torch.cat([split.taps[tap or self.tap][index] for split in splits]).to(self.device)

    def _read(self, key: str, splits: Sequence[Collected], index: int, tap: str | None = None) -> Reading:
        probes = self.probes if key in self.domains else LINEAR
        return read(probes, [(self._folds[key], self._embeddings(splits, index, tap))], self.seed)

    def _rebuilt_from(self, embeddings: Tensor) -> Tensor:
        codes = [self.columns[domain] for domain in self.domains]
        return rebuilt_variance(embeddings, self._reference, codes, self.sources.groups)

    def _bounded(self, name: str, statistic: Statistic, groups: Tensor | None = None) -> dict[str, float]:
        return with_interval(name, statistic, self.sources.groups if groups is None else groups, self.seed)

    def _probe_figures(self, key: str, now: Reading, before: Reading) -> dict[str, float]:
        name, removed = _shown(key), now.removed_of(before)
        if key in self.domains:
            by_probe = {f"leakage_{probe}[{key}]": value for probe, value in now.by_probe.items()}
            return now.figures("leakage", key) | by_probe | self._bounded(f"removed[{key}]", removed, now.groups)
        if key in self.keep:
            kept = self._bounded(f"kept[{name}]", lambda rows: 1 - removed(rows), now.groups)
            return now.figures("readable", name) | kept
        change = self._bounded(f"{self.metric}_change", lambda rows: now(rows) - before(rows), now.groups)
        return self._bounded(str(self.metric), now, now.groups) | change

    def _task_figures(self, logits: Tensor) -> dict[str, Any]:
        task, targets, name = self.task, self.columns[self.task.key], self.task.metric_name
        score, before = task.scorer(logits, targets), task.scorer(self._logits[0], targets)

        def change(rows: Tensor, clips: str = "") -> dict[str, float]:
            groups = self.sources.groups[rows]
            return self._bounded(f"{name}_change{clips}", lambda some: score(rows[some]) - before(rows[some]), groups)

        figures = self._bounded(name, score) | change(torch.arange(len(logits)))
        for domain in self.domains:
            codes = self.columns[domain]
            if self.train is not None:
                seen = torch.isin(codes, torch.tensor(self.train.values_seen(domain), dtype=torch.long))
                parts = {"seen": seen, "unseen": ~seen & known(codes)}
                figures |= {f"{name}[{domain} {part}]": score(rows) for part, rows in parts.items() if rows.any()}
                if seen.any() and parts["unseen"].any():
                    figures |= change(parts["unseen"].nonzero()[:, 0], f"[{domain} unseen]")
            for code in codes[known(codes)].unique().tolist():
                figures[f"{name}[{domain}={name_of(self.names, domain, code)}]"] = score(codes == code)
            if isinstance(task, Classification):
                figures |= self._worst_pair(logits.argmax(1) == targets, targets, domain)
        if self.per_class and isinstance(task, LabelTask):
            found = task.per_label(logits[task.labelled(targets)], targets[task.labelled(targets)])
            figures |= {f"{task.per_label_name}[{name_of(self.names, task.key, one)}]": found[one] for one in found}
        return figures

    def _worst_pair(self, is_right: Tensor, labels: Tensor, domain: str) -> dict[str, Any]:
        """A shortcut through the domain shows in the rare pairs, and hardly in the mean."""
        rows = known(labels) & known(self.columns[domain])
        if not rows.any():
            return {}
        pairs = torch.stack([labels, self.columns[domain]], 1)[rows]
        pairs, position, counts = pairs.unique(dim=0, return_inverse=True, return_counts=True)
        recalls = torch.where(counts >= _CLIPS_A_PAIR, torch.bincount(position, is_right[rows].double()) / counts, 2)
        if recalls[worst := int(recalls.argmin())] > 1:
            return {}
        label, value = map(partial(name_of, self.names), (self.task.key, domain), pairs[worst].tolist())
        pair = f"{label} on {value}, {int(counts[worst]):,} clips"
        return {f"worst_recall[{domain}]": recalls[worst].item(), f"worst_pair[{domain}]": pair}


def _pooled(splits: Sequence[Collected], key: str) -> Tensor:
    """A column of all the splits' clips, unknown in a split that lacks it."""
    first = splits[0].columns[key]
    unknown = torch.full_like(first[:1], torch.nan if first.is_floating_point() else -1)
    column = torch.cat([split.columns.get(key, unknown.expand(split.count, *first.shape[1:])) for split in splits])
    return column.reshape(len(column), -1).float() if column.is_floating_point() or column.ndim > 1 else column


def _shown(key: str) -> str:
    """A manifest's kept column has this prefix in a batch if its own name means something else there."""
    return key.removeprefix("keep:")
