"""What the benchmarks of removal and of new recorders share: `train`'s two stages, with every result kept on disk."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import congater_audio as congater
from congater_audio.runtime.clips import prepare
from congater_audio.runtime.collected import Collected
from congater_audio.runtime.hardware import Hardware
from congater_audio.tasks.choice import TaskOptions
from congater_audio.workflows.corpus import loader_for, read_columns
from congater_audio.workflows.options import TrainOptions
from congater_audio.workflows.stages import Stages
from congater_audio.workflows.train import build_classifier
from congater_audio.workflows.train_method import method_for


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    """So that a second call computes only what is missing."""
    if not path.exists():
        result = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(result, path)
    return torch.load(path)


class Corpus:
    """One rendering of a corpus, and one model that knows its task, which every method starts from."""

    def __init__(self, folder: Path, out: Path, options: TrainOptions) -> None:
        self.folder, self.out, self.options = folder, out / folder.resolve().name, options
        self.manifest = self.read("manifest.csv", options.columns.label)
        self.vocabulary = congater.Vocabulary.of(self.manifest)

    def read(self, name: str, label: str | None) -> congater.Manifest:
        columns = replace(self.options.columns, label=label)
        return read_columns(self.folder / name, columns, self.options.domains, multi_label=None, seed=0)

    def untrained(self, options: TrainOptions) -> congater.AudioClassifier:
        torch.manual_seed(options.seed)
        backbone = congater.load_backbone(options.backbone, self.vocabulary.labels or None)
        lengths = congater.check_manifest(self.manifest.select("train"), for_training=False)
        return build_classifier(backbone, self.manifest.select("train"), lengths, options)

    def training_clips(self, classifier: congater.AudioClassifier, manifest: congater.Manifest | None = None) -> Any:
        train = (manifest or self.manifest).select("train")
        return loader_for(classifier, train, self.vocabulary, workers=0, shuffle=True, cache=True)

    def without_gates(self) -> congater.AudioClassifier:
        """No head stops early here: `valid` holds microphones that the model must not have been chosen on."""
        run = self.out / f"task-{self.options.columns.label}"
        if not (run / "run.json").exists():
            classifier = self.untrained(self.options)
            if classifier.labels:
                stages = Stages(classifier, self.training_clips(classifier), self.options)
                (stages.train_from_scratch if self.options.backbone == "passt-mini" else stages.train_head)(None)
            classifier.save_pretrained(run)
        return congater.AudioClassifier.from_pretrained(run)

    def with_gates(self, name: str, **changes: Any) -> congater.AudioClassifier:
        """What `congater-audio train` gives with these options."""
        if not (self.out / name / "run.json").exists():
            options, manifest = replace(self.options, **changes), self.manifest
            classifier = self.untrained(options)
            classifier.backbone.load_state_dict(congater.unwrap(self.without_gates().backbone).state_dict(), False)
            if options.one_recorder:
                manifest = replace(manifest, table=manifest.table.assign(device=""))
            options = replace(options, method=method_for(options, classifier.sample_rate, manifest.keep))
            Stages(classifier, self.training_clips(classifier, manifest), options).train_gates()
            classifier.save_pretrained(self.out / name)
        return congater.AudioClassifier.from_pretrained(self.out / name)


def passes(
    classifier: congater.AudioClassifier,
    clips: congater.Manifest,
    vocabulary: congater.Vocabulary,
    settings: list[dict[str, float]],
) -> Collected:
    loader = loader_for(classifier, clips, vocabulary, workers=0)
    options = TaskOptions("label" if vocabulary.labels else None, "single_label")
    runner, task, _ = prepare(classifier, loader, clips.domains, options, Hardware())
    return runner.collect(loader, settings, columns=[task.key, *clips.domains])


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|{' --- |' * (len(columns) + 1)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row.get(column, '') for column in columns)} |", flush=True)


def mean_and_range(values: list[float], digits: int = 0) -> str:
    """Shares, as percentages."""
    low, mean, high = (f"{100 * value:.{digits}f}" for value in (min(values), sum(values) / len(values), max(values)))
    return mean if len(values) == 1 else f"{mean} ({low} to {high})"
