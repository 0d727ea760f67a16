"""From data and a backbone's name to a classifier with fitted gates."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..backbones.loading import Backbone, load_backbone
from ..classifier import AudioClassifier
from ..data.dataset import Vocabulary
from ..data.manifest import Manifest, read_data
from ..data.text import fold
from ..errors import InputError
from ..evaluation.results import SweepResult
from ..evaluation.sweeping import sweep
from ..files import StrPath, expanded, read_json, write_json
from ..hooks.discovery import discover_blocks
from ..hooks.weights import backbone_fingerprint
from ..methods.adaptation.equalizer import TrainingSpectra
from ..methods.depths.gate import measure_for_adapt
from ..methods.fitting import fit_gates
from ..progress import note, showing
from ..run_storage import CURVE
from ..runtime.batches import Loader
from ..runtime.clips import Clips, check_targets_fit, prepare
from ..runtime.hardware import Hardware
from ..runtime.runner import Runner
from ..tasks.choice import TaskOptions
from ..training.loop import LoopOptions
from ..wrapper.controls import compensated_domains, controller_of
from ..wrapper.model_card import Curve
from ..wrapper.wrapping import wrap_transformer
from .corpus import UNLEARNT_LABELS_KEY, Corpus, task_keywords, usual_seconds, with_unknown_domains, without_labels
from .head import Lesson, make_head, train_from_scratch
from .known_clips import remember_training, seen_codes
from .reading import COLUMNS_KEY, Reading, check_clips
from .train_settings import TrainSettings

# The closing sweep should take a small part of the training's time, and still give figures within a few points.
_MOST_VALID_CLIPS = 1000
_CLOSING_OMEGAS = (0, 0.5, 1)
_CHECKPOINT_VERSION = 1


class Training:
    """What `congater-audio train` does. Building one checks the data and loads the backbone, and `run` trains.

    Args:
        data: A table, a folder, a `DataFrame`, a `Dataset` or a `Manifest`.
        settings: The domains, the backbone and all else.

    Attributes:
        manifest: The data as it was read, with its splits.
        head_is_new: Whether the training makes the head. Otherwise the backbone keeps its own, or has none.
        notes: After `run`, sentences on what was chosen and measured.
        closing_sweep: After `run`, a short sweep of the valid clips, or None if there are none to measure.
    """

    def __init__(self, data: Any, settings: TrainSettings) -> None:
        self.settings = settings
        self.notes: list[str] = []
        self.closing_sweep: SweepResult | None = None

        manifest = _read(data, settings)
        unlearnt_labels = _unlearnt_labels(manifest)
        self.manifest = without_labels(manifest, unlearnt_labels)
        self._seconds = check_clips(self.manifest, for_training=True, one_value=settings.augmented_domains)
        self._backbone = _load_backbone(self.manifest, settings)
        self.head_is_new = bool(self._backbone.labels) and not self._backbone.head_is_trained

        classifier = self._build_classifier()
        if unlearnt_labels:
            classifier.metadata[UNLEARNT_LABELS_KEY] = unlearnt_labels
        self._method = settings.completed_method(classifier.sample_rate, self.manifest.keep)
        reading = Reading(batch_size=settings.batch_size, workers=settings.workers)
        self._corpus = Corpus(classifier, _with_every_domain(self.manifest, settings), reading)
        self._hardware = Hardware(None, settings.mixed_precision)

    def run(
        self, checkpoint: StrPath | None = None, *, overwrite: bool = False, progress: bool = True
    ) -> AudioClassifier:
        """Teach the backbone the task if it does not know it, fit the gates, and return the classifier at ω = 1.

        Args:
            checkpoint: A folder for the state after each epoch. The same training is resumed from there.
            overwrite: Discard a different training in that folder, instead of refusing.
            progress: Show the progress.
        """
        classifier = self._corpus.classifier
        folder = None if checkpoint is None else expanded(checkpoint)
        loader = self._corpus.training_loader(self._seconds)
        valid = _valid_rows(self._corpus.manifest)
        valid_loader = None if valid is None else self._corpus.loader(valid, cache=True)

        with showing(progress and self._hardware.is_main):
            if folder is not None:
                on_main_process(lambda: self._begin_checkpoints(folder, overwrite=overwrite))
            if self.head_is_new:
                labelled_loader = valid_loader if valid is not None and valid.has_labels else None
                self._learn_task(loader, labelled_loader, folder)
            elif self._backbone.head_is_trained:
                self.notes.append("The backbone's own head does this task, and is kept.")
            self._add_gates()
            self._fit_gates(loader, folder)
            remember_training(classifier, self.manifest)
            if valid is None or valid_loader is None:
                self.notes.append("There are no valid clips, so removal could not be measured.")
            else:
                self._sweep(valid, valid_loader, progress=progress)
        classifier.set_omega(dict.fromkeys(self.settings.domains, 1.0))
        return classifier.eval()

    def _build_classifier(self) -> AudioClassifier:
        backbone = self._backbone
        window_seconds = self.settings.seconds
        if window_seconds is None and not backbone.head_is_trained:  # a kept head goes on reading as much as it did
            window_seconds = usual_seconds(self._seconds[self.manifest.table["split"] == "train"])
        return AudioClassifier(
            backbone.frontend,
            backbone.model,
            backbone.labels,
            multi_label=self.manifest.multi_label,
            regression=self.manifest.regression,
            alphabet=backbone.alphabet,
            window_seconds=window_seconds,
            on_frames=self.settings.layer is not None,
            metadata={
                COLUMNS_KEY: asdict(self.manifest.columns),
                "backbone": {"name": backbone.name, "revision": backbone.revision},
            },
        )

    def _prepare(self, loader: Loader) -> tuple[Runner, Clips]:
        """Try the classifier as it now is on one batch, and read every training clip's target and domains."""
        classifier = self._corpus.classifier
        options = TaskOptions(
            target="label" if self.manifest.has_targets else None,
            multi_label=classifier.multi_label if classifier.labels else None,
            class_weights="balanced" if self.settings.class_weights else None,
        )
        domains = self.settings.domains
        runner, _, clips = prepare(classifier, loader, domains, options, self._hardware, keep=self._method.columns())
        return runner, clips

    def _learn_task(self, loader: Loader, valid_loader: Loader | None, folder: Path | None) -> None:
        classifier = self._corpus.classifier
        runner, clips = self._prepare(loader)
        lesson = Lesson(runner, clips, valid_loader, self.settings, folder and folder / "task")
        if self._backbone.pretrained:
            classifier.backbone, sentence = make_head(classifier.backbone, lesson)
            self.notes.append(sentence)
        else:
            train_from_scratch(classifier, lesson)

    def _add_gates(self) -> None:
        settings = self.settings
        model = self._corpus.classifier.backbone
        depth = settings.layer or len(discover_blocks(model))
        gated_count = settings.last_blocks or self._method.blocks_to_gate(depth)
        torch.manual_seed(settings.seed)  # a resumed training has drawn fewer numbers up to here
        wrap_transformer(model, settings.domains, blocks=range(depth)[-gated_count:], rank=settings.rank)

    def _fit_gates(self, loader: Loader, folder: Path | None) -> None:
        classifier = self._corpus.classifier
        runner, clips = self._prepare(loader)
        options = LoopOptions(self.settings.seed, {}, folder and folder / "gates", compile=False, notes=self.notes)
        classifier.metadata["history"] = fit_gates(self._method, runner, clips, options)
        has_statistics = bool(controller_of(classifier).statistics) or measure_for_adapt(runner, clips)
        if not has_statistics:  # `adapt` then fits an equaliser
            classifier.training_spectra = TrainingSpectra.of(runner, loader).stored()

    def _sweep(self, valid: Manifest, loader: Loader, *, progress: bool) -> None:
        """Measure the dials on the valid clips. The classifier keeps the curve for its model card."""
        classifier = self._corpus.classifier
        try:
            result = sweep(
                classifier,
                loader,
                omegas=_CLOSING_OMEGAS,
                probe="linear",
                keep=valid.keep,
                names=self._corpus.names,
                seen=seen_codes(classifier, self._corpus.vocabulary.domains),
                progress=progress,
                **task_keywords(valid),
            )
        except InputError as error:  # the gates are worth more than their table
            self.notes.append(f"Removal could not be measured. {error}")
            return
        compensating = compensated_domains(classifier)
        self.notes += [reason for domain, reason in result.unmeasured.items() if domain not in compensating]
        self.notes += result.headlines
        self.closing_sweep = replace(
            result,
            notes=[f"{result.notes[0]} These were the valid clips."],
            warnings=[warning for warning in result.warnings if warning not in result.unmeasured.values()],
        )
        classifier.metadata[CURVE] = asdict(Curve.of(self.closing_sweep))

    def _begin_checkpoints(self, folder: Path, *, overwrite: bool) -> None:
        """Write down what this training is, unless the folder holds the same one already."""
        path = folder / "settings.json"
        identity = self._identity()
        if path.exists() and any(folder.glob("*/*.pt")):
            stored = read_json(path, newest_version=_CHECKPOINT_VERSION)
            differences = [name for name, value in identity.items() if stored.get(name) != value]
            if not differences:
                note(f"Resuming the unfinished training in {folder}.")
                return
            if not overwrite:
                raise InputError(
                    f"{folder} holds an unfinished training that differs in: {', '.join(differences)}. "
                    "Repeat that training to resume it, choose another folder, or discard it with overwrite=True."
                )
            for stage in ("task", "gates"):
                shutil.rmtree(folder / stage, ignore_errors=True)
        write_json(path, identity)

    def _identity(self) -> dict[str, Any]:
        """Describe what a resumed training must share. Audio and weights count by content, not by their names."""
        manifest = self.manifest
        settings = asdict(self.settings) | self.settings.method.described()
        del settings["workers"], settings["fit_options"]
        responses: Iterable[Path] = ()
        if self.settings.impulse_responses is not None:
            responses = filter(Path.is_file, expanded(self.settings.impulse_responses).rglob("[!.]*"))
        table = manifest.table.drop(columns="path").to_csv()
        identity = settings | {
            "format_version": _CHECKPOINT_VERSION,
            "augment": self.settings.augment,
            "manifest": hashlib.sha256(table.encode()).hexdigest(),
            "transcripts": hashlib.sha256(json.dumps(manifest.transcripts()).encode()).hexdigest(),
            "audio": _digest_of_files(map(Path, manifest.select("train").table["path"])),
            "response files": _digest_of_files(sorted(responses)),
            "backbone weights": backbone_fingerprint(self._backbone.model, None)["signs"],
        }
        return json.loads(json.dumps(identity))  # in the form in which it is read back


