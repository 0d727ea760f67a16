"""Choosing ω for a new device from a few labelled clips, with no training."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..defaults import OMEGAS
from ..errors import InputError
from ..measures.folds import fold_numbers
from ..measures.intervals import mean_interval
from ..runtime.batches import Loader
from ..runtime.calling import Forward
from ..runtime.clips import check_cells, prepare
from ..runtime.collected import Omega
from ..runtime.hardware import Hardware, Precision, measuring
from ..tasks.base import Loss, Metric
from ..tasks.choice import AUTO, TaskOptions
from ..tasks.classes import Classification
from ..wrapper.controls import chosen_domains, get_omega, set_omega
from .settings import checked_values, grid_of

_FOLDS = 10


@dataclass(frozen=True)
class Tuning:
    """`omega` is the choice: `best` if the whole `interval` lies above 0, and `current` otherwise."""

    omega: Omega
    current: Omega
    best: Omega
    """The setting with the lowest log-loss on all the clips."""
    gain: float
    """How much log-loss falls, a clip, when ω is chosen on the other folds."""
    interval: tuple[float, float]
    """The gain's 95% interval, over groups."""
    metric: str
    score_before: float
    score_after: float
    """Cross-validated, like the gain."""
    clips: int
    groups: int

    @property
    def changed(self) -> bool:
        return self.omega != self.current


@measuring
def tune_omega(
    model: nn.Module,
    loader: Loader,
    *,
    domains: Sequence[str] | None = None,
    omegas: Iterable[float] = OMEGAS,
    apply: bool = True,
    target: str = AUTO,
    task: str | None = None,
    multi_label: bool | None = None,
    forward: Forward | None = None,
    loss: Loss | None = None,
    metric: str | Metric | None = None,
    seed: int = 0,
    mixed_precision: Precision | None = None,
    accelerator: Accelerator | None = None,
) -> Tuning:
    """Search a grid of ω on labelled clips, and move the dial only if cross-validation shows a gain.

    Selection is by log-loss, which unlike accuracy tells settings apart on a few clips. The batches need no domain
    entries; a `group` entry keeps related clips in one fold.

    Args:
        domains: The domains to tune; by default all. The others keep their ω.
        omegas: The values to try for each.
        apply: Set the chosen ω on the model.

    The other arguments are those of `fit`.
    """
    current = {domain: float(value) for domain, value in get_omega(model).items()}
    settings = [current, *grid_of(current, chosen_domains(model, domains), checked_values(omegas))]
    options = TaskOptions(target, task, multi_label, loss, metric)
    runner, found, read = prepare(model, loader, (), options, Hardware(accelerator, mixed_precision), forward)
    if found.outputs is None:
        raise InputError("Tuning needs a task head and labelled clips. Without them, choose ω from a sweep.")
    found.check_has_loss()
    fix = "Tune on fewer clips, values or domains."
    check_cells(read.count * len(settings), found.outputs, "The logits of all clips at all settings", fix)
    outputs = runner.collect(loader, settings, (), [found.key])
    known = found.labelled(outputs.columns[found.key])
    if not known.any():
        raise InputError("None of these clips has a label. Tuning needs a few labelled clips of the new device.")
    targets, groups = outputs.columns[found.key][known], outputs.groups()[known]
    if isinstance(found, Classification) and len(targets.unique()) < 2:
        warnings.warn(
            "All these clips have one class, so the best ω is whichever favours that class, at the cost of the others. "
            "Label clips of two classes or more before relying on it.",
            stacklevel=3,
        )
    logits = torch.stack(outputs.logits)[:, known]
    device = runner.hardware.device  # a user's loss may hold tensors there
    losses = torch.stack([found.clip_losses(one.to(device), targets.to(device)) for one in logits]).cpu().double()

    held_out, clips = _cross_validated_choice(losses, groups, seed), torch.arange(len(targets))
    gains = losses[0] - losses[held_out, clips]
    interval = mean_interval(gains, groups)
    best = settings[int(losses.sum(1).argmin())]
    chosen = best if interval[0] > 0 else current
    if apply:
        set_omega(model, chosen)
    before, after = found.score(logits[0], targets), found.score(logits[held_out, clips], targets)
    count = len(groups.unique())
    return Tuning(
        chosen, current, best, gains.mean().item(), interval, found.metric_name, before, after, len(clips), count
    )


def _cross_validated_choice(losses: Tensor, groups: Tensor, seed: int) -> Tensor:
    """For each clip, the setting that is best on the other folds. Ties go to the first, the current one."""
    folds = fold_numbers(groups, _FOLDS, seed)
    return torch.stack([losses[:, folds != fold].sum(1).argmin() for fold in range(_FOLDS)])[folds]
