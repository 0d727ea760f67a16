"""`fit` trains gates, and `fit_task` teaches a model its task first."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import nn

from ..errors import InputError
from ..files import StrPath
from ..gating.controls import controller_of, gate_parameters, is_wrapped
from ..gating.layer import check_domains, check_known
from . import paper, robust
from .batches import AUTO, Forward, Loader
from .census import check_cells
from .engine import Engine, Precision, random_state_kept
from .job import Job, chosen_domains, inspect_job
from .loop import History, Plan, Transform, train
from .tasks import ClassWeights, Loss, Metric
from .teaching import TaskObjective

Mode = Literal["frozen", "joint"]
ObjectiveName = Literal["robust", "paper"]

_CLIPS_FOR_A_TASK = 72_000
_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 100
MAX_TAGS = 20_000


def fit(
    model: nn.Module,
    loader: Loader,
    *,
    mode: Mode = "frozen",
    objective: ObjectiveName | None = None,
    domains: Sequence[str] | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    backbone_lr: float = paper.BACKBONE_RATE,
    strength: float = 1.0,
    augment: Mapping[str, robust.Augmentation] | None = None,
    conditional: Collection[str] = (),
    open_channels: int | None = None,
    target: str | None = AUTO,
    multi_label: bool | None = None,
    class_weights: ClassWeights = None,
    forward: Forward | None = None,
    loss: Loss | None = None,
    metric: str | Metric | None = None,
    transform: Transform | None = None,
    checkpoint: StrPath | None = None,
    seed: int | None = None,
    mixed_precision: Precision | None = None,
    compile: bool = False,
    accelerator: Accelerator | None = None,
    progress: bool = True,
) -> History:
    """Train a wrapped model's gates, and return each epoch's figures. The model moves to the GPU if there is one.

    Args:
        loader: Dict batches with the model's inputs under its argument names, the target, and a whole number for each
            domain. -1 marks an unknown domain value or a missing label.
        mode: "frozen" trains only gates, so ω = 0 stays the model bit for bit. "joint" is the paper's three steps,
            which train the backbone and the head too.
        objective: "robust", the default when frozen, or the "paper"'s.
        domains: The domains whose gates learn; by default all.
        epochs: By default enough for a fixed number of clips, or the paper's 25.
        lr: The gates' peak rate. `backbone_lr` is that of the joint task step.
        strength: Scales the push for removal against the task; for the paper's objective, the reversal's strength.
        augment: By domain, a function that changes the model's main input. Only that domain's gates see it.
        conditional: Domains that are tied to the label. Only what the label does not explain is removed.
        open_channels: How many channels an untrained last gate leaves open at ω = 1. Fewer remove more, and keep less
            besides the task. By default two a class, a sixteenth without a task, and all for tags.
        target: The target's key; by default `label`, `labels`, `target` or `targets`. With None, or for a model
            without a head, the gates keep the embedding near its value at ω = 0 instead.
        multi_label: Whether rows of targets are tags. Needed only when they could also be one-hot classes.
        class_weights: "balanced", or one number a class.
        forward: `forward(model, batch)` gives `(logits, embedding)`, for a model with an unusual interface.
        loss: `loss(logits, targets)` replaces cross-entropy.
        metric: "accuracy", "balanced_accuracy", "mean_average_precision" or `metric(logits, targets)`.
        transform: Changes each batch once, on the device, before any step sees it.
        checkpoint: A folder for the state after each epoch. A training found there is resumed.
        seed: Fixes the order of clips and all other randomness; by default drawn from torch's generator.
        mixed_precision: "no", "bf16" or "fp16"; by default accelerate's setting.
        compile: Run the model through `torch.compile`.
        accelerator: Your own, for instance with trackers, which then get each epoch's figures.
    """
    trained = chosen_domains(model, domains)
    follows_paper = check_method(mode, objective, conditional=conditional, augment=augment or (), trained=trained)
    check_narrowing(open_channels, follows_paper=follows_paper)
    if lr is None:
        lr = paper.GATE_RATE if follows_paper else robust.GATE_RATE
    check_numbers(epochs, lr=lr, backbone_lr=backbone_lr, strength=strength)
    engine = Engine(accelerator, mixed_precision)
    options: dict[str, Any] = {
        "multi_label": multi_label,
        "loss": loss,
        "metric": metric,
        "class_weights": class_weights,
    }
    job = inspect_job(model, loader, engine, trained, target=target, forward=forward, transform=transform, **options)
    for domain in trained:
        if len(job.census.values_seen(domain)) < 2:
            raise InputError(
                f"The clips have fewer than two known values of {domain!r}, so there is nothing to remove."
            )
    if follows_paper and (job.task is None or job.classes is None):
        raise InputError("The paper's objective needs a task head and labels. Use the default objective without them.")
    if job.task is not None and job.classes is not None:
        job.task.check_has_loss()
        if not follows_paper:
            values = [len(job.census.counts(domain)) for domain in conditional]
            check_robust_size(job.census.clips, job.classes, values, tags=job.task.kind == "multi_label")

    given_seed, seed = seed, _agreed_seed(seed, engine)
    with random_state_kept():
        torch.manual_seed(seed)
        method = (
            paper.PaperObjective(job, trained, joint=mode == "joint", lr=lr, backbone_lr=backbone_lr, strength=strength)
            if follows_paper
            else robust.RobustObjective(
                job,
                trained,
                lr=lr,
                strength=strength,
                augment=augment or {},
                conditional=conditional,
                open_channels=open_channels,
            )
        )
    if epochs is None:
        epochs = (
            paper.EPOCHS if follows_paper else _epochs_for(robust.CLIPS_A_TURN * len(robust.turns_of(trained)), job)
        )
    settings: dict[str, Any] = {
        "mode": mode,
        "objective": follows_paper,
        "lr": lr,
        "backbone_lr": backbone_lr,
        "strength": strength,
    }
    settings |= {
        "seed": given_seed,
        "augment": sorted(augment or ()),
        "conditional": sorted(conditional),
        "open_channels": open_channels,
        **_task_settings(job),
        "clips": job.census.clips,
    }
    history = train(
        model, method, loader, engine, Plan(epochs, seed, settings, transform, checkpoint, compile, progress)
    )
    controller_of(model).needs_no_warning.update(trained)
    return history


def fit_task(
    model: nn.Module,
    loader: Loader,
    *,
    epochs: int | None = None,
    lr: float = 1e-3,
    target: str = AUTO,
    multi_label: bool | None = None,
    class_weights: ClassWeights = None,
    forward: Forward | None = None,
    loss: Loss | None = None,
    metric: str | Metric | None = None,
    transform: Transform | None = None,
    checkpoint: StrPath | None = None,
    seed: int | None = None,
    mixed_precision: Precision | None = None,
    compile: bool = False,
    accelerator: Accelerator | None = None,
    progress: bool = True,
) -> History:
    """Train every weight that has `requires_grad`, gates aside, on the task alone at ω = 0.

    The default rate suits a new head or a small model from scratch. The arguments are those of `fit`.
    """
    check_numbers(epochs, lr=lr)
    gates = set(gate_parameters(model)) if is_wrapped(model) else set()
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight not in gates]
    if not weights:
        raise InputError("Every weight is frozen. Call requires_grad_(True) on the head, or on the whole model.")
    engine = Engine(accelerator, mixed_precision)
    options: dict[str, Any] = {
        "multi_label": multi_label,
        "loss": loss,
        "metric": metric,
        "class_weights": class_weights,
    }
    job = inspect_job(model, loader, engine, (), target=target, forward=forward, transform=transform, **options)
    if job.task is None or job.classes is None:
        raise InputError("Teaching a task needs a model with a head, and labels in the batches.")
    job.task.check_has_loss()
    epochs = epochs or _epochs_for(_CLIPS_FOR_A_TASK, job)
    settings = {"seed": seed, "lr": lr, "clips": job.census.clips, **_task_settings(job)}
    plan = Plan(epochs, _agreed_seed(seed, engine), settings, transform, checkpoint, compile, progress)
    return train(model, TaskObjective(job, weights, lr=lr), loader, engine, plan)


def check_method(
    mode: str, objective: str | None, *, conditional: Collection[str], augment: Collection[str], trained: Sequence[str]
) -> bool:
    """Refuse options that do not go together, and say whether the objective is the paper's."""
    if mode not in ("frozen", "joint") or objective not in (None, "robust", "paper"):
        raise InputError(
            f'mode is "frozen" or "joint", and objective "robust" or "paper"; got {mode!r}, {objective!r}.'
        )
    if mode == "joint" and objective == "robust":
        raise InputError("Joint training is the paper's. Fine-tune the model first to train robust gates on it.")
    if callable(augment):
        raise InputError('Say whose gates see the augmentation, as in augment={"device": RandomEqualizer(16000)}.')
    for named in (conditional, augment):
        for domain in check_domains(named) if named else ():
            check_known(domain, tuple(trained))
    follows_paper = mode == "joint" or objective == "paper"
    if follows_paper and (conditional or augment):
        raise InputError("Conditional adversaries and augmentation by domain belong to the robust objective only.")
    return follows_paper


