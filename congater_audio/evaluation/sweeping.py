"""Turning the dial and measuring what happens to the task and to leakage."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import pandas as pd
import torch
from accelerate import Accelerator
from torch import nn

from ..data.dataset import FILE_KEY
from ..defaults import OMEGAS, PROBE
from ..errors import InputError, SweepWarning
from ..gates.checks import check_domains
from ..measures.folds import Sources, has_few_examples
from ..measures.probes import probes_named
from ..progress import showing, working
from ..runtime.batches import Loader, first_batch
from ..runtime.calling import Forward
from ..runtime.clips import Clips, check_cells, prepare, read_clips
from ..runtime.collected import Collected, Omega, Tap
from ..runtime.hardware import Hardware, Precision, measuring, random_state_kept
from ..runtime.runner import Runner
from ..tasks.base import Loss, Metric, Task
from ..tasks.choice import AUTO, TaskOptions
from ..wrapper.controls import chosen_domains, compensated_domains, controller_of, is_wrapped
from .maps import EmbeddingMap, finished_map, map_folds, map_points
from .results import SweepResult
from .scoring import Scorer
from .settings import settings_of
from .tables import percent
from .ties import measure_tie
from .verdict import doubts_about

_BYTES_AT_ONCE = 2**31


@measuring
def sweep(
    model: nn.Module,
    loader: Loader,
    train_loader: Loader | None = None,
    *,
    domains: Sequence[str] | None = None,
    keep: Sequence[str] = (),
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

    Each domain is turned alone, and then all together. Leakage is the balanced accuracy of new probes.
    A batch's `group` entry, if any, keeps related clips together in intervals and folds.

    Args:
        loader: Dict batches of the split to score.
        train_loader: The split that the gates were fitted on, which tells seen domain values from unseen ones.
            Probes also learn on its groups if a column is constant within a group and `loader` has few.
        domains: The domains to turn; by default all. The others stay at 0. For a model without gates, name
            the domains to probe; the result is then the row for ω = 0.
        keep: Further keys of the batches, with classes or numbers, that a new linear probe is to read at each ω.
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
    settings, keep = settings_of(turned, omegas, grid=grid), [keep] if isinstance(keep, str) else list(keep)
    if both := set(keep) & set(turned):
        raise InputError(f"{min(both)!r} is turned, so it cannot also be kept. Leave it out of one of the two.")
    probes = {} if probe is None else probes_named(probe)
    hardware, compensated = Hardware(accelerator, mixed_precision), compensated_domains(model)
    with random_state_kept():
        known = [domain for domain in turned if domain not in compensated or domain in first_batch(loader)]
    options = TaskOptions(target, task, multi_label, loss, metric)
    runner, found, clips = prepare(model, loader, known, options, hardware, forward, keep=keep)
    train = None if train_loader is None else _train_clips(found, train_loader, known)
    on_frames = getattr(model, "on_frames", False) if on_frames is None else on_frames
    taps: list[Tap] = ["frames", "deviations"] if on_frames else ["embedding"]
    scorer = Scorer(
        found, known, keep, train, names or {}, probes, taps[0], hardware.device, probe_within, per_class, grid, seed
    )
    with showing(progress and hardware.is_main):
        table, maps = _measure(runner, scorer, clips, settings, taps)
    pairs = {d: table.pop(f"worst_pair[{d}]").tolist() for d in known if f"worst_pair[{d}]" in table}
    notes = [f"The dial {name} makes up for a recorder, and hides nothing." for name in turned if name in compensated]
    if on_frames:
        notes.append("Leakage and kept are those of the time average of the frames that leave the last gated block.")
    if len(settings) > 1:
        notes.append(
            "kept is a share of variance, and can miss the loss of something faint, such as emotion. See --keep."
        )
    unmeasured = {domain: why for domain, why in scorer.unmeasured.items() if domain not in compensated}
    result = SweepResult(table, turned, scorer.metric, grid, [*scorer.notes, *notes], [], maps, unmeasured, pairs)
    doubts = [*(unmeasured.values() if len(settings) > 1 else ()), *_ties(found, train or clips, seed)]
    for domain in turned:
        doubts += doubts_about(result.line(domain), domain, result.metric, erases=domain not in compensated)
    for message in doubts:
        warnings.warn(message, SweepWarning, stacklevel=3)
    return replace(result, warnings=doubts)


def _measure(
    runner: Runner, scorer: Scorer, clips: Clips, settings: Sequence[Omega], taps: Sequence[Tap]
) -> tuple[pd.DataFrame, dict[str, EmbeddingMap]]:
    """As many settings in one pass as fit in memory. Each process scores its share of them."""
    hardware, train, logits = runner.hardware, scorer.train, runner.example_outputs.logits
    width = 2 * controller_of(runner.model).sites[-1].width if "frames" in taps else runner.width
    count, width = clips.count + (train.count if train else 0), width + (0 if logits is None else logits[0].numel())
    check_cells(clips.count, width, "One setting's outputs", "Sweep fewer clips.")
    if scorer.probes:
        check_probe_size(clips)
    at_once = max(1, _BYTES_AT_ONCE // (4 * width * count))
    columns = [runner.task.key, *clips.domains, *scorer.keep, FILE_KEY]
    rows: list[tuple[int, dict[str, Any], dict[str, Any]]] = []
    with working("Sweep", len(settings)) as step:
        for start in range(0, len(settings), at_once):
            some = settings[start : start + at_once]
            splits = [runner.collect(clips.loader, some, taps, columns)]
            if train and any(not scorer.probe_within or _needs_train(train, splits[0], key) for key in scorer.probed):
                check_cells(count, width, "One setting's outputs", "Sweep fewer clips.")
                splits.append(runner.collect(train.loader, some, taps, columns, logits=False, title="Training clips"))
            if start == 0:
                scorer.prepare(splits)
                made = {name: map_folds(scorer.columns[name], scorer.sources, scorer.seed) for name in clips.domains}
                mapped = {domain: folds for domain, folds in made.items() if folds is not None}
            for index in range(hardware.rank, len(some), hardware.processes):
                on, embeddings = {name for name, value in some[index].items() if value}, splits[0].taps[taps[0]][index]
                points = {domain: map_points(folds, embeddings) for domain, folds in mapped.items() if on <= {domain}}
                rows.append((start + index, scorer.row(some[index], splits, index), points))
                step.advance(hardware.processes)
    rows = sorted(row for share in hardware.from_all(rows) for row in share)
    maps = {
        domain: finished_map(folds, [points[domain] for *_, points in rows if domain in points], domain, scorer.names)
        for domain, folds in mapped.items()
    }
    return pd.DataFrame([figures for _, figures, _ in rows]), maps


def _needs_train(train: Clips, scored: Collected, key: str) -> bool:
    """Whether a probe has too few groups to learn from, and the training's clips add groups with the same values."""
    targets, groups = scored.columns[key], scored.groups()
    if not has_few_examples(targets.reshape(-1, 1) if targets.is_floating_point() else targets, groups):
        return False
    is_new = ~torch.isin(_sources(train).groups, groups[groups >= 0])
    return bool((is_new & torch.isin(train.codes[key], targets[targets >= 0]) if key in train.codes else is_new).any())


def _sources(clips: Clips) -> Sources:
    return Sources.listed(clips.count, clips.groups)


def check_probe_size(clips: Clips) -> None:
    for domain in clips.domains:
        values = len(clips.values_seen(domain))
        # The five folds learn together, and a loss holds its logits, their softmax and a gradient for each.
        check_cells(
            clips.count, 16 * values, f"Probes for {values:,} values of {domain}", "Use fewer clips, or no probe."
        )


def _train_clips(task: Task, loader: Loader, domains: Sequence[str]) -> Clips:
    with random_state_kept():
        batch = first_batch(loader)
        return read_clips(loader, task.key if task.key in batch else None, domains)


def _ties(task: Task, clips: Clips, seed: int) -> Iterator[str]:
    for domain, codes in clips.codes.items():
        if (tie := measure_tie(task, clips.targets, codes, _sources(clips), seed)) and tie.is_clear:
            yield (
                f"{domain} is tied to the label: the label alone predicts it with {percent(tie.predicted)} "
                f"balanced accuracy (chance {percent(tie.chance)}), so leakage below that must cost accuracy. A "
                "domain that is trained as conditional loses only what the label does not explain."
            )
