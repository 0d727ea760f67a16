"""Working out the task from its targets, and refusing what could be read two ways."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from ..alphabet import Alphabet
from ..errors import InputError
from ..labels import UNKNOWN
from .base import TASKS, LabelTask, Loss, Metric, Task
from .transcripts import Transcription
from .unlabelled import NoTask

ClassWeights: TypeAlias = Literal["balanced"] | Sequence[float] | Tensor | None
AUTO = "auto"


@dataclass(frozen=True)
class TaskOptions:
    """What a caller may say about the task. `fit` describes each."""

    target: str | None = AUTO
    kind: str | None = None
    multi_label: bool | None = None
    loss: Loss | None = None
    metric: str | Metric | None = None
    class_weights: ClassWeights = None


def make_task(
    key: str | None, targets: Tensor | None, logits: Tensor | None, options: TaskOptions, alphabet: object = None
) -> Task:
    """From all `targets`, one batch's `logits`, and the model's `alphabet` if it has one."""
    if key is None:
        if options.loss is not None or options.class_weights is not None:
            raise InputError("loss= and class_weights= need targets. Name their key in the batch with target=.")
        return NoTask()
    if isinstance(alphabet, Alphabet) and options.kind is None and options.loss is None:
        return Transcription.of(key, alphabet, options.metric)
    task_class = TASKS[options.kind or _kind(key, targets, logits, options)]
    outputs, device = (None, None) if logits is None else (logits.shape[-1], logits.device)
    task = task_class(key, outputs, *_metric(task_class, options), options.loss, device=device)
    if options.class_weights is None:
        return task
    if options.loss is not None or targets is None or logits is None or not isinstance(task, LabelTask):
        raise InputError("class_weights weigh the built-in losses only. Apply them inside your own loss=.")
    return replace(task, class_weights=_weights(task, task.targets(targets), options.class_weights).to(logits.device))


def _kind(key: str, targets: Tensor | None, logits: Tensor | None, options: TaskOptions) -> str:
    try:
        return _classification_kind(key, targets, logits, options.multi_label)
    except InputError:
        if (options.loss is not None or callable(options.metric)) and options.multi_label is None:
            return "custom"
        raise


def _classification_kind(key: str, targets: Tensor | None, logits: Tensor | None, multi_label: bool | None) -> str:
    own = "For any other task, pass loss= and metric=."
    if targets is None or targets.ndim > 2 or (logits is not None and logits.ndim != 2):
        raise InputError(f"{key!r} must hold one class or one row of tags a clip, for logits [batch, classes]. {own}")
    classes = None if logits is None else logits.shape[1]
    if targets.ndim == 1:
        if multi_label or targets.is_floating_point() or classes == 1:
            raise InputError(
                f"{key!r} must hold whole class numbers for two or more logits, or rows of 0 and 1 shaped "
                f"[batch, tags] with multi_label=True. {own}"
            )
        if classes is not None and (largest := int(targets.max())) >= classes:
            raise InputError(f"{key!r} holds class {largest}, but the model has {classes} outputs, counted from 0.")
        return "single_label"
    if classes not in (None, targets.shape[1]) or not ((targets == UNKNOWN) | (targets >= 0) & (targets <= 1)).all():
        raise InputError(f"The rows of {key!r} must hold a 0 or 1 (or -1, unknown) for each of the logits. {own}")
    rows = targets[(targets >= 0).all(1)].float()
    binary = bool(((rows == 0) | (rows == 1)).all())
    one_hot = binary and bool((rows.sum(1) == 1).all())
    if multi_label is None and (one_hot or not binary or targets.shape[1] == 1):
        raise InputError(
            f"The rows of {key!r} could be one class a clip or independent tags. "
            "Say which, with multi_label=False or multi_label=True."
        )
    if multi_label is False and not one_hot:
        raise InputError(f"With multi_label=False each row of {key!r} must hold exactly one 1. {own}")
    return "single_label" if multi_label is False else "multi_label"


def _metric(task_class: type[Task], options: TaskOptions) -> tuple[str, Metric]:
    metric, fitting = options.metric, task_class.metrics
    if callable(metric):
        name = getattr(metric, "__name__", "")
        return name if name.isidentifier() else "score", metric
    if metric is None and not fitting and options.loss is not None:
        return "task_loss", options.loss
    if (name := metric or next(iter(fitting), "")) not in fitting:
        raise InputError(
            f"The metric {metric!r} does not fit this task. Choose {' or '.join([*fitting, 'a function'])}."
        )
    return name, fitting[name]


def _weights(task: LabelTask, targets: Tensor, given: ClassWeights) -> Tensor:
    if isinstance(given, str):
        if given != "balanced":
            raise InputError(f'class_weights must be "balanced" or one number a class; got {given!r}.')
        return task.balanced_weights(targets)
    weights = torch.as_tensor(given, dtype=torch.float32)
    if weights.shape != (task.outputs,) or not (weights.isfinite() & (weights >= 0)).all():
        raise InputError(f"class_weights must be {task.outputs} numbers, one a class, none negative.")
    return weights
