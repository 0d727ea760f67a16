"""Ranking an embedding's directions from content to domain, and closing them in that order.

The directions are the generalised eigenvectors of two scatter matrices. *Wanted* is the total scatter, with extra
weight on what the task and the other domains explain. *Unwanted* is the scatter of the domain's means, and of each clip
around its matches. The second finds the domain's directions for values that were never heard, too.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...gates.projection import FADE, ProjectionGate
from ...labels import UNKNOWN
from ...tasks.base import LabelTask, Task
from ...whitening import whitening
from .matching import Matcher
from .sample import TASK, Sample

_ROUNDS = 2
_FACT_WEIGHT = 10.0
_CLIPS_FOR_A_MEAN = 8  # with fewer, the means differ by chance, and closing them would close content
_OPEN_RATIO = 3.0
_LEAST_OPEN_SHARE = 1 / 24
_FRAMES_OPEN_SHARE = 1 / 6
_SCORE_SLACK, _LOSS_SLACK = 0.005, 0.05
_MEANS_CLOSED_AT = 0.25
_SHARED_FROM, _ROUNDING = 0.5, 1e-3


def fit_projection(
    sample: Sample, task: Task, domain: str, *, conditional: bool, open_channels: int | None
) -> tuple[ProjectionGate, Matcher]:
    mean, codes = sample.embeddings.mean(0), sample.facts[domain]
    x, values = sample.embeddings - mean, len(codes[codes != UNKNOWN].unique())
    total = scatter(x) + 1e-4 * _evened(scatter(x))
    if sample.frame_scatter is not None:  # what is said lies in how frames vary within a clip, which its mean hides
        total = total + sample.frame_scatter
    others = [scatter(_explained(x, fact)) for name, fact in sample.facts.items() if name != domain]
    wanted = total + _FACT_WEIGHT * sum(others)
    rest = x - _explained(x, sample.facts[TASK]) if conditional else x
    known = min(_FACT_WEIGHT, len(x) / max(values, 1) / _CLIPS_FOR_A_MEAN) * scatter(_explained(rest, codes))
    if domain in sample.twins:
        known += scatter(sample.embeddings - sample.twins[domain]) / 2

    read = _ranked(wanted, known + _evened(total))
    for _ in range(_ROUNDS):
        points = F.normalize(x @ read.T, dim=1).float()
        matcher = Matcher(domain, mean.float(), read.T.float(), points, sample.facts, conditional)
        apart = scatter(x - F.embedding_bag(matcher(sample.embeddings, sample.facts), x))
        read = _ranked(wanted, known + apart + _evened(apart + 1e-6 * total))
    ratios = (read @ wanted * read).sum(1) / (read @ (known + apart) * read).sum(1).clamp(min=1e-30)

    # Gram-Schmidt in order: whichever leading directions are open, `write` is then their least-squares way back.
    read = torch.linalg.solve_triangular(torch.linalg.cholesky(read @ total @ read.T), read, upper=False)
    gate = ProjectionGate(len(mean))
    closes_at = _closing_points(len(mean), open_channels or _usual_count(ratios, x @ read.T, sample, task), values)
    gate.load_state_dict({"mean": mean, "read": read, "write": total @ read.T, "closes_at": closes_at})
    return gate, matcher


def chain(gates: Sequence[ProjectionGate]) -> None:
    """Make gates that act one after another close, together, what each closes alone.

    Each gate leaves the other domains' directions open. Rebuilt by least squares, these would reach a later gate's open
    directions faintly, and pass it. So what a gate does not share with later ones is written where they read nothing.
    """
    for position in reversed(range(len(gates) - 1)):
        gate, count = gates[position], gates[position].open_channels
        read, write = gate.read.double(), gate.write.double()
        later = write  # the columns of the later gates' product, in this gate's whitened coordinates
        for other in gates[position + 1 :]:
            reading = other.read.double()[: other.open_channels] @ later
            later = other.write.double()[:, : other.open_channels] @ reading
        _, sizes, rows = torch.linalg.svd(reading, full_matrices=False)
        rows = rows[sizes > _ROUNDING]
        shares, axes = torch.linalg.eigh(rows[:, :count].T @ rows[:, :count])
        own = axes[:, shares < _SHARED_FROM]
        passing = rows.T @ rows[:, :count] @ own / (1 - shares[shares < _SHARED_FROM])
        change = torch.eye(len(write), dtype=write.dtype)
        change[count:, :count] = -passing[count:] @ own.T
        gate.load_state_dict(gate.state_dict() | {"write": write @ change, "read": torch.linalg.solve(change, read)})


def scatter(x: Tensor) -> Tensor:
    return x.T @ x / len(x)


def _evened(matrix: Tensor) -> Tensor:
    """As much scatter, spread over all directions. Adding it steadies what few clips cannot settle."""
    return (matrix.diag().mean() + 1e-30) * torch.eye(len(matrix), dtype=matrix.dtype)


def _explained(x: Tensor, fact: Tensor) -> Tensor:
    """The least-squares prediction of centred `x` from a fact: for codes, each group's mean."""
    if fact.ndim == 2:
        columns = fact.double() - fact.double().mean(0)
        columns = columns @ whitening(columns.T @ columns, cutoff=1e-8)
        return columns @ (columns.T @ x)
    known = (fact != UNKNOWN)[:, None]
    _, group, counts = fact.unique(return_inverse=True, return_counts=True)
    means = x.new_zeros(len(counts), x.shape[1]).index_add_(0, group, x) / counts[:, None]
    return (means[group] - (x * known).sum(0) / known.sum().clamp(min=1)) * known


