"""What an adversary knows about a clip's domain before it sees the embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...labels import UNKNOWN
from ...runtime.clips import Clips
from ...tasks.base import LabelTask, Task


class Prior:
    """Equal shares for a domain's values or, if it is `conditional`, those that a clip's label suggests."""

    def __init__(self, task: Task, clips: Clips, device: torch.device, domain: str, *, conditional: bool) -> None:
        # Next to nothing goes to gaps in the values' numbering.
        self.uniform = F.normalize((clips.counts(domain) > 0) + 1e-6, p=1, dim=0).to(device)
        self.by_class = _values_by_class(task, clips, domain).to(device) if conditional else None

    def of(self, scores: Tensor | None, clips: int) -> Tensor:
        """`[clips, values]`, from each clip's class scores."""
        if self.by_class is None or scores is None:
            return self.uniform.expand(clips, -1)
        weighed = scores @ self.by_class + 1e-3 * self.uniform
        return weighed / weighed.sum(1, keepdim=True)


def _values_by_class(task: Task, clips: Clips, domain: str) -> Tensor:
    """How each class's clips divide among the domain's values, when all values weigh the same."""
    assert isinstance(task, LabelTask) and clips.targets is not None and task.outputs is not None
    known, counts = clips.codes[domain] != UNKNOWN, clips.counts(domain)
    scores = task.indicators(task.targets(clips.targets)[known], task.outputs)
    table = torch.zeros(len(counts), task.outputs).index_add_(0, clips.codes[domain][known], scores)
    return F.normalize((table / counts.clamp(min=1)[:, None]).T, p=1, dim=1)
