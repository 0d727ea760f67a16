"""One row of a sweep: the figures for one setting of ω."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..runtime.clips import Clips
from ..runtime.passes import Omega, Passes
from ..tasks.base import LabelTask, Task
from ..tasks.classes import Classification
from ..tasks.unlabelled import centred_cosine
from .intervals import bootstrap_interval
from .leakage import ProbeFolds, choose_folds
from .probes import Probe, linear_probe

_LABEL_PROBE = "label_probe_accuracy"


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

    def row(self, omega: Omega, index: int, outputs: Passes, learning: Passes | None) -> dict[str, float]:
        row = {f"omega[{domain}]": omega[domain] for domain in self.domains}
        if self.task.is_predicted:
            row |= self._task_figures(self.task, outputs.logits[index], outputs)
        embeddings = outputs.embeddings[index].to(self.device).contiguous()
        train = None if learning is None else learning.embeddings[index].to(self.device).contiguous()
        for key, folds in self._folds.items():
            if key not in self.domains:
                row[_LABEL_PROBE] = folds.leakage(linear_probe, train, embeddings, self.seed)
            # Probes take most of a sweep's time, so along one domain's line the others are not probed.
            elif self.grid or omega[key] > 0 or not any(omega.values()):
                read = {name: folds.leakage(probe, train, embeddings, self.seed) for name, probe in self.probes.items()}
                row[f"leakage[{key}]"] = max(read.values())
                row |= {f"leakage_{name}[{key}]": value for name, value in read.items()}
                row[f"chance[{key}]"] = folds.chance
        return row | {"fidelity": centred_cosine(outputs.embeddings[index], self._reference).item()}

    def _task_figures(self, task: Task, logits: Tensor, outputs: Passes) -> dict[str, float]:
        targets, name = outputs.annotations[task.key], task.metric_name
        score = task.scorer(logits, targets)
        low, high = bootstrap_interval(score, outputs.groups(), self.seed)
        figures = {name: task.score(logits, targets), f"{name}_low": low, f"{name}_high": high}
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
        names = self.names.get(key, ())
        return names[code] if code < len(names) else str(code)
