"""The clips on which a training is watched, and the short sweep that it ends with."""

from dataclasses import asdict, replace

from ..classifier import AudioClassifier
from ..data.manifest import Manifest
from ..errors import InputError
from ..evaluation.results import SweepResult
from ..evaluation.sweeping import sweep
from ..run_storage import CURVE
from ..runtime.batches import Loader
from ..wrapper.controls import compensated_domains
from ..wrapper.model_card import Curve
from .audit import task_options

_MOST_CLIPS = 1000
_OMEGAS = (0, 0.5, 1)


def valid_clips(manifest: Manifest) -> Manifest | None:
    """Never `test`, which is kept for the user's own report."""
    if "valid" not in manifest.splits:
        return None
    table = manifest.select("valid").table
    return replace(manifest, table=table if len(table) <= _MOST_CLIPS else table.sample(_MOST_CLIPS, random_state=0))


def closing_sweep(
    classifier: AudioClassifier, valid: Manifest | None, loader: Loader | None, notes: list[str], progress: bool
) -> SweepResult | None:
    """The run keeps it for its model card. `notes` gets what ω = 1 did, and all that could not be measured."""
    if valid is None or loader is None:
        notes.append("There are no valid clips, so removal could not be measured.")
        return None
    try:
        options = task_options(valid)
        result = sweep(
            classifier, loader, omegas=_OMEGAS, probe="linear", keep=valid.keep, progress=progress, **options
        )
    except InputError as error:  # the gates are worth more than their table
        notes.append(f"Removal could not be measured. {error}")
        return None
    classifier.metadata[CURVE] = asdict(Curve.of(result))
    notes += [why for domain, why in result.unmeasured.items() if domain not in compensated_domains(classifier)]
    notes += result.headlines
    doubts = [warning for warning in result.warnings if warning not in result.unmeasured.values()]
    return replace(result, notes=[f"Measured on {len(valid):,} valid clips, with linear probes only."], warnings=doubts)
