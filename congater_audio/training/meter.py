"""What training reports: running figures, and one line for each epoch."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

import torch
from torch import Tensor

from ..labels import UNKNOWN
from ..measures.scores import mean_recall
from ..tasks import Task

# Enough for a steady figure, and few enough that it shows the end of a long epoch.
_RECENT_BATCHES = 100
# 64 MB in float32. With thousands of classes, fewer batches are kept.
_MOST_LOGITS = 2**24


class Meter:
    """Keeps the latest batches' results on the device, and makes numbers of them only when asked.

    Args:
        task: Scores the logits.
        chance: For each domain with an adversary, the balanced accuracy of guessing.
    """

    def __init__(self, task: Task, chance: Mapping[str, float]) -> None:
        self.task = task
        self.chance = chance
        self.clear()

    def clear(self) -> None:
        """Forget all batches, as at the start of an epoch."""
        self._values: dict[str, deque[Tensor]] = defaultdict(lambda: deque(maxlen=_RECENT_BATCHES))
        self._outputs: deque[tuple[Tensor, Tensor]] = deque(maxlen=_RECENT_BATCHES)
        self._guesses: dict[str, deque[Tensor]] = defaultdict(lambda: deque(maxlen=_RECENT_BATCHES))

    def add_value(self, name: str, value: Tensor) -> None:
        """Record one batch's number, such as its loss, whose mean is reported under `name`."""
        self._values[name].append(value.detach())

    def add_task(self, logits: Tensor | None, targets: Tensor) -> None:
        """Record one batch's logits and targets, for the task's score."""
        assert logits is not None
        self._outputs.append((logits.detach(), targets))
        if len(self._outputs) > 1 and len(self._outputs) * logits.numel() > _MOST_LOGITS:
            self._outputs.popleft()

    def add_adversary(self, domain: str, guesses: Tensor, codes: Tensor) -> None:
        """Record the values that a domain's adversary guessed for one batch, and the true ones."""
        self._guesses[domain].append(torch.stack([guesses, codes]))

    def figures(self) -> dict[str, float]:
        """Return the means, the task's score, and each adversary's balanced accuracy beside its chance."""
        figures = {}
        for name, values in self._values.items():
            figures[name] = torch.stack(tuple(values)).mean().item()
        if self._outputs:
            figures[self.task.metric_name] = self._task_score()
        for domain, chance in self.chance.items():
            if domain in self._guesses:
                guesses, codes = torch.cat(tuple(self._guesses[domain]), dim=1).cpu()
                is_known = codes != UNKNOWN
                figures[f"adversary[{domain}]"] = mean_recall(guesses[is_known], codes[is_known])
                figures[f"chance[{domain}]"] = chance
        return figures

    def _task_score(self) -> float:
        """Sequences differ in shape between batches, so only batches shaped like the latest are scored."""
        latest_logits, latest_targets = self._outputs[-1]
        scored_logits = []
        scored_targets = []
        for logits, targets in self._outputs:
            if logits.shape[1:] == latest_logits.shape[1:] and targets.shape[1:] == latest_targets.shape[1:]:
                scored_logits.append(logits)
                scored_targets.append(targets)
        return self.task.score(torch.cat(scored_logits).cpu(), torch.cat(scored_targets).cpu())


def describe(figures: Mapping[str, float]) -> str:
    """Write an epoch's figures as one line, with shares as percentages."""
    parts = []
    for name, value in figures.items():
        # A figure is NaN if no recent clip had a label, or a known value of the domain.
        if math.isnan(value) or name == "epoch" or name.startswith("chance["):
            continue
        words = name.replace("_", " ")
        if name.startswith("adversary["):
            domain = name.removeprefix("adversary[").removesuffix("]")
            chance = figures[f"chance[{domain}]"]
            parts.append(f"{domain} adversary {value:.1%} (chance {chance:.1%})")
        elif name.endswith(("accuracy", "precision", "error_rate")):
            parts.append(f"{words} {value:.1%}")
        else:
            parts.append(f"{words} {value:.3f}")
    return "  ".join(parts)
