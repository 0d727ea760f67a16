"""The two stages of a run's training: the task, and then the gates."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, StackDataset

from ..backbones.passt import PaSST
from ..classifier import AudioClassifier
from ..methods.fitting import fit
from ..runtime.batches import Batch, first_batch, to_device
from ..runtime.hardware import Hardware, random_state_kept
from ..runtime.passes import run_passes
from ..runtime.progress import progress_bar
from ..runtime.runner import Forward, Runner, prepare
from ..tasks.choice import ClassWeights, TaskOptions
from ..training.loop import LoopOptions, epochs_for, train
from ..training.progress import describe
from ..training.task_training import TASK_CLIPS, TASK_RATE, TaskObjective
from ..training.validation import ValidatedObjective
from ..wrapper.controls import controller_of
from .options import TrainOptions
from .train_method import method_settings

_HEAD_RATE, _HEAD_BATCH, _HEAD_UPDATES = 1e-2, 128, 1000
_PATIENCE_UPDATES = 100


def keeping_frozen_outputs(classifier: AudioClassifier, loader: DataLoader[Any]) -> AbstractContextManager[None]:
    """Across the stages, each of which passes over the same clips."""
    hardware = Hardware()
    with random_state_kept():
        few = {key: value[:2] for key, value in first_batch(loader).items()}
    return Runner(classifier, hardware, to_device(few, hardware.device), (), None).keeping_frozen_outputs()


def train_task(
    classifier: AudioClassifier,
    loader: DataLoader[Any],
    valid: DataLoader[Any] | None,
    options: TrainOptions,
    *,
    pretrained: bool,
    checkpoint: Path | None = None,
    progress: bool = True,
    say: Callable[[str], None] = lambda text: None,
) -> None:
    """Train a new head on a pretrained backbone, or the whole of one that has no weights.

    Only a head stops early, and only if its epochs were not given: a whole model gains most as its rate falls.
    """
    model: nn.Module = classifier
    forward: Forward | None = None
    epochs, lr, patience = options.task_epochs or options.epochs, TASK_RATE, None
    if pretrained:  # the backbone stays as it is, so each clip passes through it once
        loader = DataLoader(_embedded(classifier, loader, progress), _HEAD_BATCH, shuffle=True)
        valid = valid and DataLoader(_embedded(classifier, valid, progress), _HEAD_BATCH)
        controller = controller_of(classifier)
        model, forward = controller.model.get_submodule(controller.head_path or ""), _head_alone
        epochs, lr = options.task_epochs or max(10, math.ceil(_HEAD_UPDATES / len(loader))), _HEAD_RATE
        patience = None if options.task_epochs else max(3, math.ceil(_PATIENCE_UPDATES / len(loader)))
    weighing: ClassWeights = "balanced" if options.class_weights else None
    described = TaskOptions("label", multi_label=classifier.multi_label, class_weights=weighing)
    runner, task, clips = prepare(model, loader, (), described, Hardware(None, options.mixed_precision), forward)
    gates = set(classifier.gate_parameters())
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight not in gates]
    objective = TaskObjective(runner, task, weights, lr=lr)
    if valid is not None:
        objective = ValidatedObjective(runner, task, weights, valid, lr=lr, patience=patience)
    loop = LoopOptions(options.seed, {"lr": lr, "validated": valid is not None}, checkpoint, False, progress)
    with nullcontext() if pretrained else _patchout(classifier):
        history = train(objective, clips, epochs or epochs_for(TASK_CLIPS, clips), loop)
    if isinstance(objective, ValidatedObjective) and patience and runner.hardware.is_main:
        best = objective.best(history)
        score = describe({objective.score_name: best[objective.score_name]})
        say(f"The head keeps its weights of epoch {best['epoch']} of {len(history)}, with {score}.")
    if isinstance(objective, ValidatedObjective):
        objective.restore_best()


def _embedded(classifier: AudioClassifier, loader: DataLoader[Any], progress: bool) -> Dataset[Any]:
    described = TaskOptions("label", multi_label=classifier.multi_label)
    runner, task, _ = prepare(classifier, loader, (), described, Hardware())
    with progress_bar(progress and runner.hardware.is_main) as bar:
        outputs = run_passes(runner, task, loader, [{}], (), logits=False, bar=bar)
    columns: dict[str, Any] = {"embedding": outputs.embeddings[0], "label": outputs.annotations["label"]}
    return StackDataset(**columns)


def _head_alone(head: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    return head(batch["embedding"]), batch["embedding"]


@contextmanager
def _patchout(classifier: AudioClassifier) -> Iterator[None]:
    """Dropping a quarter of the rows of patches keeps a small PaSST from overfitting, and speeds it up."""
    passt = classifier.backbone
    assert isinstance(passt, PaSST)
    passt.patchout_freq = 3
    try:
        yield
    finally:
        passt.patchout_freq = 0


def train_gates(
    classifier: AudioClassifier,
    loader: DataLoader[Any],
    options: TrainOptions,
    augment: dict[str, nn.Module],
    **more: Any,
) -> list[dict[str, float]]:
    return fit(
        classifier,
        loader,
        seed=options.seed,
        multi_label=classifier.multi_label if classifier.labels else None,
        class_weights="balanced" if options.class_weights else None,
        mixed_precision=options.mixed_precision,
        **method_settings(options, augment),
        **more,
    )
