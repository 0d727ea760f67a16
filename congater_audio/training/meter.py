"""What training reports: running figures, and a line an epoch."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping

import torch
from torch import Tensor

from ..labels import UNKNOWN
from ..measures.scores import mean_recall
from ..tasks import Task

_RECENT_BATCHES = 100
_MOST_LOGITS = 2**24


class Meter:
    """Keeps the latest batches' results on the device, and makes numbers of them only when asked."""

    def __init__(self, task: Task, chance: Mapping[str, float]) -> None:
        self.task, self.chance = task, chance
        self.clear()

    def clear(self) -> None:
        self._values: dict[str, deque[Tensor]] = defaultdict(lambda: deque(maxlen=_RECENT_BATCHES))
        self._outputs: deque[tuple[Tensor, Tensor]] = deque(maxlen=_RECENT_BATCHES)
        self._guesses: dict[str, deque[Tensor]] = defaultdict(lambda: deque(maxlen=_RECENT_BATCHES))

    def add_value(self, name: str, value: Tensor) -> None:
        self._values[name].append(value.detach())

    def add_task(self, logits: Tensor | None, targets: Tensor) -> None:
        assert logits is not None
        self._outputs.append((logits.detach(), targets))
        if len(self._outputs) > 1 and len(self._outputs) * logits.numel() > _MOST_LOGITS:  # thousands of classes
            self._outputs.popleft()

    def add_adversary(self, domain: str, guesses: Tensor, codes: Tensor) -> None:
        self._guesses[domain].append(torch.stack([guesses, codes]))

    def figures(self) -> dict[str, float]:
        figures = {name: torch.stack(tuple(values)).mean().item() for name, values in self._values.items()}
        if self._outputs:
            # Sequence outputs differ in shape between batches; those like the latest are scored.
            shapes = [(logits.shape[1:], targets.shape[1:]) for logits, targets in self._outputs]
            alike = [pair for pair, shape in zip(self._outputs, shapes, strict=True) if shape == shapes[-1]]
            logits, targets = (torch.cat(part).cpu() for part in zip(*alike, strict=True))
            figures[self.task.metric_name] = self.task.score(logits, targets)
        for domain in filter(self._guesses.__contains__, self.chance):
            guesses, codes = torch.cat(tuple(self._guesses[domain]), dim=1).cpu()
            figures[f"adversary[{domain}]"] = mean_recall(guesses[codes != UNKNOWN], codes[codes != UNKNOWN])
            figures[f"chance[{domain}]"] = self.chance[domain]
        return figures


def describe(figures: Mapping[str, float]) -> str:
    parts = []
    for name, value in figures.items():
        if math.isnan(value):  # no recent clip had a label, or a known value
            continue
        if name.startswith("adversary["):
            domain = name.removeprefix("adversary[")[:-1]
            parts.append(f"{domain} adversary {value:.1%} (chance {figures[f'chance[{domain}]']:.1%})")
        elif name.endswith(("accuracy", "precision", "error_rate")):
            parts.append(f"{name.replace('_', ' ')} {value:.1%}")
        elif name != "epoch" and not name.startswith("chance["):
            parts.append(f"{name.replace('_', ' ')} {value:.3f}")
    return "  ".join(parts)
