"""From a manifest and a backbone's name to a run folder."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from ..analysis.passes import run_passes
from ..backbones.loading import Backbone, load_backbone
from ..backbones.passt import PaSST
from ..classifier import AudioClassifier
from ..data.augment import FreqMixStyle, ImpulseResponses, RandomEqualizer
from ..data.checks import check_manifest
from ..data.dataset import Vocabulary
from ..data.limits import check_clip_seconds
from ..data.manifest import Manifest
from ..errors import InputError
from ..files import StrPath
from ..gating.controls import controller_of
from ..gating.discovery import discover_blocks
from ..gating.wrapping import wrap_transformer
from ..training.engine import Engine
from ..training.fitting import check_method, fit, fit_task
from ..training.job import inspect_job
from . import run_folder
from .corpus import Columns, loader_for, save_split

_USUAL_SECONDS = 10.0
_HEAD_RATE, _HEAD_BATCH, _HEAD_UPDATES = 1e-2, 128, 1000


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of `congater-audio train`; None stands for a default that depends on the data."""

    domains: tuple[str, ...]
    backbone: str
    columns: Columns = field(default_factory=Columns)
    multi_label: bool | None = None
    seed: int = 0
    epochs: int | None = None
    task_epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seconds: float | None = None
    mode: Literal["frozen", "joint"] = "frozen"
    objective: Literal["robust", "paper"] | None = None
    rank: int | None = None
    last_blocks: int | None = None
    augment: tuple[str, ...] = ("eq",)
    augment_domains: tuple[str, ...] | None = None
    impulse_responses: str | None = None
    conditional: tuple[str, ...] = ()
    class_weights: bool = False
    mixed_precision: Literal["no", "bf16", "fp16"] | None = None

    @property
    def follows_paper(self) -> bool:
        return self.objective == "paper" or self.mode == "joint"


def train_run(
    manifest_path: StrPath,
    out: StrPath,
    options: TrainOptions,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    on_checked: Callable[[Manifest], None] = lambda manifest: None,
    say: Callable[[str], None] = lambda text: None,
    progress: bool = True,
) -> AudioClassifier:
    """Check the data, teach the task if the backbone does not know it, train the gates and store the run."""
    run, engine = Path(out).expanduser(), Engine()
    run_folder.refuse_finished(run, overwrite=overwrite)
    _check_options(options)
    manifest = options.columns.read(manifest_path, options.domains, multi_label=options.multi_label, seed=options.seed)
    if options.columns.label is not None and not manifest.has_labels:
        raise InputError(f"The column {options.columns.label!r} is empty. Fill it in, or train with --no-labels.")
    lengths = check_manifest(manifest)
    if engine.is_main:
        on_checked(manifest)

    torch.manual_seed(options.seed)
    labels = Vocabulary.of(manifest).labels if manifest.has_labels else None
    backbone = load_backbone(options.backbone, labels, multi_label=manifest.multi_label)
    if labels is None and not backbone.pretrained:
        raise InputError(f"{options.backbone} has no weights and there are no labels to teach it. Choose another.")
    classifier = build_classifier(backbone, manifest, lengths, options)
    augment = augmentations(options, classifier.sample_rate)
    loader = loader_for(
        classifier,
        manifest.select("train"),
        Vocabulary.of(manifest, classifier.labels),
        seconds=min(classifier.window_samples / classifier.sample_rate, float(lengths.max()) + 0.01),
        batch_size=options.batch_size,
        workers=workers,
        shuffle=True,
        cache=True,
    )
    with engine.accelerator.main_process_first():
        if run_folder.begin(run, _settings(options, manifest), overwrite=overwrite) and engine.is_main:
            say(f"Resuming the unfinished training in {run}.")

    checkpoints = run_folder.checkpoint_folder(run)
    if backbone.head_is_trained:
        say("The backbone's own head knows these labels and is kept.")
    elif labels is not None:
        teach(
            classifier,
            loader,
            options,
            pretrained=backbone.pretrained,
            checkpoint=checkpoints / "task",
            progress=progress,
        )
    classifier.metadata["history"] = train_gates(
        classifier, loader, options, augment, checkpoint=checkpoints / "gates", progress=progress
    )
    if engine.is_main:
        run_folder.retire_previous(run)
        if manifest.split_was_made:
            save_split(manifest, manifest_path, run)
        classifier.save_pretrained(run)
        run_folder.finish(run)
    return classifier.eval()


