"""Choosing ω for a new device from a few labelled clips, with no training."""

import math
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
from ..tasks.base import Loss, Metric, Task
from ..tasks.choice import AUTO, TaskOptions
from ..tasks.classes import Classification
from ..tasks.scores import metric_in_words, score_head, score_in_words
from ..wrapper.controls import get_omega, set_omega
from .settings import checked_values, dials_to_turn, grid_of
from .wording import omega_in_words

# A fold costs no pass of the model, and with ten each choice is made on nearly all of the few clips.
_FOLDS = 10


@dataclass(frozen=True)
class Tuning:
    """What `tune_omega` found. Each setting names all of the model's dials."""

    omega: Omega
    """The choice. It is `best` if the gain is clear and the head has learnt something, and else `current`."""
    current: Omega
    best: Omega
    """The setting with the lowest log-loss on all the clips."""
    gain: float
    """How much a clip's log-loss falls when ω is chosen on the other folds."""
    interval: tuple[float, float]
    """The gain's 95% interval, over groups."""
    metric: str
    score_before: float
    """The task's score at `current`."""
    score_after: float
    """The task's score when ω is chosen on the other folds."""
    clips: int
    groups: int
    score_constant: float | None
    """What the best answer that ignores the audio scores, if the task has one."""
    constant_name: str
    """What `summary` calls that answer."""
    learnt_nothing: str | None
    """If neither score is clearly better than a constant answer, the sentences that say so."""
    split: str | None = None
    """The split of a table that the clips came from."""

    @property
    def changed(self) -> bool:
        """Whether the choice differs from the ω that the model had."""
        return self.omega != self.current

    @property
    def summary(self) -> list[str]:
        """The result as lines of text."""
        if self.learnt_nothing:
            return [self.learnt_nothing, f"Keeping {omega_in_words(self.current)}"]
        low, high = self.interval
        choice = f"No evidence for a change. Keeping {omega_in_words(self.current)}"
        if self.changed:
            choice = f"Chosen: {omega_in_words(self.omega)}"
        scores = f"{score_in_words(self.metric, self.score_before)} to {score_in_words(self.metric, self.score_after)}"
        if self.score_constant is not None:
            scores += f", where {self.constant_name} gets {score_in_words(self.metric, self.score_constant)}"
        clips = f"{self.split} clips" if self.split else "clips"
        lines = [
            f"Tuned on {self.clips:,} {clips} in {self.groups:,} groups. Lowest log-loss: {omega_in_words(self.best)}",
            f"Cross-validated gain in log-loss: {self.gain:+z.3f} (95% interval {low:+z.3f} to {high:+z.3f})",
            f"Cross-validated {metric_in_words(self.metric)}: {scores}",
            choice,
        ]
        if self.split == "test":
            lines.append("These clips chose ω, so report results on others.")
        return lines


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
    """Search a grid of ω on labelled clips, and move the dials only if cross-validation shows a gain.

    The setting with the lowest log-loss wins, since accuracy cannot tell settings apart on a few clips.

    Args:
        model: A model with gates and a head.
        loader: Dict batches with labels. They need no domains. A `group` entry keeps related clips in one fold.
        domains: The dials to tune. By default these are all but those that `adapt` added. The others keep their ω.
        omegas: The values to try for each dial.
        apply: Set the chosen ω on the model.

    The other arguments are those of `fit`.
    """
    current = {domain: float(value) for domain, value in get_omega(model).items()}
    settings = [current, *grid_of(current, dials_to_turn(model, domains), checked_values(omegas))]
    hardware = Hardware(accelerator, mixed_precision)
    options = TaskOptions(target, task, multi_label, loss, metric)
    runner, _, clips = prepare(model, loader, (), options, hardware, forward)
    head_task = runner.task
    if head_task.outputs is None:
        raise InputError("Tuning needs a task head and labelled clips. Without them, choose ω from a sweep.")
    head_task.check_has_loss()
    advice = "Tune on fewer clips, values or domains."
    check_cells(clips.count * len(settings), head_task.outputs, "The logits of all clips at all settings", advice)

    outputs = runner.collect(loader, settings, taps=(), columns=[head_task.key])
    labelled = head_task.labelled(outputs.columns[head_task.key])
    targets = outputs.columns[head_task.key][labelled]
    _check_labels(head_task, targets)
    logits = torch.stack(outputs.logits)[:, labelled]
    tuning = _choose(head_task, settings, logits, targets, outputs.groups()[labelled], hardware.device, seed)
    if apply:
        set_omega(model, tuning.omega)
    return tuning


def _check_labels(task: Task, targets: Tensor) -> None:
    if not len(targets):
        raise InputError(
            "None of these clips has a label, and tuning needs a few. For a new recorder without labels, use adapt."
        )
    if isinstance(task, Classification) and len(targets.unique()) < 2:
        warnings.warn(
            "All these clips have one class, so the best ω is whichever favours that class, at the cost of the others. "
            "Label clips of two classes or more before relying on it.",
            stacklevel=5,  # the caller of the public `tune_omega`
        )


def _choose(
    task: Task,
    settings: Sequence[Omega],
    logits: Tensor,
    targets: Tensor,
    groups: Tensor,
    device: torch.device,
    seed: int,
) -> Tuning:
    """Choose among settings, whose first is the current one. `logits` are `[settings, clips, outputs]`."""
    # On the model's device, since a user's loss may hold tensors there.
    by_setting = [task.clip_losses(setting_logits.to(device), targets.to(device)) for setting_logits in logits]
    losses = torch.stack(by_setting).cpu().double()
    best = settings[int(losses.sum(1).argmin())]

    choices = _cross_validated_choices(losses, groups, seed)
    clips = torch.arange(len(targets))
    gains = losses[0] - losses[choices, clips]
    low, high = mean_interval(gains, groups)
    before = score_head(task, logits[0], targets, groups, seed)
    after = score_head(task, logits[choices, clips], targets, groups, seed)

    # A head that guesses gains in log-loss from any ω that makes it less sure.
    learnt_nothing = before.learnt_nothing if after.may_be_luck else None
    is_better = low > 0 and learnt_nothing is None
    return Tuning(
        omega=best if is_better else settings[0],
        current=settings[0],
        best=best,
        gain=gains.mean().item(),
        interval=(low, high),
        metric=task.metric_name,
        score_before=before.value,
        score_after=after.value,
        clips=len(clips),
        groups=len(groups.unique()),
        score_constant=None if math.isnan(before.constant) else before.constant,
        constant_name=task.constant_name,
        learnt_nothing=learnt_nothing,
    )


def _cross_validated_choices(losses: Tensor, groups: Tensor, seed: int) -> Tensor:
    """Return for each clip the setting that is best on the other folds. A tie goes to the first setting."""
    fold_of_clip = fold_numbers(groups, _FOLDS, seed)
    best_by_fold = [losses[:, fold_of_clip != fold].sum(1).argmin() for fold in range(_FOLDS)]
    return torch.stack(best_by_fold)[fold_of_clip]
