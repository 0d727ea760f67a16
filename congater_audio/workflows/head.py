"""Teaching a backbone the task before it gets gates: a new head, or all weights if it has no pretrained ones."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn
from torch.utils.data import BatchSampler, DataLoader, WeightedRandomSampler

from ..backbones.passt import PaSST
from ..classifier import AudioClassifier
from ..labels import pair_weights
from ..methods.depths.new_head import head_on_depths, head_on_top
from ..methods.fitting import task_weights
from ..methods.paper import PaperMethod
from ..runtime.batches import Loader
from ..runtime.clips import Clips
from ..runtime.hardware import with_batches
from ..runtime.runner import Runner
from ..tasks.numbers import Regression
from ..training.loop import LoopOptions, epochs_for, train
from ..training.task_training import TASK_CLIPS, TASK_RATE, TaskObjective, ValidatedObjective
from .train_settings import TrainSettings

# A quarter of the frequency rows, which keeps a small PaSST from overfitting and speeds it up.
_PATCHOUT_ROWS = 3
_BATCH_SIZE = 128  # for a loader that does not state its own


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


def make_head(backbone: nn.Module, lesson: Lesson) -> tuple[nn.Module, str]:
    """Fit a new head on a frozen backbone. Return the model to go on with, and a sentence for the closing report."""
    settings = lesson.settings
    tied_domains = list(settings.fit_options.get("conditional") or ())
    # These gates act on frames behind a block, so only a head above all blocks is sure to follow them.
    if settings.layer is not None or isinstance(settings.method, PaperMethod):
        return backbone, head_on_top(backbone, lesson.runner, lesson.clips, tied_domains)
    return head_on_depths(backbone, lesson.runner, lesson.clips, tied_domains)


def train_from_scratch(classifier: AudioClassifier, lesson: Lesson) -> None:
    """Train all weights of a PaSST. It does not stop early, since a whole model gains most as its rate falls."""
    passt = classifier.backbone
    assert isinstance(passt, PaSST)
    epochs = lesson.settings.task_epochs or epochs_for(TASK_CLIPS, lesson.clips)
    tied_domains = lesson.settings.fit_options.get("conditional")
    if tied_domains:
        lesson = _with_even_pairs(lesson, tied_domains)
    runner = lesson.runner
    weights = task_weights(runner.model)
    if lesson.valid_loader is None:
        objective = TaskObjective(runner, weights, lr=TASK_RATE)
    else:
        objective = ValidatedObjective(runner, weights, lesson.valid_loader, lr=TASK_RATE)
    settings = {"lr": TASK_RATE, "validated": lesson.valid_loader is not None}
    options = LoopOptions(lesson.settings.seed, settings, lesson.checkpoint, compile=False)

    passt.patchout_freq = _PATCHOUT_ROWS
    with _in_units_of_targets(passt.head, lesson):
        train(objective, lesson.clips, epochs, options)
    passt.patchout_freq = 0


def _with_even_pairs(lesson: Lesson, tied_domains: list[str]) -> Lesson:
    """Draw each pair of label and domain equally often, so that the domain no longer gives the label away."""
    clips = lesson.clips
    assert clips.targets is not None and isinstance(clips.loader, DataLoader)
    weights = pair_weights(clips.targets, *(clips.codes[domain] for domain in tied_domains))
    sampler = WeightedRandomSampler(weights.tolist(), clips.count)
    batches = BatchSampler(sampler, clips.loader.batch_size or _BATCH_SIZE, drop_last=False)
    unweighted_task = replace(lesson.runner.task, class_weights=None)  # the classes are now even anyway
    return replace(
        lesson,
        runner=lesson.runner.for_task(unweighted_task),
        clips=replace(clips, loader=with_batches(clips.loader, batches)),
    )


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
