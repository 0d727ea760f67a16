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
from ..progress import Progress, note, working
from ..runtime.batches import Batch, Loader, length_of
from ..runtime.clips import Clips
from ..runtime.hardware import random_state_kept
from ..runtime.runner import Runner, training_mode
from ..wrapper.controls import controller_of, is_wrapped
from .checkpoints import Sketch, read_state, sketch_of, write_state
from .freezing import learning_only
from .meter import Meter, describe
from .updates import Updater, parameters_of

History: TypeAlias = list[dict[str, float]]
"""The figures of each finished epoch, by name."""

# Looking for a non-finite loss makes the host wait for a GPU, so there it is done only now and then.
_STEPS_BETWEEN_CHECKS = 50
# However many epochs there are, their lines fit on about one screen.
_MOST_EPOCH_LINES = 25
# Far apart, so that neighbouring seeds and the processes' offsets never share an epoch's random numbers.
_EPOCH_SEED_STRIDE = 100_003
# A huge corpus is still seen twice, and a tiny one is not repeated without end.
_FEWEST_EPOCHS = 2
_MOST_EPOCHS = 100


@dataclass(frozen=True)
class Step:
    """Where a training stands. All positions count from 0.

    Attributes:
        epoch: The epoch.
        batch: The batch within its epoch.
        number: The step within the whole training.
        total: How many steps the whole training has.
    """

    epoch: int
    batch: int
    number: int
    total: int


class Objective(nn.Module):
    """A way to train. A subclass sets the attributes below and writes `step`.

    Its submodules and buffers, such as adversaries, go into checkpoints. The model itself is no submodule.

    Attributes:
        title: The name of the training in progress bars and epoch lines.
        changes_backbone: Whether the model runs in training mode, so that its buffers may change too.
        optimizers: Their parameters are all that learns.
        meter: Gathers the figures of the current epoch.
    """

    title: str
    changes_backbone: bool
    optimizers: list[torch.optim.Optimizer]
    meter: Meter

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.runner = runner
        self.updater = Updater(runner.hardware)

    def start(self, batches: Iterable[Batch]) -> None:
        """Prepare the model, once nothing can be refused any more. A resumed training's state is loaded after this."""

    def step(self, batch: Batch, step: Step) -> None:
        """Learn from one batch."""
        raise NotImplementedError

    def validate(self, history: History) -> dict[str, float]:
        """Return further figures for the epoch that has just ended. `history` holds the epochs before it."""
        return {}

    def is_done(self, history: History) -> bool:
        """Tell whether to stop before the last epoch."""
        return False


@dataclass(frozen=True)
class LoopOptions:
    """How a training runs, whatever its objective.

    Attributes:
        seed: Fixes the order of clips and all other randomness.
        settings: What a resumed training must share with the interrupted one.
        checkpoint: A folder for the state after each epoch, or None.
        compile: Whether the model runs through `torch.compile`.
        notes: Receives sentences on what was chosen and measured, with which `fit` and the commands end.
    """

    seed: int
    settings: dict[str, Any]
    checkpoint: StrPath | None
    compile: bool
    notes: list[str] = field(default_factory=list)


def epochs_for(budget: int, clips: Clips) -> int:
    """Return the number of epochs in which about `budget` clips are seen."""
    epochs = math.ceil(budget / clips.count)
    return min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)


def train(objective: Objective, clips: Clips, epochs: int, options: LoopOptions) -> History:
    """Train for `epochs`, or resume the training in the checkpoint folder, and return each epoch's figures."""
    return _Training(objective, clips, epochs, options).run()


