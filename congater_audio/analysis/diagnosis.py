"""What a sweep warns about."""

import torch
from torch import Tensor

from ..training.tasks import Task
from .leakage import choose_protocol
from .probes import linear_probe
from .results import SweepResult

_LEAST_REMOVAL = 0.25
_CLEARLY_ABOVE_CHANCE = 0.1
_MOST_CLIPS = 20_000


def failed_removal(result: SweepResult, domain: str) -> str | None:
    line = result.line(domain)
    if f"leakage[{domain}]" not in line or line[f"omega[{domain}]"].iloc[-1] < 1:
        return None
    leakage, chance = line[f"leakage[{domain}]"], line[f"chance[{domain}]"].iloc[0]
    if leakage.iloc[-1] - chance < _CLEARLY_ABOVE_CHANCE / 2 or result.removed(domain) >= _LEAST_REMOVAL:
        return None
    return (
        f"Removal of {domain} has failed: a probe reads {leakage.iloc[-1]:.1%} at ω = 1, against "
        f"{leakage.iloc[0]:.1%} at ω = 0 and {chance:.1%} by chance. Train for longer, or gate more blocks."
    )


def tie_to_label(task: Task, targets: Tensor, codes: Tensor, domain: str, seed: int) -> str | None:
    """Warn if the label alone gives the domain away: an embedding that keeps the one then keeps the other."""
    if task.kind == "custom":
        return None
    targets = task.targets(targets)
    rows = task.labelled(targets).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))[:_MOST_CLIPS]]
    protocol = choose_protocol(None, codes[rows], None, seed)
    if protocol is None:
        return None
    floor = protocol.leakage(linear_probe, None, task.as_scores(targets[rows], int(targets.max()) + 1), seed)
    noise = 3 * (protocol.chance * (1 - protocol.chance) / len(protocol.scored_rows)) ** 0.5
    if floor - protocol.chance < max(_CLEARLY_ABOVE_CHANCE, noise):
        return None
    return (
        f"{domain} is tied to the label: the label alone predicts it with {floor:.1%} balanced accuracy "
        f"(chance {protocol.chance:.1%}), so leakage below that must cost accuracy. Train with this domain "
        "as conditional to remove only what the label does not explain."
    )
