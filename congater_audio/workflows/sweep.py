"""A run's sweep on one split of a manifest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..classifier import AudioClassifier
from ..data.dataset import Vocabulary
from ..defaults import OMEGAS, SWEPT_SPLIT
from ..evaluation.results import SweepResult
from ..evaluation.settings import settings_of
from ..evaluation.sweeping import sweep
from ..files import StrPath
from ..wrapper.controls import chosen_domains, compensated_domains
from .audit import labels_in, task_options
from .corpus import check_clips, loader_for, read_for_run


def sweep_run(
    run: StrPath,
    manifest_path: StrPath,
    *,
    split: str = SWEPT_SPLIT,
    domains: list[str] | None = None,
    columns: Mapping[str, Any] | None = None,
    workers: int | None = None,
    omegas: Sequence[float] = OMEGAS,
    grid: bool = False,
    **options: Any,
) -> SweepResult:
    """`columns` changes those that the run was trained with; `options` go to `sweep`."""
    classifier = AudioClassifier.from_pretrained(run)
    turned = chosen_domains(classifier, domains)
    settings_of(turned, omegas, grid=grid)  # refuses too large a grid before any audio is read
    manifest = read_for_run(classifier, run, manifest_path, turned, columns or {}, compensated_domains(classifier))
    scored = manifest.select(split)
    check_clips(manifest, for_training=False)
    vocabulary = Vocabulary.of(manifest, classifier.labels or labels_in(manifest))
    has_train = "train" in manifest.splits and scored.splits != ("train",)
    return sweep(
        classifier,
        loader_for(classifier, scored, vocabulary, workers=workers),
        loader_for(classifier, manifest.select("train"), vocabulary, workers=workers) if has_train else None,
        domains=turned,
        omegas=omegas,
        grid=grid,
        keep=manifest.keep,
        names={"label": vocabulary.labels, **vocabulary.domains},
        **task_options(scored),
        **options,
    )


def default_folder(run: StrPath, split: str) -> Path:
    """Inside a local run; for a hub id, in the working directory."""
    folder = Path(run).expanduser()
    return (folder if folder.is_dir() else Path()) / f"sweep-{split.strip().lower()}"
