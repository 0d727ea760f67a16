"""The two stages of a run's training: the task, and then the gates."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, StackDataset

from ..backbones.passt import PaSST
from ..classifier import AudioClassifier
from ..methods.fitting import fit, fit_task
from ..runtime.hardware import Hardware
from ..runtime.passes import run_passes
from ..runtime.runner import prepare
from ..tasks.choice import TaskOptions
from ..wrapper.controls import controller_of
from .options import TrainOptions
from .train_method import method_settings

_HEAD_RATE, _HEAD_BATCH, _HEAD_UPDATES = 1e-2, 128, 1000


def _shared(classifier: AudioClassifier, options: TrainOptions) -> dict[str, Any]:
    return {
        "seed": options.seed,
        "multi_label": classifier.multi_label if classifier.labels else None,
        "class_weights": "balanced" if options.class_weights else None,
        "mixed_precision": options.mixed_precision,
    }


def train_task(
    classifier: AudioClassifier, loader: DataLoader[Any], options: TrainOptions, *, pretrained: bool, **more: Any
) -> None:
    """Train a new head on a pretrained backbone, or the whole of one that has no weights."""
    more |= _shared(classifier, options)
    if not pretrained:
        with _patchout(classifier):
            fit_task(classifier, loader, epochs=options.task_epochs or options.epochs, **more)
        return
    # The backbone stays as it is, so each clip passes through it once.
    runner, task, _ = prepare(
        classifier, loader, (), TaskOptions("label", multi_label=classifier.multi_label), Hardware()
    )
    outputs = run_passes(runner, task, loader, [{}], (), logits=False)
    columns: dict[str, Any] = {"embedding": outputs.embeddings[0], "label": outputs.annotations["label"]}
    batches = DataLoader(StackDataset(**columns), _HEAD_BATCH, shuffle=True)
    controller = controller_of(classifier)
    fit_task(
        controller.model.get_submodule(controller.head_path or ""),
        batches,
        epochs=options.task_epochs or max(10, math.ceil(_HEAD_UPDATES / len(batches))),
        lr=_HEAD_RATE,
        forward=lambda head, batch: (head(batch["embedding"]), batch["embedding"]),
        **more,
    )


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
    return fit(classifier, loader, **method_settings(options, augment), **_shared(classifier, options), **more)
