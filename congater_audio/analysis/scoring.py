"""One row of a sweep: the figures for one setting of ω."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..training.census import Census
from ..training.fidelity import centred_cosine
from ..training.job import Job
from ..training.tasks import Task, accuracy, average_precisions, balanced_accuracy, mean_recall, recalls
from .intervals import bootstrap_interval
from .leakage import Protocol, choose_protocol
from .passes import Omega, Outputs
from .probes import Probe, linear_probe

_LABEL_PROBE = "label_probe_accuracy"


@dataclass
class Scorer:
    job: Job
    domains: Sequence[str]
    train: Census | None
    names: Mapping[str, Sequence[str]]
    probes: Mapping[str, Probe]
    probe_within: bool
    per_class: bool
    grid: bool
    seed: int
    notes: list[str] = field(default_factory=list)
    _protocols: dict[str, Protocol] = field(default_factory=dict)
    _unturned: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def probes_label(self) -> bool:
        """A model without a head has no score of its own, so a new linear probe shows what it keeps of the label."""
        return self.job.classes is None and self.job.task is not None and self.job.task.kind == "single_label"

    def needs_train(self) -> bool:
        return (bool(self.probes) or self.probes_label) and not self.probe_within

    def metric_name(self) -> str | None:
        if self.job.task is None or self.job.classes is None:
            return (
                _LABEL_PROBE if self.probes_label and self.job.task and self.job.task.key in self._protocols else None
            )
        return self.job.task.metric_name

    def prepare(self, outputs: Outputs, taught: Outputs | None) -> None:
        """Take the embeddings at ω = 0, the first setting, and settle how each probe is run."""
        self._unturned = outputs.embeddings[0].clone()
        keys = [
            *(self.domains if self.probes else []),
            *([self.job.task.key] if self.job.task and self.probes_label else []),
        ]
        grouped = "group" in outputs.annotations
        for key in keys:
            train_codes = None if taught is None else taught.annotations.get(key)
            protocol = choose_protocol(
                train_codes, outputs.annotations[key], outputs.groups() if grouped else None, self.seed
            )
            if protocol is None:
                self.notes.append(f"{key} was not probed: the split has fewer than two of its values.")
                continue
            self._protocols[key] = protocol
            if protocol.within_split:
                why = "" if train_codes is None else " The training split shares fewer than two of its values."
                folds = (
                    "Folds keep groups whole."
                    if protocol.by_group
                    else "Some value has one group only, so folds split groups."
                )
                self.notes.append(
                    f"Probes for {key} were cross-validated inside the evaluated split; "
                    f"chance is {protocol.chance:.1%}.{why} {folds if grouped else ''}".strip()
                )

    def row(self, omega: Omega, index: int, outputs: Outputs, taught: Outputs | None) -> dict[str, float]:
        row = {f"omega[{domain}]": omega[domain] for domain in self.domains}
        if self.job.task is not None and outputs.logits:
            row |= self._task_figures(self.job.task, outputs.logits[index], outputs)
        device = self.job.engine.device
        embeddings = outputs.embeddings[index].to(device).contiguous()
        train = None if taught is None else taught.embeddings[index].to(device).contiguous()
        for key, protocol in self._protocols.items():
            if key not in self.domains:
                row[_LABEL_PROBE] = protocol.leakage(linear_probe, train, embeddings, self.seed)
            # Probes take most of a sweep's time, so along one domain's line the others are not probed.
            elif self.grid or omega[key] > 0 or not any(omega.values()):
                read = {
                    name: protocol.leakage(probe, train, embeddings, self.seed) for name, probe in self.probes.items()
                }
                row[f"leakage[{key}]"] = max(read.values())
                row |= {f"leakage_{name}[{key}]": value for name, value in read.items()}
                row[f"chance[{key}]"] = protocol.chance
        return row | {"fidelity": centred_cosine(outputs.embeddings[index], self._unturned).item()}

    def _task_figures(self, task: Task, logits: Tensor, outputs: Outputs) -> dict[str, float]:
        targets, name = outputs.annotations[task.key], task.metric_name
        score = _scorer_of_rows(task, logits, targets)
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
        if self.per_class and task.kind != "custom":
            logits, targets = logits[task.labelled(targets)], targets[task.labelled(targets)]
            single = task.kind == "single_label"
            found = recalls(logits.argmax(-1), targets) if single else average_precisions(logits, targets)
            title = "recall" if single else "average_precision"
            figures |= {f"{title}[{self._name(task.key, code)}]": value for code, value in found.items()}
        return figures

    def _name(self, key: str, code: int) -> str:
        names = self.names.get(key, ())
        return names[code] if code < len(names) else str(code)


def _scorer_of_rows(task: Task, logits: Tensor, targets: Tensor) -> Callable[[Tensor], float]:
    if task.metric not in (accuracy, balanced_accuracy):
        return lambda rows: task.score(logits[rows], targets[rows])
    guesses = logits.argmax(-1)  # once, since copying thousands of logits a clip for every resample takes minutes

    def score(rows: Tensor) -> float:
        known = targets[rows] >= 0
        guessed, true = guesses[rows][known], targets[rows][known]
        return (guessed == true).double().mean().item() if task.metric is accuracy else mean_recall(guessed, true)

    return score
