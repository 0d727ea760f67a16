"""From a manifest and a backbone's name to a run folder."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from ..backbones.loading import Backbone, load_backbone
from ..classifier import AudioClassifier
from ..data.dataset import Vocabulary
from ..data.manifest import Manifest
from ..errors import InputError
from ..evaluation.results import SweepResult
from ..files import StrPath, expanded
from ..hooks.discovery import discover_blocks
from ..hooks.weights import backbone_fingerprint
from ..methods.adaptation.reference import Reference
from ..progress import showing
from ..run_storage import SPLIT_WAS_MADE
from ..runtime.hardware import Hardware
from ..wrapper.controls import controller_of
from ..wrapper.wrapping import wrap_transformer
from . import run_folder
from .corpus import UNLEARNT_LABELS, check_clips, loader_for, read_columns, unlabelled, unlearnt_labels, usual_seconds
from .options import TrainOptions
from .stages import Stages
from .stored_split import split_rows
from .train_method import check_options, check_size, method_for, recoloured_domains
from .validation import closing_sweep, valid_clips


def train_run(
    manifest_path: StrPath,
    out: StrPath,
    options: TrainOptions,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    on_checked: Callable[[Manifest], None] = lambda manifest: None,
    on_swept: Callable[[SweepResult], None] | None = None,
    say: Callable[[str], None] = lambda text: None,
    progress: bool = True,
) -> AudioClassifier:
    """Check the data, train the task if the backbone does not know it, train the gates and store the run.

    With `on_swept`, the training ends with a short sweep of the valid clips, which the run keeps for its model card.
    """
    run, hardware = expanded(out), Hardware()
    run_folder.refuse_finished(run, overwrite=overwrite)
    check_options(options)
    columnless = recoloured_domains(options) if options.one_recorder else ()
    in_table = tuple(domain for domain in options.domains if domain not in columnless)
    manifest = read_columns(
        manifest_path, options.columns, in_table, multi_label=options.multi_label, seed=options.seed
    )
    if options.columns.label is not None and not manifest.has_labels:
        raise InputError(f"The column {options.columns.label!r} is empty. Fill it in, or train with --no-labels.")
    if options.columns.text is not None and not manifest.has_targets:
        raise InputError(f"The column {options.columns.text!r} is empty. Fill it in, or train with --no-labels.")
    unlearnt = unlearnt_labels(manifest)
    manifest = unlabelled(manifest, unlearnt)
    check_size(manifest)
    lengths = check_clips(manifest, one_value=recoloured_domains(options))
    if hardware.is_main:
        on_checked(manifest)
    manifest = replace(manifest, table=manifest.table.assign(**dict.fromkeys(columnless, "")), domains=options.domains)

    torch.manual_seed(options.seed)
    labels = Vocabulary.of(manifest).labels if manifest.has_labels else None
    backbone = load_backbone(
        options.backbone,
        labels,
        multi_label=manifest.multi_label,
        revision=options.revision,
        regression=manifest.regression,
        ctc=options.columns.text is not None,
    )
    if labels is None and not backbone.pretrained:
        raise InputError(f"{options.backbone} has no weights and there are no labels to train it on. Choose another.")
    classifier = build_classifier(backbone, manifest, lengths, options)
    classifier.metadata |= {UNLEARNT_LABELS: unlearnt} if unlearnt else {}
    method = method_for(options, classifier.sample_rate, manifest.keep)
    vocabulary, valid = Vocabulary.of(manifest, classifier.labels), valid_clips(manifest)
    loader = loader_for(
        classifier,
        manifest.select("train"),
        vocabulary,
        seconds=min(classifier.window_samples / classifier.sample_rate, float(lengths.max()) + 0.01),
        batch_size=options.batch_size,
        workers=workers,
        shuffle=True,
        cache=True,
    )
    watched = None if valid is None else loader_for(classifier, valid, vocabulary, workers=workers, cache=True)
    settings = _settings(options, manifest, backbone)

    def claim() -> None:
        held.enter_context(run_folder.locked(run))
        run_folder.refuse_finished(run, overwrite=overwrite)  # another training may have finished meanwhile
        if run_folder.begin(run, settings, overwrite=overwrite):
            say(f"Resuming the unfinished training in {run}.")

    def store() -> None:
        with run_folder.finishing(run) as folder:
            if manifest.split_was_made:
                controller_of(classifier).known_clips = split_rows(manifest)
            classifier.save_pretrained(folder)

    with ExitStack() as held, showing(progress and hardware.is_main):
        _on_main_process(hardware, claim)
        stages = Stages(classifier, loader, replace(options, method=method), run_folder.checkpoint_folder(run))
        if backbone.head_is_trained:
            say(f"The backbone's own head {'knows these labels' if labels else 'transcribes'} and is kept.")
        elif labels is not None:
            train_task = stages.train_head if backbone.pretrained else stages.train_from_scratch
            train_task(watched if valid is not None and valid.has_labels else None)
        classifier.metadata["history"] = stages.train_gates()
        classifier.training_spectra = Reference.of(stages.runner, stages.collected()).stored()
        result = None if on_swept is None else closing_sweep(classifier, valid, watched, stages.notes, progress)
        if hardware.is_main:
            store()
            if on_swept is not None and result is not None:
                on_swept(result)
            for sentence in stages.notes:
                say(sentence)
    return classifier.eval()


def _on_main_process(hardware: Hardware, action: Callable[[], None]) -> None:
    """The other processes wait for it, and fail with it instead of going on alone."""
    failure = None
    if hardware.is_main:
        try:
            action()
        except (InputError, OSError) as error:
            failure = error
    if (failure := hardware.from_all(failure)[0]) is not None:
        raise failure


def _settings(options: TrainOptions, manifest: Manifest, backbone: Backbone) -> dict[str, Any]:
    """What a resumed training must share. Audio and weights count by content, since a name can stand for others."""
    responses = expanded(options.impulse_responses).rglob("[!.]*") if options.impulse_responses else ()
    return json.loads(json.dumps(asdict(options) | options.method.described() | {"method": None})) | {
        "manifest": hashlib.sha256(manifest.table.drop(columns="path").to_csv().encode()).hexdigest(),
        "transcripts": hashlib.sha256(json.dumps(manifest.transcripts()).encode()).hexdigest(),
        "audio": _digest(map(Path, manifest.select("train").table["path"])),
        "response files": _digest(sorted(filter(Path.is_file, responses))),
        "backbone weights": backbone_fingerprint(backbone.model, None)["signs"],
    }


def _digest(paths: Iterable[Path]) -> str:
    @cache
    def of_file(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return hashlib.sha256(b"".join(map(of_file, paths))).hexdigest()


def build_classifier(
    backbone: Backbone, manifest: Manifest, lengths: pd.Series, options: TrainOptions
) -> AudioClassifier:
    depth = len(discover_blocks(backbone.model))
    if options.layer is not None and options.layer > depth:
        raise InputError(f"--layer is {options.layer}, and {options.backbone} has {depth} blocks, counted from 1.")
    depth = options.layer or depth
    blocks = range(depth)[-(options.last_blocks or options.method.blocks_to_gate(depth)) :]
    wrap_transformer(backbone.model, options.domains, blocks=blocks, rank=options.rank)
    seconds = options.seconds
    if seconds is None and not backbone.head_is_trained:  # a kept head goes on reading as much as it used to
        seconds = usual_seconds(lengths[manifest.table["split"] == "train"])
    return AudioClassifier(
        backbone.frontend,
        backbone.model,
        backbone.labels,
        multi_label=manifest.multi_label,
        window_seconds=seconds,
        regression=manifest.regression,
        alphabet=backbone.alphabet,
        on_frames=options.layer is not None,
        metadata={
            "columns": asdict(options.columns.to_store(manifest)),
            SPLIT_WAS_MADE: manifest.split_was_made,
            "backbone": {"name": backbone.name, "revision": backbone.revision},
        },
    )
