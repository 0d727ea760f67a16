"""Teaching a backbone the task before it gets gates: a new head, or all weights if it has no pretrained ones."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, StackDataset, WeightedRandomSampler

from ..backbones.passt import PaSST
from ..classifier import AudioClassifier
from ..hooks.discovery import find_head
from ..labels import pair_weights
from ..methods.fitting import task_weights
from ..runtime.batches import Batch, Loader
from ..runtime.clips import Clips
from ..runtime.collected import Collected
from ..runtime.hardware import with_batches
from ..runtime.runner import Runner
from ..tasks.numbers import Regression
from ..training.loop import LoopOptions, epochs_for, train
from ..training.meter import describe
from ..training.task_training import TASK_CLIPS, TASK_RATE, TaskObjective, ValidatedObjective
from .train_settings import TrainSettings

# A head on fixed embeddings is a convex problem, which takes a high rate and has converged after this many updates.
_HEAD_RATE = 1e-2
_HEAD_BATCH = 128
_HEAD_UPDATES = 1000
_FEWEST_HEAD_EPOCHS = 10
# It stops after this many updates without a gain on the valid clips.
_PATIENCE_UPDATES = 100
_LEAST_PATIENCE_EPOCHS = 3
# A quarter of the frequency rows, which keeps a small PaSST from overfitting and speeds it up.
_PATCHOUT_ROWS = 3


@dataclass(frozen=True)
class Lesson:
    """What a backbone learns the task from.

    Attributes:
        runner: Runs the `AudioClassifier`, whose backbone has no gates yet. It knows the task.
        clips: The training loader, with every clip's target, group and domain codes.
        valid_loader: The labelled valid clips, if there are any.
        settings: Those of the whole training.
        checkpoint: A folder for the state after each epoch.
    """

    runner: Runner
    clips: Clips
    valid_loader: Loader | None
    settings: TrainSettings
    checkpoint: Path | None


def make_head(backbone: nn.Module, lesson: Lesson) -> tuple[nn.Module, list[str]]:
    """Fit a new head on a frozen backbone. Return the model to go on with, and sentences for the closing report."""
    runner = lesson.runner
    head = backbone.get_submodule(find_head(backbone, None) or "")
    collected = lesson.clips.collect(runner, [{}], ["embedding"], None)
    loader = _embedding_loader(collected)
    valid_loader = None
    if lesson.valid_loader is not None:
        valid_loader = _embedding_loader(runner.collect(lesson.valid_loader, columns=["label"], logits=False))

    head_runner = Runner(head, runner.hardware, next(iter(loader)), (), _head_alone).for_task(runner.task)
    clips = Clips(loader, collected.count, collected.columns["label"], collected.columns)
    lesson = replace(lesson, runner=head_runner, clips=clips, valid_loader=valid_loader)
    epochs = lesson.settings.task_epochs
    patience = None
    if epochs is None:
        epochs = max(_FEWEST_HEAD_EPOCHS, math.ceil(_HEAD_UPDATES / len(loader)))
        patience = max(_LEAST_PATIENCE_EPOCHS, math.ceil(_PATIENCE_UPDATES / len(loader)))
    return backbone, _train(lesson, head, epochs, _HEAD_RATE, patience)


def train_from_scratch(classifier: AudioClassifier, lesson: Lesson) -> None:
    """Train all weights of a PaSST. It does not stop early, since a whole model gains most as its rate falls."""
    passt = classifier.backbone
    assert isinstance(passt, PaSST)
    epochs = lesson.settings.task_epochs or epochs_for(TASK_CLIPS, lesson.clips)
    passt.patchout_freq = _PATCHOUT_ROWS
    _train(lesson, passt.head, epochs, TASK_RATE, patience=None)
    passt.patchout_freq = 0


def _train(lesson: Lesson, head: nn.Module, epochs: int, lr: float, patience: int | None) -> list[str]:
    tied_domains = lesson.settings.fit_options.get("conditional")
    if tied_domains:
        lesson = _with_even_pairs(lesson, tied_domains)
        patience = None  # the valid clips have the tie too, so they would favour an epoch that still uses it
    runner = lesson.runner
    weights = task_weights(runner.model)
    if lesson.valid_loader is None:
        objective = TaskObjective(runner, weights, lr=lr)
    else:
        objective = ValidatedObjective(runner, weights, lesson.valid_loader, lr=lr, patience=patience)
    settings = {"lr": lr, "validated": lesson.valid_loader is not None}
    options = LoopOptions(lesson.settings.seed, settings, lesson.checkpoint, compile=False)

    with _in_units_of_targets(head, lesson):
        history = train(objective, lesson.clips, epochs, options)
        if not isinstance(objective, ValidatedObjective) or patience is None:
            return []
        best = objective.restore_best(history)
    score = describe({objective.score_name: best[objective.score_name]})
    return [f"The head keeps its weights of epoch {best['epoch']} of {len(history)}, with {score}."]


def _with_even_pairs(lesson: Lesson, tied_domains: list[str]) -> Lesson:
    """Draw each pair of label and domain equally often, so that the domain no longer gives the label away."""
    clips = lesson.clips
    assert clips.targets is not None and isinstance(clips.loader, DataLoader)
    weights = pair_weights(clips.targets, *(clips.codes[domain] for domain in tied_domains))
    sampler = WeightedRandomSampler(weights.tolist(), clips.count)
    batches = BatchSampler(sampler, clips.loader.batch_size or _HEAD_BATCH, drop_last=False)
    unweighted_task = replace(lesson.runner.task, class_weights=None)  # the classes are now even anyway
    return replace(
        lesson,
        runner=lesson.runner.for_task(unweighted_task),
        clips=replace(clips, loader=with_batches(clips.loader, batches)),
    )


def _embedding_loader(collected: Collected) -> DataLoader[Any]:
    columns: dict[str, Any] = {"embedding": collected.embeddings[0], "label": collected.columns["label"]}
    return DataLoader(StackDataset(**columns), _HEAD_BATCH, shuffle=True)


def _head_alone(head: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    embedding = batch["embedding"].to(next(head.parameters()).device)
    return head(embedding), embedding


@contextmanager
def _in_units_of_targets(head: nn.Module, lesson: Lesson) -> Iterator[None]:
    """A regression's last layer learns standardised numbers, whatever their size, and takes in the scale afterwards."""
    task = lesson.runner.task
    if not isinstance(task, Regression) or lesson.clips.targets is None:
        yield
        return
    last_layer = [module for module in head.modules() if isinstance(module, nn.Linear)][-1]
    mean = task.targets(lesson.clips.targets).nanmean().item()
    deviation = math.sqrt(task.variance)
    with last_layer.register_forward_hook(lambda _module, _inputs, output: output.float() * deviation + mean):
        yield
    last_layer.weight.data *= deviation
    last_layer.bias.data = last_layer.bias.data * deviation + mean