def _check_options(options: TrainOptions) -> None:
    if options.seconds is not None:
        check_clip_seconds(options.seconds)
    augmented = options.augment_domains or ()
    check_method(
        options.mode, options.objective, conditional=options.conditional, augment=augmented, trained=options.domains
    )


def _settings(options: TrainOptions, manifest: Manifest) -> dict[str, Any]:
    rows = hashlib.sha256(manifest.table.drop(columns="path").to_csv().encode()).hexdigest()
    return json.loads(json.dumps(asdict(options))) | {"manifest": rows}


def build_classifier(
    backbone: Backbone, manifest: Manifest, lengths: pd.Series, options: TrainOptions
) -> AudioClassifier:
    blocks = None
    if options.last_blocks is not None:
        blocks = range(len(discover_blocks(backbone.model)))[-options.last_blocks :]
    wrap_transformer(backbone.model, options.domains, blocks=blocks, rank=options.rank)
    seconds = options.seconds
    if seconds is None and not backbone.head_is_trained:  # a kept head goes on hearing as much as it used to
        seconds = min(_USUAL_SECONDS, math.ceil(100 * lengths[manifest.table["split"] == "train"].max()) / 100)
    return AudioClassifier(
        backbone.frontend,
        backbone.model,
        backbone.labels,
        multi_label=manifest.multi_label,
        window_seconds=seconds,
        metadata={"columns": asdict(options.columns)},
    )


def augmentations(options: TrainOptions, sample_rate: int) -> dict[str, nn.Module]:
    known: dict[str, Callable[[], nn.Module]] = {
        "eq": lambda: RandomEqualizer(sample_rate),
        "mixstyle": FreqMixStyle,
    }
    if unknown := set(options.augment) - {*known, "none"}:
        raise InputError(f"Unknown augmentation {min(unknown)!r}. Choose among: {', '.join(known)}, none.")
    steps = [known[name]() for name in options.augment if name != "none"]
    if options.impulse_responses is not None:
        steps.insert(0, ImpulseResponses(options.impulse_responses, sample_rate, p=0.6))
    domains = options.augment_domains
    if domains is None:
        domains = () if options.follows_paper else tuple(name for name in options.domains if name.lower() == "device")
    if not domains and (options.impulse_responses is not None or "mixstyle" in options.augment):
        raise InputError("No domain is set to be augmented. Name the microphone's domain with --augment-domain.")
    return {domain: nn.Sequential(*steps) for domain in domains if steps}


def _shared(classifier: AudioClassifier, options: TrainOptions) -> dict[str, Any]:
    return {
        "seed": options.seed,
        "multi_label": classifier.multi_label if classifier.labels else None,
        "class_weights": "balanced" if options.class_weights else None,
        "mixed_precision": options.mixed_precision,
    }


def teach(
    classifier: AudioClassifier, loader: DataLoader[Any], options: TrainOptions, *, pretrained: bool, **more: Any
) -> None:
    """Train a new head on a pretrained backbone, or the whole of one that has no weights."""
    more |= _shared(classifier, options)
    if not pretrained:
        with _patchout(classifier):
            fit_task(classifier, loader, epochs=options.task_epochs or options.epochs, **more)
        return
    # The backbone stays as it is, so each clip passes through it once.
    job = inspect_job(
        classifier,
        loader,
        Engine(),
        (),
        target="label",
        forward=None,
        multi_label=classifier.multi_label,
        loss=None,
        metric=None,
    )
    outputs = run_passes(job, loader, [{}], (), logits=False)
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
    return fit(
        classifier,
        loader,
        mode=options.mode,
        objective=options.objective,
        epochs=options.epochs,
        lr=options.lr,
        augment=augment,
        conditional=options.conditional,
        **_shared(classifier, options),
        **more,
    )
