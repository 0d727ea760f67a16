"""What each layer of a model leaks, from one pass over the clips."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pandas as pd
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..defaults import AUDIT_PROBE
from ..errors import InputError
from ..gates.checks import check_domains
from ..runtime.batches import Loader
from ..runtime.clips import check_cells
from ..runtime.hardware import Hardware, Precision, measuring
from ..runtime.passes import Passes, run_passes
from ..runtime.progress import counted, progress_bar
from ..runtime.runner import prepare
from ..tasks.base import Metric, Task
from ..tasks.choice import AUTO, TaskOptions
from ..wrapper.controls import get_omega, is_wrapped
from ..wrapper.embedding import listening_to_layers
from .audit_results import AuditResult
from .diagnosis import Tie, measure_tie
from .intervals import bootstrap_interval
from .leakage import ProbeFolds, choose_folds
from .maps import map_maker
from .probes import Probe, probes_named
from .scoring import best_recall, name_of
from .sweeping import check_probe_size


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

    The model needs no gates; one that has them is heard at its present ω. Probes are cross-validated inside `loader`,
    where a `group` entry keeps related clips together.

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
    with progress_bar(progress and hardware.is_main) as bar:
        with listening_to_layers(model) as widths:
            options = TaskOptions(target, task, multi_label, None, metric)
            runner, found, clips = prepare(model, loader, domains, options, hardware)
            if not widths:
                raise InputError(
                    f"Found no transformer blocks in {type(model).__name__}. Probe its embedding with sweep."
                )
            folds = {domain: choose_folds(None, clips.codes[domain], None, seed) for domain in domains}
            if lacking := [domain for domain in domains if folds[domain] is None]:
                raise InputError(f"To be probed, {lacking[0]!r} needs two values with two clips each. Add clips.")
            check_cells(clips.count, runner.width, "The layers' averages", "Audit fewer clips.")
            check_probe_size([clips])
            outputs = run_passes(runner, found, loader, [omega], domains, bar=bar)
        numbers = sorted(widths)
        layers = outputs.embeddings[0].split([*map(widths.get, numbers), runner.width - sum(widths.values())], 1)
        places = [*((number, "block") for number in numbers), (numbers[-1] + 1, "embedding")]
        rows, maps, notes = [], {}, []
        for domain in domains:
            codes, groups = outputs.annotations[domain], outputs.groups()
            chosen = choose_folds(None, codes, groups if "group" in outputs.annotations else None, seed)
            assert chosen is not None
            if "group" in outputs.annotations and not chosen.by_group:
                notes.append(f"Some value of {domain} has one group only, so the probes' folds split groups.")
            for (number, place), layer in counted(zip(places, layers, strict=True), bar, "Probes", len(layers)):
                figures = _leakage(layer.to(hardware.device).contiguous(), chosen, probes, groups, seed)
                rows.append({"layer": number, "place": place, "domain": domain, **figures})
            if (maker := map_maker(codes, groups, domain, names, seed)) is not None:
                maps[domain] = maker.finished([maker.points(layer) for layer in layers])
    notes.append(f"Probes ({', '.join(probes).replace('_', ' ')}) were cross-validated on {clips.count:,} clips.")
    if clips.count < 2 * layers[-1].shape[1]:
        notes.append(f"That is few for {layers[-1].shape[1]:,} dimensions, so more clips may show more leakage.")
    if any(omega.values()):
        notes.append("The model was heard at ω: " + " ".join(f"{name}={value:g}" for name, value in omega.items()))
    scores = [row for domain in domains for row in _scores(found, outputs, domain, names, seed)]
    metric_name = found.metric_name if found.is_predicted else None
    ties = _ties(found, outputs, domains, seed)
    return AuditResult(pd.DataFrame(rows), pd.DataFrame(scores), metric_name, ties, notes, maps)


def _leakage(layer: Tensor, folds: ProbeFolds, probes: dict[str, Probe], groups: Tensor, seed: int) -> dict[str, float]:
    recall = best_recall(folds, {name: folds.guesses(probe, None, layer, seed) for name, probe in probes.items()})
    low, high = bootstrap_interval(recall, groups[folds.scored_rows], seed)
    leakage = recall(torch.arange(len(folds.scored_rows)))
    return {"leakage": leakage, "leakage_low": low, "leakage_high": high, "chance": folds.chance}


def _scores(
    task: Task, outputs: Passes, domain: str, names: Mapping[str, Sequence[str]], seed: int
) -> list[dict[str, Any]]:
    if not task.is_predicted:
        return []
    targets, codes, found = outputs.annotations[task.key], outputs.annotations[domain], []
    for code in codes[(codes >= 0) & task.labelled(targets)].unique().tolist():
        rows = (codes == code) & task.labelled(targets)
        score = task.scorer(outputs.logits[0][rows], targets[rows])
        low, high = bootstrap_interval(score, outputs.groups()[rows], seed)
        figures = {"score": score(torch.arange(int(rows.sum()))), "score_low": low, "score_high": high}
        found.append({"domain": domain, "value": name_of(names, domain, code), "clips": int(rows.sum()), **figures})
    return found


def _ties(task: Task, outputs: Passes, domains: Sequence[str], seed: int) -> dict[str, Tie]:
    if (targets := outputs.annotations.get(task.key)) is None:
        return {}
    ties = {domain: measure_tie(task, targets, outputs.annotations[domain], seed) for domain in domains}
    return {domain: tie for domain, tie in ties.items() if tie is not None}
