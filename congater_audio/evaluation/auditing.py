"""What each layer of a model leaks, from one pass over the clips."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import pandas as pd
from accelerate import Accelerator
from torch import Tensor, nn

from ..data.dataset import FILE_KEY
from ..defaults import AUDIT_PROBE
from ..errors import InputError
from ..gates.checks import check_domains
from ..hooks.discovery import discover_blocks
from ..measures.folds import Folds, Sources, cross_validation, has_few_examples, known
from ..measures.intervals import with_interval
from ..measures.leakage import read
from ..measures.probes import probes_named
from ..progress import counted, showing
from ..runtime.batches import GROUP, Loader
from ..runtime.clips import check_cells, prepare
from ..runtime.collected import Collected
from ..runtime.hardware import Hardware, Precision, measuring
from ..tasks.base import Metric, Task
from ..tasks.choice import AUTO, TaskOptions
from ..wrapper.controls import get_omega, is_wrapped
from .audit_results import AuditResult
from .maps import finished_map, map_folds, map_points
from .scoring import sources_of
from .sweeping import check_probe_size
from .tables import Names, name_of
from .ties import measure_tie


@measuring
def audit(
    model: nn.Module,
    loader: Loader,
    domains: Sequence[str],
    *,
    probe: Literal["all", "converged", "whitened", "linear", "paper"] = AUDIT_PROBE,
    names: Mapping[str, Sequence[str]] | None = None,
    target: str | None = AUTO,
    task: str | None = None,
    multi_label: bool | None = None,
    metric: str | Metric | None = None,
    seed: int = 0,
    mixed_precision: Precision | None = None,
    accelerator: Accelerator | None = None,
    progress: bool = True,
) -> AuditResult:
    """Measure how much of each domain every block's time average gives away, and the embedding.

    The model needs no gates; one that has them runs at its present ω. Probes are cross-validated inside `loader`,
    where a `group` entry keeps related clips together. A recording that is listed twice counts once.

    Args:
        loader: Dict batches with the model's inputs, a whole number for each domain, and the target if there is one.
        domains: The batches' keys to probe for.
        probe: As in `sweep`. The two "linear" probes are quick; "all" adds two-layer ones, which may read more.
        names: The names behind each domain's numbers.
        target: The target's key, as in `fit`. Pass None for a model with a head if there are no labels.

    The other arguments are those of `fit`.
    """
    domains, probes, names = check_domains(domains), probes_named(probe), names or {}
    hardware = Hardware(accelerator, mixed_precision)
    omega = get_omega(model) if is_wrapped(model) else {}
    if not (depth := len(discover_blocks(model))):
        raise InputError(f"Found no transformer blocks in {type(model).__name__}. Probe its embedding with sweep.")
    options = TaskOptions(target, task, multi_label, None, metric)
    runner, found, clips = prepare(model, loader, domains, options, hardware)
    for domain in domains:  # before the pass, as far as the codes can tell
        _folds(clips.codes[domain], Sources.listed(clips.count), domain, seed)
    check_cells(clips.count, (depth + 1) * runner.width, "The layers' averages", "Audit fewer clips.")
    check_probe_size(clips)
    with showing(progress and hardware.is_main):
        outputs = runner.collect(loader, [omega], ["embedding", "blocks"], [found.key, *domains, FILE_KEY])
        layers, sources = [*outputs.blocks(), outputs.embeddings[0]], sources_of(outputs.columns, outputs.blocks()[0])
        rows, maps, notes = [], {}, []
        for domain in domains:
            codes = outputs.columns[domain]
            folds = _folds(codes, sources, domain, seed)
            if GROUP in outputs.columns and folds.splits_groups:
                notes.append(f"Some value of {domain} has one group only, so the probes' folds split that group.")
            elif has_few_examples(codes, sources.groups):
                notes.append(f"{domain} is constant within a group, and with so few groups probes may read it too low.")
            for number, layer in enumerate(counted(layers, "Probes", len(layers)), 1):
                reading = read(probes, [(folds, layer.to(hardware.device))], seed)
                place = {"layer": number, "place": "block" if number < len(layers) else "embedding", "domain": domain}
                rows.append(place | reading.figures("leakage", "") | {"is_clear": reading.is_clear})
            if (mapped := map_folds(codes, sources, seed)) is not None:
                maps[domain] = finished_map(mapped, [map_points(mapped, layer) for layer in layers], domain, names)
    count = int((~sources.is_copy).sum())
    notes.append(f"Probes ({', '.join(probes).replace('_', ' ')}) were cross-validated on {count:,} clips.")
    if count < outputs.count:
        notes.append(f"The other {outputs.count - count:,} repeat one of those.")
    if count < 2 * runner.width:
        notes.append(f"{count:,} are few for {runner.width:,} dimensions, so more clips may show more leakage.")
    if any(omega.values()):
        notes.append("The model ran at ω: " + " ".join(f"{name}={value:g}" for name, value in omega.items()))
    scores = [row for domain in domains for row in _scores(found, outputs, sources.groups, domain, names, seed)]
    targets = outputs.columns.get(found.key)
    ties = {name: tie for name in domains if (tie := measure_tie(found, targets, outputs.columns[name], sources, seed))}
    metric_name = found.metric_name if found.is_predicted else None
    return AuditResult(pd.DataFrame(rows), pd.DataFrame(scores), metric_name, ties, notes, maps)


def _folds(codes: Tensor, sources: Sources, domain: str, seed: int) -> Folds:
    if (folds := cross_validation(codes, sources, seed)) is None:
        raise InputError(f"To be probed, {domain!r} needs two values with two different clips each. Add clips.")
    return folds


def _scores(
    task: Task, outputs: Collected, groups: Tensor, domain: str, names: Names, seed: int
) -> Iterator[dict[str, Any]]:
    if not task.is_predicted:
        return
    targets, codes = outputs.columns[task.key], outputs.columns[domain]
    for code in codes[known(codes) & task.labelled(targets)].unique().tolist():
        rows = (codes == code) & task.labelled(targets)
        figures = with_interval("score", task.scorer(outputs.logits[0][rows], targets[rows]), groups[rows], seed)
        yield {"domain": domain, "value": name_of(names, domain, code), "clips": int(rows.sum()), **figures}
