"""`fit` fits gates by a method of choice, and `fit_task` trains a model on its task first."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import nn

from ..defaults import MODE
from ..errors import InputError
from ..files import StrPath
from ..gates.checks import check_domains
from ..runtime.batches import Loader, Transform
from ..runtime.clips import Clips
from ..runtime.hardware import Hardware, Precision, random_state_kept
from ..runtime.runner import Forward, prepare
from ..tasks.base import Loss, Metric, Task
from ..tasks.choice import AUTO, ClassWeights, TaskOptions
from ..training.loop import History, LoopOptions, epochs_for, train
from ..training.task_training import TASK_CLIPS, TASK_RATE, TaskObjective
from ..wrapper.controls import chosen_domains, controller_of, gate_parameters, is_wrapped
from .base import METHODS, Method, check_numbers
from .linear.sample import Augmentation
from .paper import PaperMethod
from .robust.method import RobustMethod


def fit(
    model: nn.Module,
    loader: Loader,
    *,
    mode: Literal["frozen", "joint"] = MODE,
    objective: str | None = None,
    domains: Sequence[str] | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    backbone_lr: float | None = None,
    strength: float | None = None,
    augment: Mapping[str, Augmentation] | None = None,
    conditional: Collection[str] = (),
    open_channels: int | None = None,
    target: str | None = AUTO,
    task: str | None = None,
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
    **settings: Any,
) -> History:
    """Train a wrapped model's gates, and return each epoch's figures. The model moves to the GPU if there is one.

    Args:
        loader: Dict batches with the model's inputs under its argument names, the target, and a whole number for each
            domain. -1 marks an unknown domain value or a missing label.
        mode: "frozen" trains only gates, so ω = 0 stays the model bit for bit. "joint" is the paper's three steps,
            which train the backbone and the head too.
        objective: "robust", the default when frozen, fits a gate at the embedding and trains the block gates below it.
            "linear" fits only the first, with no gradients and no epochs. "paper" is the paper's.
        domains: The domains whose gates learn; by default all.
        epochs: By default enough for a fixed number of clips, or the paper's 25.
        lr: The block gates' peak rate. `backbone_lr` is that of the joint task step.
        strength: The weight of removal against the task, 1 by default.
        augment: By domain, a function that changes the model's main input as another value of the domain would. A
            domain with only one value needs it, and gets a dial that compensates instead of erasing.
        conditional: Domains that are tied to the label. Only what the label does not explain is removed.
        open_channels: How many directions of the embedding stay open at ω = 1. Fewer remove more, and keep less. By
            default, those that are clearly content, and as many more as the task needs.
        target: The target's key; by default `label`, `labels`, `target` or `targets`. With None, or for a model
            without a head, the gates keep what clips of different domain values have in common.
        task: The name of a registered task, if it is not to be told from the targets.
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
        settings: Further fields of the objective's method.
    """
    fitted = chosen_domains(model, domains)
    settings |= {"epochs": epochs, "lr": lr, "strength": strength, "open_channels": open_channels}
    settings |= {"augment": augment or None, "conditional": conditional or None}
    method = make_method(mode, objective, fitted, backbone_lr=backbone_lr, **settings)
    hardware = Hardware(accelerator, mixed_precision)
    task_options = TaskOptions(target, task, multi_label, loss, metric, class_weights)
    runner, found, clips = prepare(model, loader, fitted, task_options, hardware, forward, transform)
    method.check_clips(runner, found, clips)
    if found.is_predicted:
        found.check_has_loss()
    described = {"mode": mode} | method.described() | _described(found, clips, seed)
    with _seeded(seed, hardware) as agreed:
        history = method.fit(runner, found, clips, LoopOptions(agreed, described, checkpoint, compile, progress))
    controller_of(model).needs_no_warning.update(fitted)
    return history


def fit_task(
    model: nn.Module,
    loader: Loader,
    *,
    epochs: int | None = None,
    lr: float = TASK_RATE,
    target: str = AUTO,
    task: str | None = None,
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
    hardware = Hardware(accelerator, mixed_precision)
    task_options = TaskOptions(target, task, multi_label, loss, metric, class_weights)
    runner, found, clips = prepare(model, loader, (), task_options, hardware, forward, transform)
    if not found.is_predicted:
        raise InputError("Teaching a task needs a model with a head, and labels in the batches.")
    found.check_has_loss()
    with _seeded(seed, hardware) as agreed:
        options = LoopOptions(agreed, {"lr": lr} | _described(found, clips, seed), checkpoint, compile, progress)
        objective = TaskObjective(runner, found, weights, lr=lr)
        return train(objective, clips, epochs or epochs_for(TASK_CLIPS, clips), options)


def method_class(mode: str, objective: str | None) -> type[Method]:
    if mode not in ("frozen", "joint"):
        raise InputError(f'mode is "frozen" or "joint"; got {mode!r}.')
    chosen = METHODS[objective] if objective else PaperMethod if mode == "joint" else RobustMethod
    if mode == "joint" and "mode" not in chosen.setting_names():
        raise InputError(f"Joint training is the paper's. Fine-tune the model first to fit {objective} gates on it.")
    return chosen


def make_method(mode: str, objective: str | None, domains: Sequence[str], **settings: Any) -> Method:
    """A setting that is None keeps the method's default. `backbone_lr` and `epochs` count only where they apply."""
    chosen = method_class(mode, objective)
    settings |= {"mode": mode} if mode == "joint" else {"backbone_lr": None}
    settings |= {} if "epochs" in chosen.setting_names() else {"epochs": None}
    given = {name: value for name, value in settings.items() if value is not None}
    if foreign := sorted(given.keys() - chosen.setting_names()):
        owners = " or ".join(kind for kind, other in METHODS.items() if foreign[0] in other.setting_names())
        hint = f"It belongs to the {owners} objective only." if owners else "Check its spelling."
        raise InputError(f"The {chosen.kind} objective has no setting {foreign[0]}. {hint}")
    method = chosen(**given)
    method.check(check_domains(domains))
    return method


def _described(task: Task, clips: Clips, seed: int | None) -> dict[str, Any]:
    weights = None if task.class_weights is None else task.class_weights.tolist()
    described = {"target": [task.key, task.kind], "class_weights": weights, "loss": task.custom_loss is None}
    return described | {"seed": seed, "clips": clips.count}


@contextmanager
def _seeded(seed: int | None, hardware: Hardware) -> Iterator[int]:
    agreed = hardware.from_all(int(torch.randint(2**31 - 1, ())) if seed is None else seed)[0]
    with random_state_kept():
        torch.manual_seed(agreed)
        yield agreed
