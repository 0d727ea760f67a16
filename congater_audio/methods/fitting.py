"""`fit` fits gates by a method of choice, and `fit_task` trains a model on its task first."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from accelerate import Accelerator
from torch import nn

from ..defaults import MODE
from ..errors import InputError, TrainingError
from ..files import StrPath
from ..progress import note, showing
from ..runtime.batches import Loader, Transform
from ..runtime.calling import Forward
from ..runtime.clips import Clips, prepare
from ..runtime.collected import Augmentation
from ..runtime.hardware import Hardware, Precision, random_state_kept
from ..runtime.runner import NotFiniteError, Runner
from ..tasks.base import Loss, Metric, Task
from ..tasks.choice import AUTO, ClassWeights, TaskOptions
from ..training.loop import History, LoopOptions, epochs_for, train
from ..training.task_training import TASK_CLIPS, TASK_RATE, TaskObjective
from ..wrapper.controls import chosen_domains, controller_of, gate_parameters, is_wrapped
from .base import METHODS, Method, check_numbers
from .block_gates import RobustMethod
from .compensating import BlindMethod, has_one_recorder
from .paper import PaperMethod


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
    keep: Collection[str] = (),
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
        domains: The domains whose gates learn; by default all but those that `adapt` added.
        epochs: By default held-out clips decide, and block gates that do not help are left out. The paper's are 25.
        lr: The block gates' peak rate. `backbone_lr` is that of the joint task step.
        strength: The weight of removal against the task, 1 by default.
        augment: By domain, a function that changes the model's main input as another value of the domain would. A
            domain with only one value needs it, and gets a dial that compensates instead of erasing.
        conditional: Domains that are tied to the label. Only what the label does not explain is removed.
        keep: Keys of further columns that must stay readable at ω = 1: codes, or numbers shaped `[batch, 1]`.
        open_channels: How many directions of the embedding stay open at ω = 1. Fewer remove more, and keep less. By
            default, cross-validation over the domain's values chooses.
        target: The target's key; by default `label`, `labels`, `target` or `targets`. With None, or for a model
            without a head, the gates keep what clips of different domain values have in common.
        task: "regression", or the name of another registered task that is not to be told from the targets.
        multi_label: Whether rows of targets are tags. Needed only when they could also be one-hot classes.
        class_weights: "balanced", or one number a class.
        forward: `forward(model, batch)` gives `(logits, embedding)`, for a model with an unusual interface.
        loss: `loss(logits, targets)` replaces cross-entropy.
        metric: "accuracy", "balanced_accuracy", "mean_average_precision" or `metric(logits, targets)`.
        transform: Changes each batch on the device, before any step sees it. The default objective reuses its batches.
        checkpoint: A folder for the state after each epoch. A training found there is resumed.
        seed: Fixes the order of clips and all other randomness; by default drawn from torch's generator.
        mixed_precision: "no", "bf16" or "fp16"; by default accelerate's setting.
        compile: Run the model through `torch.compile`.
        accelerator: Your own, for instance with trackers, which then get each epoch's figures.
        settings: Further fields of the objective's method, such as `on_frames`. Another objective's get a warning.
    """
    method, fitted = make_method(**given_settings(locals()) | settings), chosen_domains(model, domains)
    if domains is None:
        fitted = tuple(domain for domain in fitted if domain not in controller_of(model).dials("adapted"))
    method.check(fitted)
    hardware, notes = Hardware(accelerator, mixed_precision), list[str]()
    task_options = TaskOptions(target, task, multi_label, loss, metric, class_weights)
    runner, _, clips = prepare(model, loader, fitted, task_options, hardware, forward, transform, method.columns())
    with showing(progress and hardware.is_main):
        history = fit_gates(method, runner, clips, seed, checkpoint, compile=compile, notes=notes)
        for sentence in notes:
            note(sentence)
    return history


def fit_gates(
    method: Method,
    runner: Runner,
    clips: Clips,
    seed: int | None,
    checkpoint: StrPath | None,
    *,
    compile: bool = False,
    notes: list[str],
) -> History:
    """`fit`, for a model and clips that have been prepared."""
    task, shares = runner.task, _shares(method, clips)
    for one, own in shares:
        one.check_clips(runner, task, own)
    if task.is_predicted:
        task.check_has_loss()
    history: History = []
    controller = controller_of(runner.model)
    before = controller.snapshot()
    try:
        for one, own in shares:
            with _seeded(seed, runner.hardware) as agreed:
                described = one.described() | _described(task, own, seed)
                history += one.fit(runner, task, own, LoopOptions(agreed, described, checkpoint, compile, notes))
    except TrainingError:  # it promises the weights from before the failed step
        raise
    except Exception as error:
        controller.restore(before)
        if isinstance(error, NotFiniteError):
            raise TrainingError(str(error)) from None
        raise
    controller.needs_no_warning.update(clips.domains)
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
        raise InputError("Training on a task needs a model with a head, and labels in the batches.")
    found.check_has_loss()
    with _seeded(seed, hardware) as agreed, showing(progress and hardware.is_main):
        options = LoopOptions(agreed, {"lr": lr} | _described(found, clips, seed), checkpoint, compile)
        return train(TaskObjective(runner, weights, lr=lr), clips, epochs or epochs_for(TASK_CLIPS, clips), options)


def _shares(method: Method, clips: Clips) -> list[tuple[Method, Clips]]:
    """A domain with one recorder has nothing to erase, so its augmented copies give it a blind dial instead."""
    settings = {name: value for name, value in vars(method).items() if name in BlindMethod.setting_names()}
    blind = [name for name in clips.domains if name in settings.get("augment", ()) and has_one_recorder(clips, name)]
    shares = [(BlindMethod(**settings), blind), (method, [name for name in clips.domains if name not in blind])]
    return [(one, clips.of(domains)) for one, domains in shares if domains]


def given_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a function's arguments that choose a method or are fields of one."""
    names = {"mode", "objective"}.union(*(method.setting_names() for method in METHODS.values()))
    return {name: value for name, value in arguments.items() if name in names}


def make_method(mode: str = MODE, objective: str | None = None, **settings: Any) -> Method:
    """A setting that is None or empty keeps the method's default. One that it has no use for gets a warning."""
    if mode not in ("frozen", "joint"):
        raise InputError(f'mode is "frozen" or "joint"; got {mode!r}.')
    chosen = METHODS[objective] if objective else PaperMethod if mode == "joint" else RobustMethod
    if mode == "joint" and "mode" not in chosen.setting_names():
        raise InputError(f"Joint training is the paper's. Fine-tune the model first to fit {objective} gates on it.")
    given = {name: value for name, value in settings.items() if value not in (None, (), [], {}, set())}
    for name in sorted(given.keys() - chosen.setting_names()):
        if not (owners := [kind for kind, other in METHODS.items() if name in other.setting_names()]):
            raise InputError(f"No objective has a setting {name}. Check its spelling.")
        warnings.warn(
            f"The {chosen.kind} objective fits its gates without {name}, a setting of the {' or '.join(owners)} one.",
            stacklevel=3,
        )
    return chosen(**{name: value for name, value in (given | {"mode": mode}).items() if name in chosen.setting_names()})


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
