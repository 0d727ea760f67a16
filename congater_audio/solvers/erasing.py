"""From embeddings and their columns to one projection gate for each domain."""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..gates.projection import FADE, ProjectionGate
from ..labels import UNKNOWN
from .chaining import chain
from .scatter import explained, isotropic, ranked, scatter

SAMPLE = 4096


def erase(
    embeddings: Tensor,
    domains: Mapping[str, Tensor],
    *,
    label: Tensor | None = None,
    keep: Sequence[Tensor] = (),
    groups: Tensor | None = None,
    conditional: Collection[str] = (),
    open_channels: int | None = None,
) -> dict[str, ProjectionGate]:
    """The gates, in the order in which they act."""
    rows = torch.randperm(len(embeddings), generator=torch.Generator().manual_seed(0))[:SAMPLE].sort().values
    x, gates = embeddings[rows].cpu().double(), {}
    mean = x.mean(0)
    x = x - mean
    total = scatter(x) + 1e-4 * isotropic(scatter(x))
    for name, codes in domains.items():
        codes = codes[rows]
        kept = [column[rows] for column in (label, *keep) if column is not None]
        others = [column[rows] for other, column in domains.items() if other != name]
        values = len(codes[codes != UNKNOWN].unique())
        wanted = total + 10 * sum(scatter(explained(x, column)) for column in kept + others)
        rest = x - explained(x, kept[0]) if name in conditional else x
        known = min(10, len(x) / max(values, 1) / 8) * scatter(explained(rest, codes))
        read = ranked(wanted, known + isotropic(total))
        for _ in range(2):
            points = F.normalize(x @ read.T, dim=1).float()
            likeness = points @ points.T
            for weight, columns in ((2, kept), (0.5, others), (-100, [codes])):
                for column in columns:
                    if column.ndim == 1:
                        likeness += weight * ((column[:, None] == column) & (column != UNKNOWN))
            apart = scatter(x - F.embedding_bag(likeness.topk(min(20, 1 + len(x) // 64)).indices, x))
            read = ranked(wanted, known + apart + isotropic(apart + 1e-6 * total))
        ratios = (read @ wanted * read).sum(1) / (read @ (known + apart) * read).sum(1).clamp(min=1e-30)
        read = torch.linalg.solve_triangular(torch.linalg.cholesky(read @ total @ read.T), read, upper=False)
        count = open_channels or max(int((ratios > 3).cumprod(0).sum()), math.ceil(len(mean) / 24), 2)
        gates[name] = ProjectionGate(len(mean))
        closes_at = _closing_points(len(mean), count, values)
        gates[name].load_state_dict({"mean": mean, "read": read, "write": total @ read.T, "closes_at": closes_at})
    gates = dict(sorted(gates.items(), key=lambda item: item[1].open_channels))
    chain(list(gates.values()))
    return gates


_MEANS_CLOSED_AT = 0.25


def _closing_points(width: int, open_count: int, values: int) -> Tensor:
    """The directions that tell the values' means apart close first; then the open ones shrink by a steady factor."""
    rank, open_count = torch.arange(width, dtype=torch.float64), min(open_count, width)
    knee = max(width - (values - 1), (width + open_count) / 2)
    early = _MEANS_CLOSED_AT * (width - rank) / max(width - knee, 1)
    late = 1 - (1 - _MEANS_CLOSED_AT) * (rank / open_count).log() / max(math.log(knee / open_count), 1e-9)
    return torch.where(rank < open_count, 1 + 2 * FADE, torch.where(rank < knee, late, early))