def check_narrowing(open_channels: int | None, *, follows_paper: bool) -> None:
    if open_channels is not None and not (isinstance(open_channels, int) and open_channels >= 2):
        raise InputError(f"open_channels must be a whole number from 2; got {open_channels!r}.")
    if open_channels is not None and follows_paper:
        raise InputError("Only the robust objective shuts channels. Leave out open_channels with the paper's.")


def check_robust_size(clips: int, classes: int, conditional_values: Sequence[int], *, tags: bool) -> None:
    """The robust objective keeps scores for every tag, and a table of classes by a conditional domain's values."""
    if tags and classes > MAX_TAGS:
        raise InputError(f"There are {classes:,} tags, above the limit of {MAX_TAGS:,}. Leave out the rarest.")
    for values in conditional_values:
        fix = "Use fewer clips or classes, or no conditional domain."
        check_cells(max(clips, values), classes, "A conditional adversary's priors", fix)


def check_numbers(epochs: int | None, **numbers: float) -> None:
    if epochs is not None and not (isinstance(epochs, int) and epochs >= 1):
        raise InputError(f"epochs must be a whole number from 1; got {epochs!r}.")
    for name, value in numbers.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be a finite number, 0 or more; got {value}.")


def _task_settings(job: Job) -> dict[str, Any]:
    """What can be told of the task when resuming; a function of the user's has no identity across programs."""
    if job.task is None:
        return {"target": None}
    weights = None if job.task.class_weights is None else job.task.class_weights.tolist()
    return {"target": [job.task.key, job.task.kind], "class_weights": weights, "loss": job.task.custom_loss is None}


def _epochs_for(clips: int, job: Job) -> int:
    return min(max(math.ceil(clips / job.census.clips), _FEWEST_EPOCHS), _MOST_EPOCHS)


def _agreed_seed(seed: int | None, engine: Engine) -> int:
    return engine.from_all(int(torch.randint(2**31 - 1, ())) if seed is None else seed)[0]
