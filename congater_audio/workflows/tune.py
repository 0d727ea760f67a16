"""Choosing a run's ω from the labelled clips of a manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..classifier import AudioClassifier
from ..data.dataset import Vocabulary
from ..data.manifest import Manifest
from ..defaults import OMEGAS
from ..errors import InputError
from ..evaluation.settings import checked_values, grid_of
from ..evaluation.tuning import Tuning, tune_omega
from ..files import StrPath
from ..methods.adaptation.adapting import adapted_dials, matching_omega
from ..methods.adaptation.recordings import reference_of, spectra_of_files
from ..runtime.hardware import Hardware
from ..wrapper.controls import chosen_domains
from ..wrapper.saving import save_gates
from .corpus import check_clips, loader_for, read_for_run


@dataclass(frozen=True)
class Match:
    """The choice among a run's adapted dials, for clips without labels."""

    omega: dict[str, float]
    current: dict[str, float]
    needing_labels: list[str]
    clips: int
    doubt: str | None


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
) -> tuple[Tuning | Match, str]:
    """Tune on the matching rows of `split`, and return the result and the split that was used.

    By default that is `valid`, or `test` if no `valid` row matches: the model already fits its training clips.
    """
    if store and not Path(run).expanduser().is_dir():
        raise InputError(f"ω can be stored in a local run only, and {run} is no folder. Download the run first.")
    classifier = AudioClassifier.from_pretrained(run)
    tuned, values = chosen_domains(classifier, domains), checked_values(omegas)
    matching = read_for_run(classifier, run, manifest_path, (), columns or {}, ["label"]).select(where=where)
    split = split or next((name for name in ("valid", "test") if name in matching.splits), None)
    if split is None:
        raise InputError("Only training clips match, and the model already fits those. Use others, or --split train.")
    clips = matching.select(split)
    tuning: Tuning | Match
    if classifier.task != "embedding" and clips.has_targets:
        grid_of({}, tuned, values)  # refused before any audio is read
        check_clips(clips, for_training=False)
        loader = loader_for(classifier, clips, Vocabulary.of(clips, classifier.labels), workers=0)
        tuning = tune_omega(
            classifier, loader, domains=tuned, omegas=values, multi_label=classifier.multi_label, **options
        )
    else:
        tuning = _match(classifier, clips, tuned, values)
    if store and tuning.omega != tuning.current and Hardware().is_main:
        save_gates(classifier, Path(run).expanduser(), head=False)
    return tuning, split


def _match(classifier: AudioClassifier, clips: Manifest, tuned: Sequence[str], values: Sequence[float]) -> Match:
    """Confidence on unlabelled clips says little about accuracy, so only the dials of `adapt` can be chosen."""
    if not (dials := {name: gate for name, gate in adapted_dials(classifier).items() if name in tuned}):
        lack = (
            "None of these clips has a label" if classifier.task != "embedding" else "This run has no task to tune for"
        )
        raise InputError(
            f"{lack}. Tuning needs labels for all dials but those that `adapt` adds. Label a few clips, choose ω from "
            "a sweep, or run congater-audio adapt on the clips as they are."
        )
    check_clips(clips, for_training=False)
    current, reference = classifier.get_omega(), reference_of(classifier)
    spectra = spectra_of_files(classifier, clips.recordings(), reference)
    classifier.set_omega(matching_omega(dials, spectra, reference.spectrum, values))
    left = [name for name in tuned if name not in dials]
    return Match(classifier.get_omega(), current, left, len(spectra.means), reference.spectrum.doubt(spectra))