def on_main_process(action: Callable[[], object]) -> None:
    """Do something in the main process only. The others wait for it, and fail with it instead of going on alone."""
    hardware = Hardware()
    failure = None
    if hardware.is_main:
        try:
            action()
        except (InputError, OSError) as error:
            failure = error
    failure = hardware.from_all(failure)[0]
    if failure is not None:
        raise failure


def _read(data: Any, settings: TrainSettings) -> Manifest:
    without_column = settings.augmented_domains if settings.one_recorder else ()
    domains = [domain for domain in settings.domains if domain not in without_column]
    manifest = read_data(data, settings.columns, domains, multi_label=settings.multi_label, seed=settings.seed)
    missing = [domain for domain in domains if domain not in manifest.domains]
    if missing:
        raise InputError(f"The Manifest was read without the domain {missing[0]!r}. Name it in read_manifest.")
    target_column = manifest.columns.text or manifest.columns.label
    if target_column is not None and not manifest.has_targets:
        raise InputError(f"The column {target_column!r} is empty. Fill it in, or train with label=None.")
    if manifest.multi_label and "train" in manifest.splits:  # `prepare` would refuse only after the backbone has loaded
        train = manifest.select("train")
        check_targets_fit(len(train), len(Vocabulary.of(train).labels))
    return manifest