class _Training:
    """One call of `train`."""

    def __init__(self, objective: Objective, clips: Clips, epochs: int, options: LoopOptions) -> None:
        self.objective = objective
        self.clips = clips
        self.epochs = epochs
        self.options = options
        self.model = objective.runner.model
        self.hardware = objective.runner.hardware
        self.seed = options.seed
        self.history: History = []
        self.steps_an_epoch = _count_batches(self.hardware.share_of(clips.loader, equal=True))
        self.total_steps = epochs * self.steps_an_epoch
        self.learning = set(parameters_of(*objective.optimizers))
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight in self.learning}
        self.changing_names = set(self.model.state_dict()) if objective.changes_backbone else set()
        self.finite_buffers: dict[str, Tensor] = {}
        self.settings: dict[str, Any] = {}
        self.sketch: Sketch = {}

    def run(self) -> History:
        model = self.model
        objective = self.objective
        state = self._open_checkpoint()
        with random_state_kept(), training_mode(model, objective.changes_backbone), learning_only(model, self.learning):
            objective.start(self._batches(0))
            self.hardware.copy_from_main([*model.parameters(), *model.buffers(), *objective.parameters()])
            if state is not None:
                self._restore(state)
            self._remember_buffers()
            steps_done = len(self.history) * self.steps_an_epoch
            with _compiled(model, self.options.compile), working(objective.title, self.total_steps, steps_done) as bar:
                while len(self.history) < self.epochs and not objective.is_done(self.history):
                    self._train_epoch(bar)
                    self._finish_epoch()
        return self.history

    def _batches(self, epoch: int) -> Iterator[Batch]:
        seed = self.seed + _EPOCH_SEED_STRIDE * epoch
        return self.hardware.batches(self.clips.loader, seed, equal=True, transform=self.clips.transform)

    def _train_epoch(self, bar: Progress) -> None:
        epoch = len(self.history)
        self.objective.meter.clear()
        for position, batch in enumerate(self._batches(epoch)):
            number = epoch * self.steps_an_epoch + position
            self.objective.step(batch, Step(epoch, position, number, self.total_steps))
            bar.advance()
            if position % _STEPS_BETWEEN_CHECKS == 0 or self.hardware.device.type == "cpu":
                self._check_finite()
        self._check_finite()

    def _finish_epoch(self) -> None:
        # BatchNorm's statistics have followed each process's own batches.
        self.hardware.copy_from_main(self._buffers().values())
        epoch = len(self.history) + 1
        figures = {"epoch": epoch, **self._mean_figures(), **self.objective.validate(self.history)}
        self.history.append(figures)
        if self.options.checkpoint is not None and self.hardware.is_main:
            write_state(self.options.checkpoint, self._state())
        epochs_between_lines = math.ceil(self.epochs / _MOST_EPOCH_LINES)
        if epoch in (1, self.epochs) or epoch % epochs_between_lines == 0:
            note(f"{self.objective.title}, epoch {epoch}/{self.epochs}: {describe(figures)}")
        self.hardware.log(figures, step=epoch)

    def _mean_figures(self) -> dict[str, float]:
        by_process = self.hardware.from_all(self.objective.meter.figures())
        means = {}
        for name in by_process[0]:
            means[name] = sum(figures[name] for figures in by_process) / len(by_process)
        return means

    def _buffers(self) -> dict[str, Tensor]:
        """Look the changing buffers up each time, since a module may replace one instead of writing into it."""
        return {name: buffer for name, buffer in self.model.named_buffers() if name in self.changing_names}

    def _remember_buffers(self) -> None:
        self.finite_buffers = {name: buffer.clone() for name, buffer in self._buffers().items()}

    def _check_finite(self) -> None:
        """Stop after a non-finite step. Optimisers have skipped it, but BatchNorm's statistics must be put back."""
        if not self.objective.updater.has_diverged():
            self._remember_buffers()
            return
        for name, buffer in self._buffers().items():
            buffer.copy_(self.finite_buffers[name])
        raise TrainingError(
            f"The loss or its gradient became non-finite in epoch {len(self.history) + 1}; the weights are those from "
            "before that step. Check the inputs for NaN or infinity, lower the learning rate, or train in bf16 instead "
            "of fp16."
        )

    def _open_checkpoint(self) -> dict[str, Any] | None:
        """Note what identifies this training, and return the state of an interrupted one that is the same."""
        folder = self.options.checkpoint
        if folder is None:
            return None
        self.settings = self.options.settings | {
            "epochs": self.epochs,
            "batches": self.steps_an_epoch,
            "processes": self.hardware.processes,
            "weights": [(name, list(weight.shape)) for name, weight in self.weights.items()],
        }
        if is_wrapped(self.model):
            self.settings |= self.hardware.from_all(self._gate_settings())[0]
        self.sketch = sketch_of(self.clips.loader, self.hardware)
        state = read_state(folder, self.settings, self.sketch)
        epochs_done = 0 if state is None else len(state["history"])
        # Processes that resumed from different epochs would wait for each other for ever.
        if len(set(self.hardware.from_all(epochs_done))) > 1:
            raise InputError(
                f"The processes find different checkpoints in {folder}. Use a folder that all machines share."
            )
        return state

    def _gate_settings(self) -> dict[str, Any]:
        controller = controller_of(self.model)
        signs = None
        if not self.objective.changes_backbone:  # frozen blocks are not in the checkpoint, so they must be recognised
            blocks = nn.ModuleList(gated.module for gated in controller.blocks)
            signs = backbone_fingerprint(blocks, None)["signs"]
        return {"gate input": controller.options.reads, "backbone": signs}

    def _state(self) -> dict[str, Any]:
        tensors = self.weights | self._buffers()
        return {
            "model": {name: tensor.detach() for name, tensor in tensors.items()},
            "objective": self.objective.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.objective.optimizers],
            "scaler": self.objective.updater.scaler.state_dict(),
            "settings": self.settings,
            "sketch": self.sketch,
            "seed": self.seed,
            "history": self.history,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        tensors = self.weights | self._buffers()
        for name, tensor in tensors.items():
            tensor.data.copy_(state["model"][name])
        self.objective.load_state_dict(state["objective"])
        for optimizer, optimizer_state in zip(self.objective.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        if state["scaler"]:  # empty unless the earlier epochs ran in fp16
            self.objective.updater.scaler.load_state_dict(state["scaler"])
        self.seed = state["seed"]
        self.history = state["history"]


def _count_batches(loader: Loader) -> int:
    """A stream has no length, so it is read through once."""
    with random_state_kept():
        return length_of(loader) or sum(1 for _ in loader)


@contextmanager
def _compiled(model: nn.Module, wanted: bool) -> Iterator[None]:
    """Compile the model in place for the block, and leave it as it was afterwards."""
    if not wanted:
        yield
        return
    core = controller_of(model).model if is_wrapped(model) else model
    call_before = core._compiled_call_impl
    core.compile()
    try:
        yield
    finally:
        core._compiled_call_impl = call_before
