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
from .classes import Classification
from .numbers import Regression
from .tags import Tagging
from .transcripts import Transcription
from .unlabelled import NoTask

ClassWeights: TypeAlias = Literal["balanced"] | Sequence[float] | Tensor | None
AUTO = "auto"
READOUTS = {task.kind: task for task in (Classification, Tagging, Regression, Transcription, NoTask)}


@dataclass(frozen=True)
class TaskOptions:
    """What a caller may say about the task. `fit` describes each."""

    target: str | None = AUTO
    kind: str | None = None
    multi_label: bool | None = None
    loss: Loss | None = None
    metric: str | Metric | None = None
    class_weights: ClassWeights = None


def readout_of(labels: Sequence[str], *, multi_label: bool, regression: bool, alphabet: Alphabet | None) -> Task:
    """The task that a classifier's options stand for."""
    if alphabet is not None:
        return Transcription(outputs=len(alphabet.symbols), alphabet=alphabet)
    if not labels:
        return NoTask()
    return (Regression if regression else Tagging if multi_label else Classification)(outputs=len(labels))


def make_task(
    key: str | None, targets: Tensor | None, logits: Tensor | None, options: TaskOptions, readout: object = None
) -> Task:
    """From all `targets`, one batch's `logits`, and the model's `readout` where targets could not tell its task."""
    if key is None:
        if options.loss is not None or options.class_weights is not None:
            raise InputError("loss= and class_weights= need targets. Name their key in the batch with target=.")
        return NoTask()
    outputs, device = (None, None) if logits is None else (logits.shape[-1], logits.device)
    if isinstance(readout, Transcription | Regression) and options.kind is None and options.loss is None:
        task: Task = readout
    else:
        kind = options.kind or _kind(key, targets, logits, options)
        task = TASKS[kind](key, outputs, custom_loss=options.loss, device=device)
    task = task.for_targets(key, targets, options.metric)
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
    own = 'For numbers pass task="regression", and for any other task loss= and metric=.'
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


def _weights(task: LabelTask, targets: Tensor, given: ClassWeights) -> Tensor:
    if isinstance(given, str):
        if given != "balanced":
            raise InputError(f'class_weights must be "balanced" or one number a class; got {given!r}.')
        return task.balanced_weights(targets)
    weights = torch.as_tensor(given, dtype=torch.float32)
    if weights.shape != (task.outputs,) or not (weights.isfinite() & (weights >= 0)).all():
        raise InputError(f"class_weights must be {task.outputs} numbers, one a class, none negative.")
    return weights
