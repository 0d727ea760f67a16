"""Turning the dial and measuring what happens to the task and to leakage."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import pandas as pd
from accelerate import Accelerator
from torch import nn

from ..defaults import OMEGAS, PROBE
from ..errors import SweepWarning
from ..gates.checks import check_domains
from ..runtime.batches import Loader, first_batch
from ..runtime.clips import Clips, check_cells, read_clips
from ..runtime.hardware import Hardware, Precision, measuring, random_state_kept
from ..runtime.passes import run_passes
from ..runtime.progress import progress_bar
from ..runtime.runner import Forward, prepare
from ..tasks.base import Loss, Metric, Task
from ..tasks.choice import AUTO, TaskOptions
from ..wrapper.controls import chosen_domains, compensated_domains, controller_of, is_wrapped
from .diagnosis import doubts_about, tie_to_label
from .maps import map_maker
from .probes import probes_named
from .results import SweepResult
from .scoring import Scorer
from .settings import settings_of

_BYTES_AT_ONCE = 2**31


@measuring
def sweep(
    model: nn.Module,
    loader: Loader,
    train_loader: Loader | None = None,
    *,
    domains: Sequence[str] | None = None,
    omegas: Iterable[float] = OMEGAS,
    grid: bool = False,
    probe: Literal["all", "converged", "whitened", "linear", "paper"] | None = PROBE,
    probe_within: bool = True,
    names: Mapping[str, Sequence[str]] | None = None,
    per_class: bool = False,
    on_frames: bool | None = None,
    target: str | None = AUTO,
    task: str | None = None,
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
        train_loader: The split that the gates were fitted on, which tells seen domain values from unseen ones.
        domains: The domains to turn; by default all. The others stay at 0. For a model without gates, name
            the domains to probe; the result is then the row for ω = 0.
        omegas: The values to try; 0 is always among them.
        grid: Try every combination for two domains.
        probe: "converged" (a linear and a two-layer probe), the same two on "whitened" embeddings, "all" four, the
            two quick "linear" ones, the "paper"'s short one, or None to skip leakage.
        probe_within: Cross-validate the probes inside `loader`, on clips that the gates never saw. If False they learn
            on `train_loader` where it shares two values or more, as in the paper.
        names: The names behind the numbers, for each domain and for the target's key.
        per_class: Add each class's recall, or each tag's average precision.
        on_frames: Probe the time average of the last gated block's frames, and their standard deviations, instead of
            the embedding. For gates from `fit(on_frames=True)`; an `AudioClassifier` says so itself.

    The other arguments are those of `fit`.
    """
    if is_wrapped(model) or domains is None:
        turned = chosen_domains(model, domains)
    else:
        turned, omegas = check_domains(domains), ()
    settings = settings_of(turned, omegas, grid=grid)
    probes = {} if probe is None else probes_named(probe)
    hardware = Hardware(accelerator, mixed_precision)
    options = TaskOptions(target, task, multi_label, loss, metric)
    compensated = compensated_domains(model)
    with random_state_kept():
        known = [domain for domain in turned if domain not in compensated or domain in first_batch(loader)]
    runner, found, clips = prepare(model, loader, known, options, hardware, forward)
    if getattr(model, "on_frames", False) if on_frames is None else on_frames:
        controller = controller_of(model)
        runner.block, runner.deviations, runner.width = controller.blocks[-1], True, 2 * controller.sites[-1].width
    train = None if train_loader is None else _train_clips(found, train_loader, known)
    scorer = Scorer(found, hardware.device, known, train, names or {}, probes, probe_within, per_class, grid, seed)
    splits = [clips, train] if train is not None and scorer.needs_train() else [clips]
    logits = runner.example_outputs.logits
    count, width = sum(split.count for split in splits), runner.width + (0 if logits is None else logits[0].numel())
    check_cells(count, width, "One setting's outputs", "Sweep fewer clips.")
    if probes:
        check_probe_size(splits)
    at_once = max(1, _BYTES_AT_ONCE // (4 * width * count))

    rows = []
    with progress_bar(progress and hardware.is_main) as bar:
        scored = bar.add_task("Sweep", total=len(settings))
        for start in range(0, len(settings), at_once):
            some = settings[start : start + at_once]
            outputs = run_passes(runner, found, loader, some, known, bar=bar)
            learning = None
            if splits[1:]:
                learning = run_passes(runner, found, splits[1].loader, some, known, logits=False, bar=bar)
            if start == 0:
                scorer.prepare(outputs, learning)
                made = {d: map_maker(outputs.annotations[d], outputs.groups(), d, scorer.names, seed) for d in known}
                makers = {domain: maker for domain, maker in made.items() if maker is not None}
            for index in range(hardware.rank, len(some), hardware.processes):
                on = {domain for domain, value in some[index].items() if value > 0}
                points = {d: maker.points(outputs.embeddings[index]) for d, maker in makers.items() if on <= {d}}
                rows.append((start + index, scorer.row(some[index], index, outputs, learning), points))
                bar.advance(scored, hardware.processes)
    rows = sorted(row for share in hardware.from_all(rows) for row in share)
    table = pd.DataFrame([figures for _, figures, _ in rows])
    maps = {d: maker.finished([points[d] for *_, points in rows if d in points]) for d, maker in makers.items()}
    notes = [f"The dial {name} makes up for a recorder, and hides nothing." for name in turned if name in compensated]
    if runner.block is not None:
        notes.append("Leakage and kept are those of the time average of the frames that leave the last gated block.")
    result = SweepResult(table, turned, scorer.metric_name(), grid, [*scorer.notes, *notes], maps=maps)
    return _with_warnings(result, found, train or clips, compensated, seed)


def check_probe_size(splits: Sequence[Clips]) -> None:
    clips = max(split.count for split in splits)
    for domain in splits[0].codes:
        values = len(splits[0].values_seen(domain))
        # A probe's loss holds its logits, their softmax and a gradient for each.
        check_cells(clips, 4 * values, f"Probes for {values:,} values of {domain}", "Use fewer clips, or no probe.")


def _train_clips(task: Task, loader: Loader, domains: Sequence[str]) -> Clips:
    with random_state_kept():
        batch = first_batch(loader)
        return read_clips(loader, task.key if task.key in batch else None, domains)


def _with_warnings(result: SweepResult, task: Task, clips: Clips, compensated: list[str], seed: int) -> SweepResult:
    found: list[str | None] = [
        message
        for domain in result.domains
        for message in doubts_about(result, domain, erases=domain not in compensated)
    ]
    if clips.targets is not None:
        found += [tie_to_label(task, clips.targets, clips.codes[domain], domain, seed) for domain in clips.domains]
    messages = [message for message in found if message is not None]
    for message in messages:
        warnings.warn(message, SweepWarning, stacklevel=3)
    return replace(result, warnings=messages)
