"""The epochs of any training: batches in, checkpoints and figures out."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..errors import InputError, TrainingError
from ..files import StrPath
from ..hooks.weights import backbone_fingerprint
from ..progress import note, working
from ..runtime.batches import Batch, length_of
from ..runtime.clips import Clips
from ..runtime.hardware import Hardware, random_state_kept
from ..runtime.runner import Runner, training_mode
from ..wrapper.controls import controller_of, is_wrapped
from .checkpoints import read_state, write_state
from .freezing import learning_only
from .meter import Meter, describe
from .updates import Updater, parameters_of

History: TypeAlias = list[dict[str, float]]

_STEPS_BETWEEN_CHECKS = 50
_MOST_LINES = 25
_EPOCH_SEED_STRIDE = 100_003
_FEWEST_EPOCHS, _MOST_EPOCHS = 2, 100


@dataclass(frozen=True)
class Step:
    """Where training stands. All count from 0; `batch` starts again each epoch and `number` does not."""

    epoch: int
    batch: int
    number: int
    total: int


class Objective(nn.Module):
    """A way to train. Its own state, such as adversaries, is its module state; the model is not part of it."""

    title: str
    changes_backbone: bool
    optimizers: list[torch.optim.Optimizer]
    meter: Meter

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner, self.updater = runner, Updater(runner.hardware)

    def start(self, batches: Iterable[Batch]) -> None:
        """Prepare the model, once nothing can be refused any more. A resumed training's state is loaded after this."""

    def step(self, batch: Batch, step: Step) -> None:
        raise NotImplementedError

    def validate(self, history: History) -> dict[str, float]:
        """More figures for the epoch that follows `history`."""
        return {}

    def is_done(self, history: History) -> bool:
        """Whether to stop before the last epoch."""
        return False


@dataclass(frozen=True)
class LoopOptions:
    seed: int
    settings: dict[str, Any]
    """What a resumed training must share with the interrupted one."""
    checkpoint: StrPath | None
    compile: bool
    notes: list[str] = field(default_factory=list)
    """Plain sentences on what was chosen and measured, with which `fit` and the commands end."""


def epochs_for(budget: int, clips: Clips) -> int:
    """Enough to see `budget` clips."""
    return min(max(math.ceil(budget / clips.count), _FEWEST_EPOCHS), _MOST_EPOCHS)


def train(objective: Objective, clips: Clips, epochs: int, options: LoopOptions) -> History:
    model, hardware, loader, seed = objective.runner.model, objective.runner.hardware, clips.loader, options.seed

    def epoch_of_batches(epoch: int) -> Iterator[Batch]:
        return hardware.batches(loader, seed + _EPOCH_SEED_STRIDE * epoch, equal=True, transform=clips.transform)

    def buffers() -> dict[str, Tensor]:
        """Looked up each time, since a module may replace a buffer instead of changing it."""
        return {name: buffer for name, buffer in model.named_buffers() if name in changing}

    changing = set(model.state_dict()) if objective.changes_backbone else set()
    per_epoch = _length(hardware.share_of(loader, equal=True))
    learning = set(parameters_of(*objective.optimizers))
    weights = {name: weight for name, weight in model.named_parameters() if weight in learning}
    settings = options.settings | {"epochs": epochs, "batches": per_epoch, "processes": hardware.processes}
    settings["weights"] = [(name, list(weight.shape)) for name, weight in weights.items()]
    if options.checkpoint is not None and is_wrapped(model):
        settings |= hardware.from_all(_gate_settings(model, frozen=not objective.changes_backbone))[0]
    state = None if options.checkpoint is None else _agreed_state(options.checkpoint, settings, hardware)
    history: History = []

    with random_state_kept(), training_mode(model, objective.changes_backbone), learning_only(model, learning):
        objective.start(epoch_of_batches(0))
        hardware.copy_from_main([*model.parameters(), *model.buffers(), *objective.parameters()])
        if state is not None:
            history = _restore(state, weights | buffers(), objective)
            seed = state["seed"]
        steps = epochs * per_epoch
        sound = _copies(buffers())
        with _compiled(model, options.compile), working(objective.title, steps, len(history) * per_epoch) as work:
            for epoch in range(len(history), epochs):
                if objective.is_done(history):
                    break
                objective.meter.clear()
                for number, batch in enumerate(epoch_of_batches(epoch)):
                    objective.step(batch, Step(epoch, number, epoch * per_epoch + number, steps))
                    work.advance()
                    if number % _STEPS_BETWEEN_CHECKS == 0 or hardware.device.type == "cpu":
                        sound = _check_finite(objective.updater, epoch, buffers(), sound)
                sound = _check_finite(objective.updater, epoch, buffers(), sound)
                hardware.copy_from_main(buffers().values())  # BatchNorm's statistics follow each rank's own batches
                figures = _mean_figures(objective.meter, hardware) | objective.validate(history)
                history.append({"epoch": epoch + 1, **figures})
                if options.checkpoint is not None and hardware.is_main:
                    snapshot = _snapshot(weights | buffers(), objective)
                    write_state(options.checkpoint, snapshot | {"settings": settings, "seed": seed, "history": history})
                if epoch + 1 in (1, epochs) or (epoch + 1) % math.ceil(epochs / _MOST_LINES) == 0:
                    note(f"{objective.title}, epoch {epoch + 1}/{epochs}: {describe(history[-1])}")
                hardware.log(history[-1], step=epoch + 1)
    return history


