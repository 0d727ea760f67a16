"""The clips on which a training is watched, and the short sweep that it ends with."""

from dataclasses import replace

from ..classifier import AudioClassifier
from ..data.manifest import Manifest
from ..evaluation.results import SweepResult
from ..evaluation.sweeping import sweep
from ..runtime.batches import Loader

_MOST_CLIPS = 1000
_OMEGAS = (0, 0.5, 1)


def valid_clips(manifest: Manifest) -> Manifest | None:
    """Never `test`, which is kept for the user's own report."""
    if "valid" not in manifest.splits:
        return None
    table = manifest.select("valid").table
    return replace(manifest, table=table if len(table) <= _MOST_CLIPS else table.sample(_MOST_CLIPS, random_state=0))


def closing_sweep(classifier: AudioClassifier, valid: Manifest, loader: Loader, *, progress: bool) -> SweepResult:
    result = sweep(
        classifier,
        loader,
        omegas=_OMEGAS,
        probe="linear",
        target="label" if valid.has_targets else None,
        multi_label=classifier.multi_label,
        progress=progress,
    )
    return replace(result, notes=[f"Measured on {len(valid):,} valid clips, with linear probes only.", *result.notes])
