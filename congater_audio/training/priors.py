"""What an adversary knows about a clip's domain before it sees the embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gating.reversal import UNKNOWN
from .job import Job


class Prior:
    """Equal shares for a domain's values or, if it is `conditional`, those that a clip's label suggests."""

    def __init__(self, job: Job, domain: str, *, conditional: bool) -> None:
        # Next to nothing goes to gaps in the values' numbering.
        self.uniform = F.normalize((job.census.counts(domain) > 0) + 1e-6, p=1, dim=0).to(job.engine.device)
        self.by_class = _values_by_class(job, domain).to(job.engine.device) if conditional else None

    def of(self, scores: Tensor | None, clips: int) -> Tensor:
        """`[clips, values]`, from each clip's class scores."""
        if self.by_class is None or scores is None:
            return self.uniform.expand(clips, -1)
        weighed = scores @ self.by_class + 1e-3 * self.uniform
        return weighed / weighed.sum(1, keepdim=True)


def _values_by_class(job: Job, domain: str) -> Tensor:
    """How each class's clips divide among the domain's values, when all values weigh the same."""
    census = job.census
    assert job.task is not None and census.targets is not None and job.classes is not None
    known, counts = census.codes[domain] != UNKNOWN, census.counts(domain)
    scores = job.task.as_scores(job.task.targets(census.targets)[known], job.classes)
    table = torch.zeros(len(counts), job.classes).index_add_(0, census.codes[domain][known], scores)
    return F.normalize((table / counts.clamp(min=1)[:, None]).T, p=1, dim=1)
