"""Trying a compensating gate on clips that its fit did not see, through the model's own head."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..gates.shrinkage import ShrinkageGate
from ..runtime.collected import Collected
from ..runtime.runner import Runner, training_mode
from ..tasks.base import LabelTask, Task
from ..tasks.numbers import Regression
from ..wrapper.controls import controller_of
from .base import place_of

FEWEST_HELD_OUT = 5
_FOLDS = 4
_STRENGTHS = (0.0, 1.0, 0.75, 0.5, 0.25)  # the first wins a tie, so a gate that gains nothing does nothing


def labelled_rows(runner: Runner, collected: Collected) -> tuple[Tensor, Tensor] | None:
    """Which clips are labelled and their labels as numbers `[clips, labels]`, if a head behind a gate predicts them."""
    task, targets = runner.task, collected.columns.get(runner.task.key)
    if targets is None or not collected.logits or not isinstance(task, LabelTask | Regression):
        return None
    labels = task.indicators(targets, collected.logits[0].shape[1]) if isinstance(task, LabelTask) else targets
    rows = (task.labelled(targets) & labels.isfinite().all(1)).nonzero()[:, 0]
    if not len(rows) or controller_of(runner.model).head_path is None or place_of(runner, False) != "embedding":
        return None
    return rows, labels[rows].double()


@torch.no_grad()
def head_score(runner: Runner, x: Tensor, targets: Tensor) -> float:
    """The task's score for these embeddings, with no gate between them and the head."""
    controller = controller_of(runner.model)
    head = controller.model.get_submodule(controller.head_path or "")
    with controller.dial.use(dict.fromkeys(controller.domains, 0.0)), training_mode(head, False):
        logits = head(x.to(next(head.parameters()).dtype).to(runner.hardware.device))
    return runner.task.score(logits.cpu().float(), targets)


def folds_of(groups: Tensor, labels: Tensor | None) -> Tensor:
    """Each clip's fold. Whole groups are dealt out class by class, so that a class's clips lie in several."""
    names, group = groups.unique(return_inverse=True)
    classes = torch.zeros_like(names)
    if labels is not None:
        classes.scatter_reduce_(0, group, labels.argmax(1), "amax")
    return (classes.argsort(stable=True).argsort() % _FOLDS)[group]


def cross_validated(
    solve: Callable[[Tensor], Sequence[ShrinkageGate]],
    x: Tensor,
    folds: Tensor,
    merit: Callable[[Tensor], float],
) -> tuple[ShrinkageGate, float, Tensor]:
    """The best candidate at its best strength, that strength, and `x` `[..., clips, dim]` as its folds' gates leave it.

    `solve` gives the candidates for a mask of clips.
    """
    candidates, x = solve(torch.ones_like(folds, dtype=torch.bool)), x.float()
    shifts = x.new_zeros(len(candidates), *x.shape)
    for held in (folds == fold for fold in folds.unique()):
        for shift, gate in zip(shifts, solve(~held), strict=True):
            shift[..., held, :] = gate(x[..., held, :], torch.ones(())) - x[..., held, :]
    settings = [(strength, number) for strength in _STRENGTHS for number in range(len(candidates))]
    strength, number = max(settings, key=lambda setting: merit(x + setting[0] * shifts[setting[1]]))
    best = candidates[number]
    return best.of(best.mean, strength * best.matrix, strength * best.offset), strength, x + strength * shifts[number]


def change(task: Task, before: float, after: float) -> str:
    spec = ".1%" if isinstance(task, LabelTask) and task.metric_name in task.metrics else ".3f"
    return f"the {task.metric_name.replace('_', ' ')} from {before:{spec}} to {after:{spec}}"
