"""Choosing a run's ω from the labelled clips of a manifest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..classifier import AudioClassifier
from ..data.checks import check_manifest
from ..data.dataset import Vocabulary
from ..defaults import OMEGAS
from ..errors import InputError
from ..evaluation.settings import checked_values, grid_of
from ..evaluation.tuning import Tuning, tune_omega
from ..files import StrPath
from ..wrapper.controls import chosen_domains
from ..wrapper.saving import save_gates
from .corpus import loader_for, read_for_run


def tune_run(
    run: StrPath,
    manifest_path: StrPath,
    *,
    where: Mapping[str, str] | None = None,
    split: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    store: bool = False,
    domains: Sequence[str] | None = None,
    omegas: Sequence[float] = OMEGAS,
    **options: Any,
) -> tuple[Tuning, str]:
    """Tune on the matching rows of `split`, and return the result and the split that was used.

    By default that is `valid`, or `test` if no `valid` row matches: the model already fits its training clips.
    """
    if store and not Path(run).expanduser().is_dir():
        raise InputError(f"ω can be stored in a local run only, and {run} is no folder. Download the run first.")
    classifier = AudioClassifier.from_pretrained(run)
    if not classifier.labels:
        raise InputError("This run has no task to tune for. Choose ω from a sweep.")
    grid_of({}, chosen_domains(classifier, domains), checked_values(omegas))  # refused before any audio is read
    matching = read_for_run(classifier, run, manifest_path, (), columns or {}).select(where=where)
    split = split or next((name for name in ("valid", "test") if name in matching.splits), None)
    if split is None:
        raise InputError("Only training clips match, and the model already fits those. Use others, or --split train.")
    clips = matching.select(split)
    check_manifest(clips, for_training=False)
    loader = loader_for(classifier, clips, Vocabulary.of(clips, classifier.labels), workers=0)
    tuning = tune_omega(
        classifier, loader, domains=domains, omegas=omegas, multi_label=classifier.multi_label, **options
    )
    if store and tuning.changed:
        save_gates(classifier, Path(run).expanduser(), head=False)
    return tuning, split
