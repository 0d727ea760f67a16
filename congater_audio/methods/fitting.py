"""Choosing a method, and fitting a model's gates with it on clips that have been prepared."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..defaults import MODE
from ..errors import InputError, TrainingError
from ..runtime.clips import Clips
from ..runtime.hardware import Hardware, random_state_kept
from ..runtime.runner import NotFiniteError, Runner
from ..training.loop import History, LoopOptions, epochs_for, train
from ..training.task_training import TASK_CLIPS, TaskObjective
from ..wrapper.controls import controller_of, gate_parameters, is_wrapped
from .base import METHODS, Method
from .block_gates import RobustMethod
from .compensating import BlindMethod, has_one_recorder
from .depths.gate import measure_for_adapt
from .paper import PaperMethod


def make_method(mode: str = MODE, objective: str | None = None, **settings: Any) -> Method:
    """Build the method that `mode` and `objective` name, with these settings.

    A setting that is None or empty keeps the method's default. One that belongs to another method gets a warning.
    """
    method_class = _method_class(mode, objective)
    given = {name: value for name, value in settings.items() if value not in (None, (), [], {}, set())}
    for name in sorted(given.keys() - method_class.setting_names()):
        _warn_of_unused_setting(name, method_class)
        del given[name]
    if "mode" in method_class.setting_names():
        given["mode"] = mode
    return method_class(**given)


def _method_class(mode: str, objective: str | None) -> type[Method]:
    if mode not in ("frozen", "joint"):
        raise InputError(f'mode is "frozen" or "joint"; got {mode!r}.')
    if not objective:
        return PaperMethod if mode == "joint" else RobustMethod
    method_class = METHODS[objective]
    if mode == "joint" and "mode" not in method_class.setting_names():
        raise InputError(f"Joint training is the paper's. Fine-tune the model first to fit {objective} gates on it.")
    return method_class


def _warn_of_unused_setting(name: str, method_class: type[Method]) -> None:
    owners = [kind for kind, other in METHODS.items() if name in other.setting_names()]
    if not owners:
        raise InputError(f"No objective has a setting {name}. Check its spelling.")
    warnings.warn(
        f"The {method_class.kind} objective fits its gates without {name}, a setting of the {' or '.join(owners)} one.",
        stacklevel=4,
    )


def fit_gates(method: Method, runner: Runner, clips: Clips, options: LoopOptions) -> History:
    """Fit the gates of `clips.domains`, and return the figures of each epoch that was trained.

    Sentences on what was chosen and measured are added to `options.notes`. The dials stay where they are.
    """
    task = runner.task
    steps = _method_for_each_domain(method, clips)
    for step_method, step_clips in steps:
        step_method.check_clips(runner, task, step_clips)
    if task.is_predicted:
        task.check_has_loss()

    history: History = []
    controller = controller_of(runner.model)
    with _undone_on_failure(runner.model):
        with _statistics_renewed(runner.model, clips.domains):
            for step_method, step_clips in steps:
                settings = step_method.described() | _resumable_settings(runner, step_clips, options)
                with _seeded(options.seed, runner.hardware) as seed:
                    step_options = replace(options, seed=seed, settings=settings)
                    history += step_method.fit(runner, task, step_clips, step_options)
        if method.changes_backbone:
            controller.statistics = {}  # they are of the weights from before
        elif controller.statistics and _has_gates_in_blocks(runner.model, clips.domains):
            measure_for_adapt(runner, clips)
    controller.needs_no_warning.update(clips.domains)
    return history


def _has_gates_in_blocks(model: nn.Module, domains: Sequence[str]) -> bool:
    """Such gates change the depths, so statistics from before them would no longer fit."""
    return any(isinstance(place, int) and domain in domains for place, domain, _ in controller_of(model).placed())


def _method_for_each_domain(method: Method, clips: Clips) -> list[tuple[Method, Clips]]:
    """A domain with one recorder has nothing to erase, so its augmented copies give it a blind dial instead."""
    blind_settings = {name: value for name, value in vars(method).items() if name in BlindMethod.setting_names()}
    augmented = blind_settings.get("augment", ())
    blind = [domain for domain in clips.domains if domain in augmented and has_one_recorder(clips, domain)]
    others = [domain for domain in clips.domains if domain not in blind]
    steps: list[tuple[Method, Clips]] = []
    if others:
        steps.append((method, clips.of(others)))
    if blind:  # last, since the last depth gate has the last word, and these have learnt from copies
        steps.append((BlindMethod(**blind_settings), clips.of(blind)))
    return steps


@contextmanager
def _statistics_renewed(model: nn.Module, domains: Sequence[str]) -> Iterator[None]:
    """Let a fit of all domains replace the statistics for `adapt`, even those that have learnt from copies.

    The earlier ones may be of another head or other classes. They stay only if the fit measures none.
    """
    controller = controller_of(model)
    earlier = controller.statistics
    if set(controller.domains) <= {*domains, *controller.dials("adapted")}:
        controller.statistics = {}
    try:
        yield
    finally:
        controller.statistics = controller.statistics or earlier


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """Give the model its earlier gates back if fitting fails."""
    controller = controller_of(model)
    snapshot = controller.snapshot()
    try:
        yield
    except TrainingError:  # it promises the weights from before the failed step, so those stay
        raise
    except Exception as error:
        controller.restore(snapshot)
        if isinstance(error, NotFiniteError):
            raise TrainingError(str(error)) from None
        raise


def task_weights(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights that training on the task changes: all that have `requires_grad`, except the gates'."""
    gates = set(gate_parameters(model)) if is_wrapped(model) else set()
    return [weight for weight in model.parameters() if weight.requires_grad and weight not in gates]


def fit_task_weights(runner: Runner, clips: Clips, epochs: int | None, lr: float, options: LoopOptions) -> History:
    """Train the model on its task at ω = 0, and return the figures of each epoch."""
    if not runner.task.is_predicted:
        raise InputError("Training on a task needs a model with a head, and labels in the batches.")
    runner.task.check_has_loss()
    settings = {"lr": lr} | _resumable_settings(runner, clips, options)
    epochs = epochs or epochs_for(TASK_CLIPS, clips)
    with _seeded(options.seed, runner.hardware) as seed:
        objective = TaskObjective(runner, task_weights(runner.model), lr=lr)
        return train(objective, clips, epochs, replace(options, seed=seed, settings=settings))


def _resumable_settings(runner: Runner, clips: Clips, options: LoopOptions) -> dict[str, Any]:
    """Describe what a resumed training must share with the interrupted one, whatever its method."""
    task = runner.task
    return {
        "target": [task.key, task.kind],
        "class_weights": None if task.class_weights is None else task.class_weights.tolist(),
        "loss": task.custom_loss is None,
        "seed": options.seed,
        "clips": clips.count,
    }


@contextmanager
def _seeded(seed: int, hardware: Hardware) -> Iterator[int]:
    """Seed torch with the main process's seed, and give the caller's random state back afterwards."""
    main_seed = hardware.from_all(seed)[0]
    with random_state_kept():
        torch.manual_seed(main_seed)
        yield main_seed