def _unlearnt_labels(manifest: Manifest) -> list[str]:
    """Find the classes that only held-out clips have. Another spelling of a training class is left for the checks."""
    labels = manifest.table["label"]
    learnt = set(labels[manifest.table["split"] == "train"].map(fold)) - {""}
    if manifest.multi_label or manifest.regression or len(learnt) < 2:
        return []
    return sorted(label for label in labels.unique() if label and fold(label) not in learnt)


def _load_backbone(manifest: Manifest, settings: TrainSettings) -> Backbone:
    labels = Vocabulary.of(manifest).labels if manifest.has_labels else None
    torch.manual_seed(settings.seed)
    backbone = load_backbone(
        settings.backbone,
        labels,
        multi_label=manifest.multi_label,
        regression=manifest.regression,
        ctc=manifest.text_column is not None,
        revision=settings.revision,
        new_head=settings.new_head,
    )
    if labels is None and not backbone.pretrained:
        raise InputError(f"{settings.backbone} has no weights and there are no labels to train it on. Choose another.")
    depth = len(discover_blocks(backbone.model))
    if settings.layer is not None and not 1 <= settings.layer <= depth:
        raise InputError(f"layer= is {settings.layer}, and {settings.backbone} has {depth} blocks, counted from 1.")
    return backbone


def _with_every_domain(manifest: Manifest, settings: TrainSettings) -> Manifest:
    """Give the manifest exactly the training's domains, in their order."""
    without_column = settings.augmented_domains if settings.one_recorder else ()
    return replace(with_unknown_domains(manifest, without_column), domains=tuple(settings.domains))


def _valid_rows(manifest: Manifest) -> Manifest | None:
    """A training is never watched on `test`, which is kept for the user's own report."""
    if "valid" not in manifest.splits:
        return None
    valid = manifest.select("valid")
    if len(valid) <= _MOST_VALID_CLIPS:
        return valid
    return valid.take(valid.table.sample(_MOST_VALID_CLIPS, random_state=0).index)


def _digest_of_files(paths: Iterable[Path]) -> str:
    @cache  # many segments may share one long file
    def digest(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    return hashlib.sha256(b"".join(map(digest, paths))).hexdigest()
