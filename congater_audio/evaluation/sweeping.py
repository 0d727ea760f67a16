"""Turning the dial, and measuring what happens to the task and to leakage."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import pandas as pd
import torch
from accelerate import Accelerator
from torch import nn

from ..data.dataset import FILE_KEY
from ..defaults import OMEGAS, PROBE
from ..errors import InputError, SweepWarning
from ..gates.checks import check_domains
from ..measures.folds import Folds, Sources, has_few_examples
from ..measures.probes import probes_named
from ..progress import showing, working
from ..runtime.batches import Loader, first_batch
from ..runtime.calling import Forward
from ..runtime.clips import Clips, check_cells, prepare, read_clips
from ..runtime.collected import Collected, Omega
from ..runtime.hardware import Hardware, Precision, measuring, random_state_kept
from ..runtime.runner import Runner
from ..tasks.base import Loss, Metric, Task
from ..tasks.choice import AUTO, TaskOptions
from ..wrapper.controls import controller_of, is_wrapped
from .maps import Points, finished_map, map_folds, map_points
from .probing import ProbePlan, Prober, check_probe_size
from .results import SweepResult
from .scoring import HeadFigures, HeadScorer
from .settings import dials_to_turn, resting_omega, settings_of
from .ties import measure_tie
from .wording import Names, omega_in_words, percent, probes_in_words

# One pass holds the outputs of as many settings as fit in 2 GB, which a laptop can spare.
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
    seen: Mapping[str, Collection[int]] | None = None,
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
    """Measure the task's score and each domain's leakage at every ω. The model's own ω stays as it is.

    Each domain is turned alone, and then all together. Leakage is the balanced accuracy of new probes.
    If the batches have a `group` entry, it keeps related clips together in intervals and folds.

    Args:
        model: The model. If it has no gates, name the `domains` to probe; the result is then the row for ω = 0.
        loader: Dict batches of the clips to score.
        train_loader: The clips that the gates were fitted on. They tell a domain's seen values from unseen ones.
            Probes also learn from them if a column is constant within a group and `loader` has few groups.
        domains: The dials to turn. By default these are all but those that `adapt` added. An adapted dial that is
            not turned stays at its present ω, and any other at 0.
        keep: Further keys of the batches, with classes or numbers. A new linear probe reads each at every ω.
        omegas: The values to try. 0 is always among them.
        grid: Try every combination for two domains.
        probe: The probes that measure leakage. "converged" is a linear and a two-layer probe, "whitened" is those two
            on whitened embeddings, and "all" is all four. "linear" is the two quick linear ones, and "paper" is the
            paper's short one. None skips leakage.
        probe_within: Cross-validate the probes inside `loader`, on clips that the gates never saw. If False, they
            learn from `train_loader` wherever that shares two values or more, as in the paper.
        names: The names behind the codes, for each domain and for the target's key.
        seen: For each domain, the codes that the gates were fitted on. It serves where there is no `train_loader`.
        per_class: Add each class's recall, or each tag's average precision.
        on_frames: Probe the mean and the standard deviation of the last gated block's frames, instead of the
            embedding. This is for gates from `fit(on_frames=True)`. An `AudioClassifier` knows it by itself.

    The other arguments are those of `fit`.
    """
    if is_wrapped(model) or domains is None:
        turned = dials_to_turn(model, domains)
    else:
        turned = check_domains(domains)
        omegas = ()
    settings = settings_of(turned, omegas, grid=grid)
    keep = _checked_keep(keep, turned)
    probes = {} if probe is None else probes_named(probe)
    if on_frames is None:
        on_frames = getattr(model, "on_frames", False)

    # A dial that makes up for a recorder needs no column of values.
    compensating = _compensating_dials(model, turned)
    with random_state_kept():
        listed = [domain for domain in turned if domain not in compensating or domain in first_batch(loader)]
    hardware = Hardware(accelerator, mixed_precision)
    options = TaskOptions(target, task, multi_label, loss, metric)
    runner, _, clips = prepare(model, loader, listed, options, hardware, forward, keep=keep)
    training = None
    if train_loader is not None:
        training = _read_training_clips(runner.task, train_loader, listed)
        seen = {domain: training.values_seen(domain) for domain in listed}

    plan = ProbePlan(runner.task, listed, keep, probes, probe_within, on_frames, grid, hardware.device, seed)
    job = _Sweep(runner, plan, clips, training, resting_omega(model, turned), seen or {}, names or {}, per_class)
    with showing(progress and hardware.is_main):
        result = job.run(settings, compensating)
    for message in result.warnings:
        warnings.warn(message, SweepWarning, stacklevel=4)  # the caller of the public `sweep`
    return result


def _checked_keep(keep: Sequence[str], turned: Sequence[str]) -> list[str]:
    keys = [keep] if isinstance(keep, str) else list(keep)
    for key in keys:
        if key in turned:
            raise InputError(f"{key!r} is turned, so it cannot also be in keep. Leave it out of domains or of keep.")
    return keys


def _compensating_dials(model: nn.Module, turned: Sequence[str]) -> tuple[str, ...]:
    if not is_wrapped(model):
        return ()
    erasing = controller_of(model).dials("erasing")
    return tuple(domain for domain in turned if domain not in erasing)


def _read_training_clips(task: Task, loader: Loader, domains: Sequence[str]) -> Clips:
    with random_state_kept():
        target = task.key if task.key in first_batch(loader) else None
        return read_clips(loader, target, domains)


class _Row(NamedTuple):
    """All that was measured at one setting."""

    number: int
    cells: dict[str, float]
    head: HeadFigures
    points: dict[str, Points]
    """For each domain on whose line the setting lies, the places on its map."""


class _Instruments(NamedTuple):
    """What is settled at ω = 0, and then used at every setting."""

    prober: Prober
    scorer: HeadScorer | None
    map_folds: dict[str, Folds]


@dataclass(frozen=True)
class _Sweep:
    """A sweep whose arguments are checked."""

    runner: Runner
    plan: ProbePlan
    clips: Clips
    training: Clips | None
    resting: Omega
    seen: Mapping[str, Collection[int]]
    names: Names
    per_class: bool

    def run(self, settings: Sequence[Omega], compensating: tuple[str, ...]) -> SweepResult:
        """Measure all settings, as many in one pass as fit in memory. Each process scores its share of them."""
        hardware = self.runner.hardware
        at_once = self._settings_a_pass()
        own_rows = []
        with working("Sweep", len(settings)) as progress:
            for start in range(0, len(settings), at_once):
                portion = settings[start : start + at_once]
                passes = self._collect(portion)
                if start == 0:
                    instruments = self._instruments(passes)
                for index in range(hardware.rank, len(portion), hardware.processes):
                    own_rows.append(self._row(start + index, portion[index], instruments, passes, index))
                    progress.advance(hardware.processes)
        rows = []
        for share in hardware.from_all(own_rows):
            rows += share
        rows.sort(key=lambda row: row.number)
        return self._result(rows, instruments, tuple(settings[0]), compensating)

    def _outputs_a_clip(self) -> int:
        width = self.runner.width
        if self.plan.on_frames:
            width = 2 * controller_of(self.runner.model).sites[-1].width
        logits = self.runner.example_outputs.logits
        if logits is None:
            return width
        return width + logits[0].numel()

    def _settings_a_pass(self) -> int:
        check_cells(self.clips.count, self._outputs_a_clip(), "One setting's outputs", "Sweep fewer clips.")
        if self.plan.probes:
            check_probe_size(self.clips)
        count = self.clips.count
        if self.training:
            count += self.training.count
        bytes_a_setting = 4 * count * self._outputs_a_clip()
        return max(1, _BYTES_AT_ONCE // bytes_a_setting)

    def _collect(self, settings: Sequence[Omega]) -> list[Collected]:
        """Run the clips to score, and then the training's clips if some probe is to learn from them."""
        omegas = [self.resting | setting for setting in settings]
        columns = [self.plan.task.key, *self.plan.domains, *self.plan.keep, FILE_KEY]
        scored = self.runner.collect(self.clips.loader, omegas, self.plan.taps, columns)
        training = self.training
        if training is None or not any(self._learns_from(training, scored, key) for key in self.plan.keys):
            return [scored]
        count = scored.count + training.count
        check_cells(count, self._outputs_a_clip(), "One setting's outputs", "Sweep fewer clips.")
        title = "Training clips"
        learnt = self.runner.collect(training.loader, omegas, self.plan.taps, columns, logits=False, title=title)
        return [scored, learnt]

    def _learns_from(self, training: Clips, scored: Collected, key: str) -> bool:
        """Say whether the probes of a column need the training's clips.

        Unless they were asked to learn there, they need them only if they have too few groups, and the
        training adds groups with the same values.
        """
        if not self.plan.probe_within:
            return True
        targets = scored.columns[key]
        groups = scored.groups()
        if targets.is_floating_point():
            targets = targets.reshape(len(targets), -1)
        if not has_few_examples(targets, groups):
            return False
        training_groups = Sources.listed(training.count, training.groups).groups
        is_useful = ~torch.isin(training_groups, groups[groups >= 0])
        if key in training.codes:
            is_useful &= torch.isin(training.codes[key], targets[targets >= 0])
        return bool(is_useful.any())

    def _instruments(self, passes: Sequence[Collected]) -> _Instruments:
        plan = self.plan
        scored = passes[0]
        prober = Prober(plan, passes)
        scorer = None
        if plan.task.is_predicted:
            groups = prober.sources.groups
            scorer = HeadScorer(
                plan.task, scored, groups, plan.domains, self.seen, self.names, self.per_class, plan.seed
            )
        folds_by_domain = {}
        for domain in plan.domains:
            folds = map_folds(scored.columns[domain], prober.sources, plan.seed)
            if folds is not None:
                folds_by_domain[domain] = folds
        return _Instruments(prober, scorer, folds_by_domain)

    def _row(
        self, number: int, omega: Omega, instruments: _Instruments, passes: Sequence[Collected], index: int
    ) -> _Row:
        """Measure the setting `omega`, which is number `index` in `passes`."""
        scored = passes[0]
        head = HeadFigures({}, {}, None)
        if instruments.scorer is not None:
            head = instruments.scorer.figures(scored.logits[index])
        cells = {f"omega[{domain}]": value for domain, value in omega.items()}
        cells |= head.cells
        cells |= instruments.prober.cells(omega, passes, index)

        dials_up = {domain for domain, value in omega.items() if value}
        points = {}
        for domain, folds in instruments.map_folds.items():
            if dials_up <= {domain}:
                points[domain] = map_points(folds, scored.taps[self.plan.taps[0]][index])
        return _Row(number, cells, head, points)

    def _result(
        self, rows: Sequence[_Row], instruments: _Instruments, turned: tuple[str, ...], compensating: tuple[str, ...]
    ) -> SweepResult:
        task = self.plan.task
        maps = {}
        for domain, folds in instruments.map_folds.items():
            along_line = [row.points[domain] for row in rows if domain in row.points]
            maps[domain] = finished_map(folds, along_line, domain, self.names)
        worst_pairs = {}
        for domain in rows[0].head.worst_pairs:
            worst_pairs[domain] = [row.head.worst_pairs[domain] for row in rows]
        unmeasured = instruments.prober.unmeasured()
        # A head that fails on new recorders at ω = 0, and succeeds at another ω, has learnt something.
        never_learns = all(row.head.learnt_nothing for row in rows)

        result = SweepResult(
            table=pd.DataFrame([row.cells for row in rows]),
            domains=turned,
            metric=task.metric_name if task.is_predicted else instruments.prober.label_metric,
            grid=self.plan.grid,
            notes=list(self._notes(instruments, compensating, len(rows))),
            maps=maps,
            unmeasured={domain: why for domain, why in unmeasured.items() if domain not in compensating},
            worst_pairs=worst_pairs,
            learnt_nothing=rows[0].head.learnt_nothing if never_learns else None,
            constant_name=task.constant_name,
            compensating=compensating,
        )
        return replace(result, warnings=list(self._warnings(result)))

    def _notes(self, instruments: _Instruments, compensating: Sequence[str], settings: int) -> Iterator[str]:
        yield f"Measured on {self.clips.count:,} clips, with {probes_in_words(self.plan.probes)}."
        yield from instruments.prober.notes
        if instruments.scorer is not None:
            yield from instruments.scorer.notes()
        for dial in compensating:
            yield f"The dial {dial} makes up for a recorder, and hides nothing."
        if self.resting:
            yield f"The adapted dials stayed at their own ω: {omega_in_words(self.resting)}"
        if self.plan.on_frames:
            yield "Leakage and variance are those of the time average of the frames that leave the last gated block."
        if settings > 1:
            yield (
                "The variance left can stay high while something faint, such as emotion, is lost. "
                "To follow such a column, name it in keep."
            )

    def _warnings(self, result: SweepResult) -> Iterator[str]:
        if len(result.table) > 1:
            yield from result.unmeasured.values()
        clips = self.training or self.clips
        sources = Sources.listed(clips.count, clips.groups)
        for domain, codes in clips.codes.items():
            tie = measure_tie(self.plan.task, clips.targets, codes, sources, self.plan.seed)
            if tie is not None and tie.is_clear:
                yield (
                    f"{domain} is tied to the label: the label alone predicts it with {percent(tie.predicted)} "
                    f"balanced accuracy (chance {percent(tie.chance)}), so leakage below that must cost accuracy. "
                    "A domain that is fitted as conditional loses only what the label does not explain."
                )
        yield from result.doubts()
        if result.learnt_nothing:
            yield result.learnt_nothing
