"""Turning the dial and measuring what happens to the task and to leakage."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import pandas as pd
from accelerate import Accelerator
from torch import nn

from ..errors import InputError, SweepWarning
from ..gating.controls import controller_of
from ..training.batches import AUTO, Forward, Loader, first_batch
from ..training.census import Census, check_cells, take_census
from ..training.engine import Engine, Precision, random_state_kept
from ..training.job import Job, chosen_domains, inspect_job
from ..training.progress import progress_bar
from ..training.tasks import Loss, Metric
from .diagnosis import failed_removal, tie_to_label
from .passes import TENTHS, Omega, check_size, checked_values, grid_of, run_passes
from .probes import PROBES
from .results import SweepResult
from .scoring import Scorer

_BYTES_AT_ONCE = 2**31


def sweep(
    model: nn.Module,
    loader: Loader,
    train_loader: Loader | None = None,
    *,
    domains: Sequence[str] | None = None,
    omegas: Iterable[float] = TENTHS,
    grid: bool = False,
    probe: Literal["converged", "whitened", "paper"] | None = "converged",
    probe_within: bool = False,
    names: Mapping[str, Sequence[str]] | None = None,
    per_class: bool = False,
    target: str | None = AUTO,
    multi_label: bool | None = None,
    forward: Forward | None = None,
    loss: Loss | None = None,
    metric: str | Metric | None = None,
    seed: int = 0,
    mixed_precision: Precision | None = None,
    accelerator: Accelerator | None = None,
    progress: bool = True,
) -> SweepResult:
    """Measure the task's score and each domain's leakage on `loader`, at every ω. The model's own ω stays as it is.

    Each domain is turned alone, and then all together to the highest value. Leakage is the balanced accuracy of new
    probes. A batch's `group` entry, if any, keeps related clips together in intervals and folds.

    Args:
        loader: Dict batches of the split to score.
        train_loader: The split that the probes learn from, which also tells seen domain values from unseen ones.
            Without it, or where the splits share under two values, probes are cross-validated inside `loader`.
        domains: The domains to turn; by default all. The others stay at 0.
        omegas: The values to try; 0 is always among them.
        grid: Try every combination for two domains.
        probe: "converged" (a linear and a two-layer probe), the same two on "whitened" embeddings, the "paper"'s
            short one, or None to skip leakage.
        probe_within: Cross-validate the probes inside `loader` in any case: on clips that the gates never saw.
        names: The names behind the numbers, for each domain and for the target's key.
        per_class: Add each class's recall, or each tag's average precision.

    The other arguments are those of `fit`.
    """
    turned = chosen_domains(model, domains)
    settings = settings_of(model, turned, omegas, grid=grid)
    if probe is not None and probe not in PROBES:
        raise InputError(f"probe must be {', '.join(map(repr, PROBES))} or None; got {probe!r}.")
    engine = Engine(accelerator, mixed_precision)
    job = inspect_job(
        model, loader, engine, turned, target=target, forward=forward, multi_label=multi_label, loss=loss, metric=metric
    )
    train = None if train_loader is None else _train_census(job, train_loader, turned)
    scorer = Scorer(job, turned, train, names or {}, PROBES.get(probe or "", {}), probe_within, per_class, grid, seed)
    learns_on_train = train_loader is not None and scorer.needs_train()
    clips = job.census.clips + (train.clips if train is not None and learns_on_train else 0)
    check_cells(clips, job.width + (job.classes or 0), "One setting's outputs", "Sweep fewer clips.")
    if scorer.probes:
        _check_probe_size([job.census, *([train] if train is not None and learns_on_train else [])])
    at_once = max(1, _BYTES_AT_ONCE // (4 * (job.width + (job.classes or 0)) * clips))

    rows = []
    with progress_bar(progress and engine.is_main) as bar:
        scored = bar.add_task("Sweep", total=len(settings))
        for start in range(0, len(settings), at_once):
            some = settings[start : start + at_once]
            outputs = run_passes(job, loader, some, turned)
            taught = None
            if train_loader is not None and learns_on_train:
                taught = run_passes(job, train_loader, some, turned, logits=False)
            if start == 0:
                scorer.prepare(outputs, taught)
            for index in range(engine.accelerator.process_index, len(some), engine.processes):
                rows.append((start + index, scorer.row(some[index], index, outputs, taught)))
                bar.advance(scored, engine.processes)
    table = pd.DataFrame([row for _, row in sorted(pair for share in engine.from_all(rows) for pair in share)])
    result = SweepResult(table, turned, scorer.metric_name(), grid, scorer.notes)
    return _with_warnings(result, job, train or job.census, seed)


def settings_of(model: nn.Module, turned: Sequence[str], omegas: Iterable[float], *, grid: bool) -> list[Omega]:
    off, values = dict.fromkeys(controller_of(model).domains, 0.0), checked_values(omegas)
    if grid:
        if len(turned) != 2:
            raise InputError(f"A grid needs exactly two domains, and there are {len(turned)}. Name the two to turn.")
        return grid_of(off, turned, values)
    check_size(len(turned) * len(values))
    together = [off | dict.fromkeys(turned, values[-1])] if len(turned) > 1 and values[-1] > 0 else []
    return [off, *(off | {domain: value} for domain in turned for value in values[1:]), *together]


def _check_probe_size(censuses: Sequence[Census]) -> None:
    clips = max(census.clips for census in censuses)
    for domain in censuses[0].codes:
        values = len(censuses[0].values_seen(domain))
        # A probe's loss holds its logits, their softmax and a gradient for each.
        check_cells(clips, 4 * values, f"Probes for {values:,} values of {domain}", "Use fewer clips, or no probe.")


def _train_census(job: Job, loader: Loader, domains: Sequence[str]) -> Census:
    with random_state_kept():
        batch = first_batch(loader)
        return take_census(loader, job.task.key if job.task is not None and job.task.key in batch else None, domains)


def _with_warnings(result: SweepResult, job: Job, census: Census, seed: int) -> SweepResult:
    found = [failed_removal(result, domain) for domain in result.domains]
    if job.task is not None and census.targets is not None:
        found += [
            tie_to_label(job.task, census.targets, census.codes[domain], domain, seed) for domain in result.domains
        ]
    messages = [message for message in found if message is not None]
    for message in messages:
        warnings.warn(message, SweepWarning, stacklevel=3)
    return replace(result, warnings=messages)