def _ranked(wanted: Tensor, unwanted: Tensor) -> Tensor:
    """As rows, the largest ratio first."""
    whiten = whitening(unwanted)
    return (whiten @ torch.linalg.eigh(whiten.T @ wanted @ whiten).eigenvectors).T.flip(0)


def _usual_count(ratios: Tensor, coordinates: Tensor, sample: Sample, task: Task) -> int:
    """The directions that are clearly content, and then more while the task needs them, up to half of all."""
    width = len(ratios)
    if sample.frame_scatter is not None:  # nearly every direction then has a high ratio
        return max(math.ceil(_FRAMES_OPEN_SHARE * width), 2)
    count = max(int((ratios > _OPEN_RATIO).cumprod(0).sum()), math.ceil(_LEAST_OPEN_SHARE * width), 2)
    if sample.logits is None or sample.targets is None:
        return count
    logits, targets = sample.logits, sample.targets
    slopes = coordinates.T @ logits.double() / len(logits)

    def quality(count: int) -> float:
        """Of a linear stand-in for the head, which need not be a module that could be called."""
        outputs = logits.mean(0) + (coordinates[:, :count] @ slopes[:count]).float()
        if isinstance(task, LabelTask):
            return float(
                next(iter(task.metrics.values()))(outputs[task.labelled(targets)], targets[task.labelled(targets)])
            )
        return -float(task.loss(outputs.to(task.device), targets.to(task.device)))

    slack = _SCORE_SLACK if isinstance(task, LabelTask) else _LOSS_SLACK * (quality(width) - quality(0))
    enough, most = quality(width) - slack, min(width // 2, count + 2 * logits.shape[1])
    while count < most and quality(count) < enough:
        count = min(math.ceil(1.1 * count), most)
    return count


def _closing_points(width: int, open_count: int, values: int) -> Tensor:
    """The directions that tell the values' means apart close first; then the open ones shrink by a steady factor."""
    rank, open_count = torch.arange(width, dtype=torch.float64), min(open_count, width)
    knee = max(width - (values - 1), (width + open_count) / 2)
    early = _MEANS_CLOSED_AT * (width - rank) / max(width - knee, 1)
    late = 1 - (1 - _MEANS_CLOSED_AT) * (rank / open_count).log() / max(math.log(knee / open_count), 1e-9)
    return torch.where(rank < open_count, 1 + 2 * FADE, torch.where(rank < knee, late, early))