def _length(loader: Any) -> int:
    with random_state_kept():
        return length_of(loader) or sum(1 for _ in loader)


def _gate_settings(model: nn.Module, *, frozen: bool) -> dict[str, Any]:
    """A frozen backbone is not in the checkpoint, so the gated blocks must be recognised again."""
    controller = controller_of(model)
    blocks = nn.ModuleList(gated.module for gated in controller.blocks)
    signs = backbone_fingerprint(blocks, None)["signs"] if frozen else None
    return {"gate input": controller.options.reads, "backbone": signs}


def _agreed_state(folder: StrPath, settings: dict[str, Any], hardware: Hardware) -> dict[str, Any] | None:
    """Processes that resumed from different epochs would wait for each other for ever."""
    state = read_state(folder, settings)
    if len(set(hardware.from_all(0 if state is None else len(state["history"])))) > 1:
        raise InputError(f"The processes find different checkpoints in {folder}. Use a folder that all machines share.")
    return state


def _mean_figures(meter: Meter, hardware: Hardware) -> dict[str, float]:
    shares = hardware.from_all(meter.figures())
    return {name: sum(share[name] for share in shares) / len(shares) for name in shares[0]}


def _copies(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def _check_finite(
    updater: Updater, epoch: int, buffers: dict[str, Tensor], sound: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Give copies of `buffers` to fall back on, or put the `sound` ones back and stop.

    Optimisers skip a non-finite step, but BatchNorm has taken it into its statistics by then.
    """
    if updater.has_diverged():
        for name, buffer in buffers.items():
            buffer.copy_(sound[name])
        raise TrainingError(
            f"The loss or its gradient became non-finite in epoch {epoch + 1}; the weights are those from before that "
            "step. Check the inputs for NaN or infinity, lower the learning rate, or train in bf16 instead of fp16."
        )
    return _copies(buffers)


def _snapshot(tensors: dict[str, Any], objective: Objective) -> dict[str, Any]:
    return {
        "model": {name: tensor.detach() for name, tensor in tensors.items()},
        "objective": objective.state_dict(),
        "optimizers": [optimizer.state_dict() for optimizer in objective.optimizers],
        "scaler": objective.updater.scaler.state_dict(),
    }


def _restore(state: dict[str, Any], tensors: dict[str, Any], objective: Objective) -> History:
    for name, tensor in tensors.items():
        tensor.data.copy_(state["model"][name])
    objective.load_state_dict(state["objective"])
    for optimizer, stored in zip(objective.optimizers, state["optimizers"], strict=True):
        optimizer.load_state_dict(stored)
    if state["scaler"]:  # empty unless the earlier epochs ran in fp16
        objective.updater.scaler.load_state_dict(state["scaler"])
    return state["history"]


@contextmanager
def _compiled(model: nn.Module, wanted: bool) -> Iterator[None]:
    core = controller_of(model).model if is_wrapped(model) else model
    before = core._compiled_call_impl
    if wanted:
        core.compile()
    try:
        yield
    finally:
        if wanted:
            core._compiled_call_impl = before
