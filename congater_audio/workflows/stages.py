"""The two stages of a run's training: the task, and then the gates. A frozen backbone sees each clip once for both."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, StackDataset, WeightedRandomSampler

from ..backbones.passt import PaSST
from ..classifier import AudioClassifier
from ..labels import pair_weights
from ..methods.fitting import fit_gates
from ..runtime.batches import Batch, Loader
from ..runtime.clips import SAMPLED_CLIPS, Clips, prepare
from ..runtime.collected import Collected, Tap
from ..runtime.hardware import Hardware, with_batches
from ..runtime.runner import Runner
from ..tasks import Task
from ..tasks.choice import TaskOptions
from ..tasks.numbers import Regression
from ..training.loop import History, LoopOptions, epochs_for, train
from ..training.meter import describe
from ..training.task_training import TASK_CLIPS, TASK_RATE, TaskObjective, ValidatedObjective
from ..wrapper.controls import controller_of
from ..wrapper.taps import cleans_frames
from .options import TrainOptions

_HEAD_RATE, _HEAD_BATCH, _HEAD_UPDATES = 1e-2, 128, 1000
_PATIENCE_UPDATES = 100
_PATCHOUT_ROWS = 3  # a quarter, which keeps a small PaSST from overfitting and speeds it up


class Stages:
    """`notes` gathers what each stage chose and measured."""

    def __init__(
        self, classifier: AudioClassifier, loader: Loader, options: TrainOptions, checkpoints: Path | None = None
    ) -> None:
        self.classifier, self.options, self.checkpoints = classifier, options, checkpoints
        self.notes: list[str] = []
        self.head = classifier.backbone.get_submodule(controller_of(classifier).head_path or "")
        described = TaskOptions(
            "label" if classifier.labels or options.columns.text else None,
            multi_label=classifier.multi_label if classifier.labels else None,
            class_weights="balanced" if options.class_weights else None,
        )
        hardware, keep = Hardware(None, options.mixed_precision), options.method.columns()
        self.runner, _, self.clips = prepare(classifier, loader, options.domains, described, hardware, keep=keep)

    def train_from_scratch(self, valid: Loader | None) -> None:
        """It does not stop early: a whole model gains most as its rate falls."""
        passt, options = self.classifier.backbone, self.options
        assert isinstance(passt, PaSST)
        passt.patchout_freq = _PATCHOUT_ROWS
        epochs = options.task_epochs or options.scratch_epochs or epochs_for(TASK_CLIPS, self.clips)
        self._train_task(self.runner, self.clips, valid, epochs, TASK_RATE, None)
        passt.patchout_freq = 0

    def train_head(self, valid: Loader | None) -> None:
        """On embeddings. It stops early unless its epochs were given."""
        collected, head = self.collected(every_clip=True), self.head
        loader = _embedded(collected)
        watched = valid and _embedded(self.runner.collect(valid, columns=["label"], logits=False))
        runner = Runner(head, self.runner.hardware, next(iter(loader)), (), _head_alone).for_task(self.runner.task)
        clips = Clips(loader, collected.count, collected.columns["label"], collected.columns)
        epochs = self.options.task_epochs or max(10, math.ceil(_HEAD_UPDATES / len(loader)))
        patience = None if self.options.task_epochs else max(3, math.ceil(_PATIENCE_UPDATES / len(loader)))
        self._train_task(runner, clips, watched, epochs, _HEAD_RATE, patience)
        with torch.no_grad():
            parts = collected.embeddings[0].split(SAMPLED_CLIPS)
            logits = torch.cat([head(part.to(runner.hardware.device)).cpu() for part in parts])
        self.clips = replace(self.clips, collected=replace(collected, logits=[logits]))

    def train_gates(self) -> History:
        method = self.options.method
        if not method.changes_backbone:
            self.collected()
        checkpoint = self.checkpoints and self.checkpoints / "gates"
        history = fit_gates(method, self.runner, self.clips, self.options.seed, checkpoint, notes=self.notes)
        if method.changes_backbone:
            self.clips = replace(self.clips, collected=None)
        return history

    def collected(self, *, every_clip: bool = False) -> Collected:
        """The training clips at ω = 0, with every tap that a later step reads."""
        if (collected := self.clips.collected) is None:
            taps: list[Tap] = ["embedding", "spectrum", "embedding_scatter"]
            taps += ["frames", "frame_scatter"] if cleans_frames(self.classifier) else []
            collected = self.clips.collect(self.runner, [{}], taps, None if every_clip else SAMPLED_CLIPS)
            self.clips = replace(self.clips, collected=collected)
        return collected

    def _train_task(
        self, runner: Runner, clips: Clips, valid: Loader | None, epochs: int, lr: float, patience: int | None
    ) -> None:
        if tied := [clips.codes[domain] for domain in getattr(self.options.method, "conditional", ())]:
            # Each pair of label and domain is drawn equally often, so the domain no longer gives the label away.
            assert clips.targets is not None and isinstance(clips.loader, DataLoader)
            sampler = WeightedRandomSampler(pair_weights(clips.targets, *tied).tolist(), clips.count)
            batches = BatchSampler(sampler, clips.loader.batch_size or _HEAD_BATCH, drop_last=False)
            clips, patience = replace(clips, loader=with_batches(clips.loader, batches)), None
            runner = runner.for_task(replace(runner.task, class_weights=None))
        gates = set(self.classifier.gate_parameters())
        weights = [weight for weight in runner.model.parameters() if weight.requires_grad and weight not in gates]
        objective = TaskObjective(runner, weights, lr=lr)
        if valid is not None:
            objective = ValidatedObjective(runner, weights, valid, lr=lr, patience=patience)
        settings = {"lr": lr, "validated": valid is not None}
        loop = LoopOptions(self.options.seed, settings, self.checkpoints and self.checkpoints / "task", False)
        with _in_the_targets_units(self.head, runner.task, clips):
            history = train(objective, clips, epochs, loop)
            if isinstance(objective, ValidatedObjective) and patience:
                best = objective.restore_best(history)
                score = describe({objective.score_name: best[objective.score_name]})
                epoch = f"epoch {best['epoch']} of {len(history)}"
                self.notes.append(f"The head keeps its weights of {epoch}, with {score}.")


def _embedded(collected: Collected) -> DataLoader[Any]:
    columns: dict[str, Any] = {"embedding": collected.embeddings[0], "label": collected.columns["label"]}
    return DataLoader(StackDataset(**columns), _HEAD_BATCH, shuffle=True)


def _head_alone(head: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    embedding = batch["embedding"].to(next(head.parameters()).device)
    return head(embedding), embedding


@contextmanager
def _in_the_targets_units(head: nn.Module, task: Task, clips: Clips) -> Iterator[None]:
    """A regression's last layer learns standardised numbers, whatever their size, and takes in the scale afterwards."""
    if not isinstance(task, Regression) or clips.targets is None:
        yield
        return
    last = [module for module in head.modules() if isinstance(module, nn.Linear)][-1]
    mean, deviation = task.targets(clips.targets).nanmean().item(), math.sqrt(task.variance)
    with last.register_forward_hook(lambda _, __, output: output.float() * deviation + mean):
        yield
    last.weight.data *= deviation
    last.bias.data = last.bias.data * deviation + mean
