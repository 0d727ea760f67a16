"""Auditing a model: what each layer leaks of a domain, and how well it serves the task on new values of that domain."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import pandas as pd
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ..data.dataset import FILE_KEY
from ..defaults import AUDIT_PROBE
from ..errors import InputError
from ..gates.checks import check_domains
from ..hooks.discovery import discover_blocks
from ..measures.folds import Folds, Sources, cross_validation, has_few_examples, is_known
from ..measures.intervals import with_interval
from ..measures.leakage import run_probes
from ..measures.probes import Probe, probes_named
from ..progress import counted, showing
from ..runtime.batches import GROUP, Loader
from ..runtime.clips import check_cells, prepare
from ..runtime.collected import Collected, Omega
from ..runtime.hardware import Hardware, Precision, measuring
from ..tasks.base import Metric, Task
from ..tasks.choice import AUTO, TaskOptions
from ..tasks.scores import score_head
from ..wrapper.controls import get_omega, is_wrapped
from .audit_results import AuditResult
from .maps import finished_map, map_folds, map_points
from .probing import check_probe_size, sources_of
from .ties import measure_tie
from .unseen import scores_by_depth, task_for_new_heads
from .wording import Names, name_of, omega_in_words, probes_in_words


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
    """Find out, in one pass over the clips, whether a model needs gates for some domains.

    Probes measure how much of each domain every layer gives away. If the clips have labels, a new head
    on every layer also shows how well the task carries over to values of the domain that it has not seen.

    Args:
        model: It needs no gates. If it has some, it runs at its present ω.
        loader: Dict batches with the model's inputs, a whole number for each domain, and the target if there is one.
            A `group` entry keeps related clips together. A recording that is listed twice counts once.
        domains: The keys of the batches to probe for.
        probe: As in `sweep`. The two "linear" probes are quick. "all" adds two-layer ones, which may read more.
        names: The names behind each domain's codes.
        target: The target's key, as in `fit`. Pass None for a model with a head if there are no labels.

    The other arguments are those of `fit`.
    """
    domains = check_domains(domains)
    probes = probes_named(probe)
    block_count = len(discover_blocks(model))
    if not block_count:
        raise InputError(f"Found no transformer blocks in {type(model).__name__}. Probe its embedding with sweep.")
    hardware = Hardware(accelerator, mixed_precision)
    options = TaskOptions(target, task, multi_label, metric=metric)
    runner, _, clips = prepare(model, loader, domains, options, hardware)

    # As far as the codes can tell, unfit clips are refused before the pass.
    for domain in domains:
        _probe_folds(domain, clips.codes[domain], Sources.listed(clips.count), seed)
    statistics_a_clip = (block_count + 1) * 2 * runner.width
    check_cells(clips.count, statistics_a_clip, "The layers' means and deviations", "Audit fewer clips.")
    check_probe_size(clips)

    omega = get_omega(model) if is_wrapped(model) else {}
    with showing(progress and hardware.is_main):
        outputs = runner.collect(loader, [omega], ["embedding", "depths"], [runner.task.key, *domains, FILE_KEY])
        return _Auditor(outputs, runner.task, probes, names or {}, hardware.device, seed).run(domains, omega)


def _probe_folds(domain: str, codes: Tensor, sources: Sources, seed: int) -> Folds:
    folds = cross_validation(codes, sources, seed)
    if folds is None:
        raise InputError(f"To be probed, {domain!r} needs two values with two different clips each. Add clips.")
    return folds


class _Auditor:
    """Measures the outputs of one pass."""

    def __init__(
        self, outputs: Collected, task: Task, probes: Mapping[str, Probe], names: Names, device: torch.device, seed: int
    ) -> None:
        self.outputs = outputs
        self.task = task
        self.probes = probes
        self.names = names
        self.device = device
        self.seed = seed
        self.targets = outputs.columns.get(task.key)

        embedding = outputs.embeddings[0]
        depths = outputs.depths[0]
        means, _ = depths.chunk(2, dim=2)
        # Layer 0 is the first block's input, and the embedding follows the last block.
        self.head_inputs = dict(enumerate([*depths.unbind(1), embedding]))
        self.probed_layers = dict(enumerate([*means[:, 1:].unbind(1), embedding], start=1))
        self.sources = sources_of(outputs.columns, self.probed_layers[1])

    def run(self, domains: Sequence[str], omega: Omega) -> AuditResult:
        notes = list(self._general_notes(omega))
        new_task = task_for_new_heads(self.task, self.targets)
        leakage_rows: list[dict[str, Any]] = []
        value_rows: list[dict[str, Any]] = []
        depth_rows: list[dict[str, Any]] = []
        ties = {}
        maps = {}
        for domain in domains:
            codes = self.outputs.columns[domain]
            folds = _probe_folds(domain, codes, self.sources, self.seed)
            notes += self._notes_on_groups(domain, folds)
            leakage_rows += self._leakage_by_layer(domain, folds)
            value_rows += self._scores_by_value(domain)

            if new_task is not None:
                rows = self._scores_by_depth(domain, new_task)
                depth_rows += rows
                if not rows:
                    notes.append(f"Too few labelled clips are left to learn the task without some values of {domain}.")
            tie = measure_tie(self.task, self.targets, codes, self.sources, self.seed)
            if tie is not None:
                ties[domain] = tie
            shown = map_folds(codes, self.sources, self.seed)
            if shown is not None:
                points = [map_points(shown, layer) for layer in self.probed_layers.values()]
                maps[domain] = finished_map(shown, points, domain, self.names)

        if depth_rows:
            notes.append("If the model was trained on these clips, its top layers look better than they are.")
        return AuditResult(
            table=pd.DataFrame(leakage_rows),
            scores=pd.DataFrame(value_rows),
            metric=self.task.metric_name if self.task.is_predicted else None,
            ties=ties,
            notes=notes,
            maps=maps,
            by_depth=pd.DataFrame(depth_rows),
            depth_metric=None if new_task is None else new_task.metric_name,
            constant_name=self.task.constant_name,
            learnt_nothing=self._learnt_nothing(),
        )

    def _layer_cells(self, layer: int, domain: str) -> dict[str, Any]:
        place = "block"
        if layer == 0:
            place = "input"
        elif layer == max(self.probed_layers):
            place = "embedding"
        return {"layer": layer, "place": place, "domain": domain}

    def _leakage_by_layer(self, domain: str, folds: Folds) -> Iterator[dict[str, Any]]:
        for layer, means in counted(self.probed_layers.items(), "Probes", len(self.probed_layers)):
            reading = run_probes(self.probes, [(folds, means.to(self.device))], self.seed)
            yield self._layer_cells(layer, domain) | reading.cells("leakage") | {"is_clear": reading.is_clear}

    def _scores_by_depth(self, domain: str, task: Task) -> list[dict[str, Any]]:
        assert self.targets is not None
        layers = list(self.head_inputs.values())
        by_layer = scores_by_depth(task, layers, self.targets, self.outputs.columns[domain], self.sources, self.seed)
        return [self._layer_cells(layer, domain) | cells for layer, cells in enumerate(by_layer)]

    def _scores_by_value(self, domain: str) -> Iterator[dict[str, Any]]:
        """Score the model's own head on each value of a domain."""
        if not self.task.is_predicted or self.targets is None:
            return
        codes = self.outputs.columns[domain]
        labelled = self.task.labelled(self.targets)
        for code in codes[is_known(codes) & labelled].unique().tolist():
            rows = (codes == code) & labelled
            scorer = self.task.scorer(self.outputs.logits[0][rows], self.targets[rows])
            yield {
                "domain": domain,
                "value": name_of(self.names, domain, code),
                "clips": int(rows.sum()),
                **with_interval("score", scorer, self.sources.groups[rows], self.seed),
                "score_constant": self.task.constant_score(self.targets[rows]),
            }

    def _learnt_nothing(self) -> str | None:
        if not self.task.is_predicted or self.targets is None:
            return None
        score = score_head(self.task, self.outputs.logits[0], self.targets, self.sources.groups, self.seed)
        return score.learnt_nothing

    def _general_notes(self, omega: Omega) -> Iterator[str]:
        recordings = int((~self.sources.is_copy).sum())
        yield f"Leakage was cross-validated on {recordings:,} clips, with {probes_in_words(self.probes)}."
        if recordings < self.outputs.count:
            yield f"The other {self.outputs.count - recordings:,} repeat one of those."
        yield "The probes of a sweep or a comparison learn from other or fewer clips, so their figures can differ."
        width = self.outputs.embeddings[0].shape[1]
        if recordings < 2 * width:
            yield f"{recordings:,} clips are few for {width:,} dimensions, so more clips may show more leakage."
        if any(omega.values()):
            yield f"The model ran at ω: {omega_in_words(omega)}"

    def _notes_on_groups(self, domain: str, folds: Folds) -> Iterator[str]:
        if GROUP in self.outputs.columns and folds.divides_a_group:
            yield f"Some value of {domain} has one group only, so the probes' folds split that group."
        elif has_few_examples(self.outputs.columns[domain], self.sources.groups):
            yield f"{domain} is constant within a group, and with so few groups probes may read it too low."
