"""Working out the task from its targets, and refusing targets that could be read in two ways."""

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
"""As `target`, it asks for the targets to be found under one of their usual keys."""
READOUTS = {task.kind: task for task in (Classification, Tagging, Regression, Transcription, NoTask)}
"""The tasks that a stored run can have, by their kind."""

_OTHER_TASKS = 'For numbers pass task="regression", and for any other task loss= and metric=.'


@dataclass(frozen=True)
class TaskOptions:
    """What a caller may say about the task. `fit` describes each option."""

    target: str | None = AUTO
    kind: str | None = None
    multi_label: bool | None = None
    loss: Loss | None = None
    metric: str | Metric | None = None
    class_weights: ClassWeights = None


def readout_of(labels: Sequence[str], *, multi_label: bool, regression: bool, alphabet: Alphabet | None) -> Task:
    """Return the task that a classifier's options stand for."""
    if alphabet is not None:
        return Transcription(outputs=len(alphabet.symbols), alphabet=alphabet)
    if not labels:
        return NoTask()
    if regression:
        return Regression(outputs=len(labels))
    if multi_label:
        return Tagging(outputs=len(labels))
    return Classification(outputs=len(labels))


def make_task(
    key: str | None, targets: Tensor | None, logits: Tensor | None, options: TaskOptions, readout: object = None
) -> Task:
    """Work out the task of a model and its clips.

    Args:
        key: The key of the targets in a batch, or None if there are none.
        targets: The targets of all clips, or None if their shape differs between batches.
        logits: The logits of one batch, or None for a model without a head.
        options: What the caller said about the task.
        readout: The task that the model says it has. Targets alone cannot tell numbers or transcripts.
    """
    if key is None:
        if options.loss is not None or options.class_weights is not None:
            raise InputError("loss= and class_weights= need targets. Name their key in the batch with target=.")
        return NoTask()

    task: Task
    if isinstance(readout, Transcription | Regression) and options.kind is None and options.loss is None:
        task = readout
    else:
        kind = options.kind or _kind_of(key, targets, logits, options)
        task = TASKS[kind](key, custom_loss=options.loss)
        if logits is not None:
            task = replace(task, outputs=logits.shape[-1], device=logits.device)
    task = task.for_targets(key, targets, options.metric)

    if options.class_weights is None:
        return task
    if options.loss is not None or targets is None or logits is None or not isinstance(task, LabelTask):
        raise InputError("class_weights weigh the built-in losses only. Apply them inside your own loss=.")
    weights = _class_weights(task, task.targets(targets), options.class_weights)
    return replace(task, class_weights=weights.to(logits.device))


def _kind_of(key: str, targets: Tensor | None, logits: Tensor | None, options: TaskOptions) -> str:
    try:
        return _classes_or_tags(key, targets, logits, options.multi_label)
    except InputError:
        has_own_function = options.loss is not None or callable(options.metric)
        if has_own_function and options.multi_label is None:
            return "custom"
        raise


def _classes_or_tags(key: str, targets: Tensor | None, logits: Tensor | None, multi_label: bool | None) -> str:
    if targets is None or targets.ndim > 2 or (logits is not None and logits.ndim != 2):
        raise InputError(
            f"{key!r} must hold one class or one row of tags a clip, for logits [batch, classes]. {_OTHER_TASKS}"
        )
    outputs = None if logits is None else logits.shape[1]
    if targets.ndim == 2:
        return _kind_of_rows(key, targets, outputs, multi_label)
    if multi_label or targets.is_floating_point() or outputs == 1:
        raise InputError(
            f"{key!r} must hold whole class numbers for two or more logits, or rows of 0 and 1 shaped "
            f"[batch, tags] with multi_label=True. {_OTHER_TASKS}"
        )
    highest_class = int(targets.max())
    if outputs is not None and highest_class >= outputs:
        raise InputError(f"{key!r} holds class {highest_class}, but the model has {outputs} outputs, counted from 0.")
    return Classification.kind


def _kind_of_rows(key: str, targets: Tensor, outputs: int | None, multi_label: bool | None) -> str:
    """Tell one-hot classes from tags."""
    is_valid = (targets == UNKNOWN) | ((targets >= 0) & (targets <= 1))
    if outputs not in (None, targets.shape[1]) or not is_valid.all():
        raise InputError(
            f"The rows of {key!r} must hold a 0 or 1 (or -1, unknown) for each of the logits. {_OTHER_TASKS}"
        )
    known_rows = targets[(targets >= 0).all(1)].float()
    is_binary = bool(((known_rows == 0) | (known_rows == 1)).all())
    is_one_hot = is_binary and bool((known_rows.sum(1) == 1).all())
    is_ambiguous = is_one_hot or not is_binary or targets.shape[1] == 1
    if multi_label is None and is_ambiguous:
        raise InputError(
            f"The rows of {key!r} could be one class a clip or independent tags. "
            "Say which, with multi_label=False or multi_label=True."
        )
    if multi_label is not False:
        return Tagging.kind
    if not is_one_hot:
        raise InputError(f"With multi_label=False each row of {key!r} must hold exactly one 1. {_OTHER_TASKS}")
    return Classification.kind


def _class_weights(task: LabelTask, targets: Tensor, given: ClassWeights) -> Tensor:
    if isinstance(given, str):
        if given != "balanced":
            raise InputError(f'class_weights must be "balanced" or one number a class; got {given!r}.')
        return task.balanced_weights(targets)
    weights = torch.as_tensor(given, dtype=torch.float32)
    is_valid = weights.isfinite() & (weights >= 0)
    if weights.shape != (task.outputs,) or not is_valid.all():
        raise InputError(f"class_weights must be {task.outputs} numbers, one a class, none negative.")
    return weights
