"""One row of a sweep: the figures for one setting of ω."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..runtime.clips import Clips
from ..runtime.passes import Omega, Passes
from ..tasks.base import LabelTask, Task
from ..tasks.classes import Classification, mean_recall
from ..tasks.unlabelled import centred_cosine
from .intervals import bootstrap_interval
from .leakage import ProbeFolds, choose_folds, share_removed
from .probes import Probe, linear_probe
from .retention import rebuilding_errors, share_kept

_LABEL_PROBE = "label_probe_accuracy"
Statistic = Callable[[Tensor], float]
"""A figure for any choice of rows."""


@dataclass
class Scorer:
    task: Task
    device: torch.device
    domains: Sequence[str]
    train: Clips | None
    names: Mapping[str, Sequence[str]]
    probes: Mapping[str, Probe]
    probe_within: bool
    per_class: bool
    grid: bool
    seed: int
    notes: list[str] = field(default_factory=list)
    _folds: dict[str, ProbeFolds] = field(default_factory=dict)
    _reference: Tensor = field(default_factory=lambda: torch.empty(0))
    _reference_logits: Tensor = field(default_factory=lambda: torch.empty(0))
    _reference_guesses: dict[str, dict[str, Tensor]] = field(default_factory=dict)

    @property
    def probes_label(self) -> bool:
        """A model without a head has no score of its own, so a new linear probe shows what it keeps of the label."""
        return not self.task.is_predicted and isinstance(self.task, Classification)

    def needs_train(self) -> bool:
        return (bool(self.probes) or self.probes_label) and not self.probe_within

    def metric_name(self) -> str | None:
        if self.task.is_predicted:
            return self.task.metric_name
        return _LABEL_PROBE if self.probes_label and self.task.key in self._folds else None

    def prepare(self, outputs: Passes, learning: Passes | None) -> None:
        """Take the embeddings at ω = 0, the first setting, and settle how each probe is run."""
        self._reference = outputs.embeddings[0].clone()
        if self.task.is_predicted:
            self._reference_logits = outputs.logits[0].clone()
        keys = [*(self.domains if self.probes else []), *([self.task.key] if self.probes_label else [])]
        grouped = "group" in outputs.annotations
        for key in keys:
            train_codes = None if learning is None else learning.annotations.get(key)
            folds = choose_folds(
                train_codes, outputs.annotations[key], outputs.groups() if grouped else None, self.seed
            )
            if folds is None:
                self.notes.append(f"{key} was not probed: the split has fewer than two of its values.")
                continue
            self._folds[key] = folds
            self._reference_guesses[key] = self._guesses(key, 0, outputs, learning)
            if folds.within_split:
                why = "" if train_codes is None else " The training split shares fewer than two of its values."
                how = (
                    "Folds keep groups whole."
                    if folds.by_group
                    else "Some value has one group only, so folds split groups."
                )
                self.notes.append(
                    f"Probes for {key} were cross-validated inside the evaluated split; "
                    f"chance is {folds.chance:.1%}.{why} {how if grouped else ''}".strip()
                )
            elif key in self.domains:
                self.notes.append(
                    f"Probes for {key} learnt on the clips that fitted the gates, which flatters removal."
                )

    def row(self, omega: Omega, index: int, outputs: Passes, learning: Passes | None) -> dict[str, float]:
        row = {f"omega[{domain}]": value for domain, value in omega.items()}
        if self.task.is_predicted:
            row |= self._task_figures(self.task, outputs.logits[index], outputs)
        for key, folds in self._folds.items():
            # Probes take most of a sweep's time, so along one domain's line the others are not probed.
            if key in self.domains and not (self.grid or omega[key] > 0 or not any(omega.values())):
                continue
            guesses = (
                self._guesses(key, index, outputs, learning) if any(omega.values()) else self._reference_guesses[key]
            )
            now, before = (best_recall(folds, found) for found in (guesses, self._reference_guesses[key]))
            groups = outputs.groups()[folds.scored_rows]
            if key in self.domains:
                row |= self._leakage_figures(key, guesses, now, before, groups)
                if outputs.deviations:
                    spread = best_recall(folds, self._guesses(key, index, outputs, learning, "deviations"))
                    row |= self._with_interval("deviation_leakage", spread, groups, f"[{key}]")
            else:
                row |= self._score_figures(_LABEL_PROBE, now, before, groups)
        embeddings, groups = outputs.embeddings[index], outputs.groups()
        errors = rebuilding_errors(embeddings, self._reference, [outputs.annotations[d] for d in self.domains], groups)
        row |= self._with_interval("kept", lambda rows: share_kept(errors[rows]), groups)
        return row | {"fidelity": centred_cosine(embeddings, self._reference).item()}

    def _guesses(
        self, key: str, index: int, outputs: Passes, learning: Passes | None, of: str = "embeddings"
    ) -> dict[str, Tensor]:
        embeddings = getattr(outputs, of)[index].to(self.device).contiguous()
        train = None if learning is None else getattr(learning, of)[index].to(self.device).contiguous()
        probes = self.probes if key in self.domains else {"linear": linear_probe}
        return {name: self._folds[key].guesses(probe, train, embeddings, self.seed) for name, probe in probes.items()}

    def _with_interval(self, name: str, statistic: Statistic, groups: Tensor, suffix: str = "") -> dict[str, float]:
        low, high = bootstrap_interval(statistic, groups, self.seed)
        whole = statistic(torch.arange(len(groups)))
        return {name + suffix: whole, f"{name}_low{suffix}": low, f"{name}_high{suffix}": high}

    def _score_figures(self, name: str, now: Statistic, before: Statistic, groups: Tensor) -> dict[str, float]:
        change = self._with_interval(f"{name}_change", lambda rows: now(rows) - before(rows), groups)
        return self._with_interval(name, now, groups) | change

    def _leakage_figures(
        self, domain: str, guesses: dict[str, Tensor], now: Statistic, before: Statistic, groups: Tensor
    ) -> dict[str, float]:
        folds, suffix = self._folds[domain], f"[{domain}]"
        codes = folds.scored_codes[folds.scored_rows]
        figures = self._with_interval("leakage", now, groups, suffix)
        figures |= {f"leakage_{name}{suffix}": mean_recall(guessed, codes) for name, guessed in guesses.items()}
        figures[f"chance{suffix}"] = folds.chance
        return figures | self._with_interval(
            "removed", lambda rows: share_removed(before(rows), now(rows), folds.chance), groups, suffix
        )

    def _task_figures(self, task: Task, logits: Tensor, outputs: Passes) -> dict[str, float]:
        targets, name = outputs.annotations[task.key], task.metric_name
        score = task.scorer(logits, targets)
        figures = self._score_figures(name, score, task.scorer(self._reference_logits, targets), outputs.groups())
        for domain in self.domains:
            codes = outputs.annotations[domain]
            if self.train is not None:
                seen = torch.isin(codes, torch.tensor(self.train.values_seen(domain), dtype=torch.long))
                parts = {"seen": seen, "unseen": ~seen & (codes >= 0)}
                figures |= {f"{name}[{domain} {part}]": score(rows) for part, rows in parts.items() if rows.any()}
            for code in codes[codes >= 0].unique().tolist():
                figures[f"{name}[{domain}={self._name(domain, code)}]"] = score(codes == code)
        if self.per_class and isinstance(task, LabelTask):
            logits, targets = logits[task.labelled(targets)], targets[task.labelled(targets)]
            found = task.per_label(logits, targets)
            figures |= {f"{task.per_label_name}[{self._name(task.key, code)}]": score for code, score in found.items()}
        return figures

    def _name(self, key: str, code: int) -> str:
        return name_of(self.names, key, code)


def name_of(names: Mapping[str, Sequence[str]], key: str, code: int) -> str:
    return names[key][code] if code < len(names.get(key, ())) else str(code)


def best_recall(folds: ProbeFolds, guesses: dict[str, Tensor]) -> Statistic:
    """Of the probe that reads most on all the clips."""
    codes = folds.scored_codes[folds.scored_rows]
    best = max(guesses.values(), key=lambda guessed: mean_recall(guessed, codes))
    return lambda rows: mean_recall(best[rows], codes[rows])
