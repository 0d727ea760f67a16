"""`objective="linear"`: one pass over the clips, a projection gate for each domain, and no gradients."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..gates.checks import check_domains, check_known
from ..gates.depth import DepthGate
from ..gates.projection import ProjectionGate
from ..gates.recentring import RecentringGate
from ..runtime.clips import Clips
from ..runtime.collected import Augmentation, Collected, Tap
from ..runtime.runner import Runner
from ..solvers.chaining import chain
from ..solvers.erasing import check_open_channels, erase, problems_of
from ..solvers.nuisance import Problem
from ..tasks.base import LabelTask, Task
from ..tasks.classes import Classification
from ..tasks.numbers import Regression
from ..training.loop import History, LoopOptions
from ..wrapper.controls import controller_of, domains_of
from ..wrapper.taps import cleans_frames
from .base import METHODS, FittedPlace, Method, place_of
from .depths.examples import has_enough_labels
from .depths.gate import Trial, can_read_depths, copies_of_each, fit_depth_gate, keep_for_adapt, statistics_of
from .frames import open_what_frames_need

_MOST_TAGS = 1024  # the regression on the tags takes the cube of their number
_MOST_OUTPUTS_SHARE = 0.25  # of the width; with more directions open, the dial would remove little
_FRAME_SCATTER_AT: dict[FittedPlace, Tap] = {"frames": "frame_scatter", "embedding": "embedding_scatter"}


class DialGates(NamedTuple):
    """What is fitted in closed form for one domain, in the order in which it acts."""

    depth_gate: DepthGate | None
    projection: ProjectionGate


@METHODS.register("linear")
@dataclass(frozen=True, kw_only=True)
class LinearMethod(Method):
    """Closes each domain's directions of the embedding. The settings are those that `fit` describes."""

    gate_order: ClassVar[Mapping[str, int]] = {DepthGate.kind: 30, RecentringGate.kind: 40, ProjectionGate.kind: 50}
    fits_depth_gates: ClassVar[bool] = False
    """Without them, the dial is a linear map of the embedding, which `merge` can fold into the head."""

    augment: Mapping[str, Augmentation] = field(default_factory=dict)
    conditional: Collection[str] = ()
    keep: Collection[str] = ()
    open_channels: int | None = None
    on_frames: bool | None = None
    """Clean the frames that leave the last gated block, and not the embedding. By default, as earlier gates do."""

    def check(self, domains: Sequence[str]) -> None:
        if callable(self.augment):
            raise InputError('Say whose gates see the augmentation, as in augment={"device": RandomEqualizer(16000)}.')
        for named_domains in (self.conditional, self.augment):
            if named_domains:
                for domain in check_domains(named_domains):
                    check_known(domain, tuple(domains))
        if isinstance(self.keep, str):
            raise InputError(f"keep must be a list of columns, not a bare string. Write keep=[{self.keep!r}].")
        for name in self.keep:
            if name in domains:
                raise InputError(f"{name!r} cannot be both kept and removed. Each dial keeps the other domains anyway.")
        check_open_channels(self.open_channels)

    def check_clips(self, runner: Runner, task: Task, clips: Clips) -> None:
        super().check_clips(runner, task, clips)
        if self.conditional and not isinstance(task, LabelTask | Regression):
            raise InputError("A conditional domain needs labels: classes, tags or numbers.")
        if self.augment and runner.main_input is None:
            raise InputError("augment= found no signal in the batch to change: a float tensor such as the waveforms.")

    def blocks_to_gate(self, depth: int) -> int:
        return 1

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        place = place_of(runner, self.on_frames)
        dials = self.solve(runner, clips, place, options)
        self.place_gates(runner, place, dials)
        return []

    def solve(self, runner: Runner, clips: Clips, place: FittedPlace, options: LoopOptions) -> dict[str, DialGates]:
        """Fit each domain's gates from one pass over a sample of the clips. Nothing is installed yet."""
        reads_depths = place == "embedding" and can_read_depths(runner, clips)
        taps = self._taps(runner, place, with_depths=reads_depths)
        copy_count = copies_of_each(clips) if reads_depths and self.fits_depth_gates else 1
        copied_domains = [domain for domain in clips.domains if domain in self.augment] * copy_count
        sample = clips.sample(runner, taps, [self.augment[domain] for domain in copied_domains])
        reads_depths = reads_depths and has_enough_labels(runner.task, sample.columns[runner.task.key])
        problems = self.problems(runner, sample, place)
        frame_scatter = self._frame_scatter(runner, sample, place)

        dials = {}
        for domain in clips.domains:
            own_copies = [number for number, copied in enumerate(copied_domains, 1) if copied == domain]
            settings = [0, *own_copies]  # setting 0 holds the clean clips
            problem = replace(problems[domain], frame_scatter=frame_scatter)

            depth_gate = None
            if reads_depths:
                trial = Trial.on(runner.task, sample, settings, [domain], self.conditional)
                if self.fits_depth_gates:
                    depth_gate, statistics, finding = fit_depth_gate(runner, clips, trial, trial.embeddings)
                    options.notes.append(f"The dial for {domain} {finding}.")
                else:
                    statistics = statistics_of(runner, clips, trial)
                keep_for_adapt(runner, statistics)
                problem = _keeping_head(problem, statistics.head.read)
            clean, *copies = [_behind(depth_gate, sample, place, setting) for setting in settings]
            problem = replace(problem, x=clean, copies=copies[0] if copies else None)

            erasure = erase(problem, self.open_channels)
            if frame_scatter is None or self.open_channels:
                outcome = erasure.leakage_in_words()
            else:
                outcome = open_what_frames_need(runner, clips, place, domain, erasure)
            options.notes.append(f"{erasure.count_in_words(domain)} {outcome}")
            dials[domain] = DialGates(depth_gate, erasure.gate)
        return dials

    def reads_frames(self, runner: Runner) -> bool:
        """Whether what follows the gate reads single frames, and not only their average."""
        on_frames = self.on_frames
        if on_frames is None:
            on_frames = cleans_frames(runner.model)
        logits = runner.example_outputs.logits
        has_logits_for_each_frame = logits is not None and logits.ndim == 3
        has_decoder = runner.call.needs_prompt
        return on_frames or has_decoder or has_logits_for_each_frame

    def problems(self, runner: Runner, sample: Collected, place: FittedPlace) -> dict[str, Problem]:
        """State the problem of each of the model's domains that the clips have.

        Domains that are not being fitted are included, so that it does not matter which are fitted together.
        """
        domains = {name: sample.columns[name] for name in domains_of(runner.model) if name in sample.columns}
        kept = [_codes_or_numbers(sample.columns[name]) for name in self.keep]
        label = _label_to_keep(runner.task, sample)
        return problems_of(sample.taps[place][0], domains, label, kept, sample.groups(), self.conditional)

    def place_gates(
        self, runner: Runner, place: FittedPlace, dials: Mapping[str, DialGates], *, trains_blocks: bool = False
    ) -> None:
        """Install the gates, and chain their projections with those that earlier fits left at this place."""
        # The last depth gate has the last word, so those that have learnt from copies go last.
        for domain in sorted(dials, key=lambda domain: domain in self.augment):
            gates = [(place, gate) for gate in dials[domain] if gate is not None]
            self.install(runner, domain, gates, trains_blocks=trains_blocks)
        put_last(runner, place, chain(projections_at(runner, place)))

    def _taps(self, runner: Runner, place: FittedPlace, *, with_depths: bool) -> list[Tap]:
        taps: list[Tap] = [place]
        if self.reads_frames(runner):
            taps.append(_FRAME_SCATTER_AT[place])
        if with_depths:
            taps.append("depths")
        return taps

    def _frame_scatter(self, runner: Runner, sample: Collected, place: FittedPlace) -> Tensor | None:
        tap = _FRAME_SCATTER_AT[place]
        if self.reads_frames(runner) and tap in sample.taps:
            return sample.taps[tap][0].double()
        return None


def projections_at(runner: Runner, place: FittedPlace) -> dict[str, ProjectionGate]:
    """The projection gates at a place, by domain, in the order in which they act."""
    controller = controller_of(runner.model)
    projections = {}
    for placed in controller.placed():
        if placed.place == controller.checked_place(place) and isinstance(placed.gate, ProjectionGate):
            projections[placed.domain] = placed.gate
    return projections


def put_last(runner: Runner, place: FittedPlace, projections: Mapping[str, ProjectionGate]) -> None:
    """Make these installed projections act behind all other gates of their place, in the order given."""
    controller = controller_of(runner.model)
    for domain, projection in projections.items():
        controller.remove_gates(domain, projection.kind)
        controller.add_gate(domain, projection, place)


def _keeping_head(problem: Problem, head_weights: Tensor) -> Problem:
    """Make a conditional dial keep what the head reads, unless that would leave too many directions open.

    Rare pairs of label and value have too few clips for the dial to find those directions itself. Without them, the
    worst pair's accuracy would fall as ω rises.
    """
    width, outputs = head_weights.shape
    if problem.conditional and outputs <= _MOST_OUTPUTS_SHARE * width:
        return replace(problem, head=head_weights.double())
    return problem


def _behind(gate: DepthGate | None, sample: Collected, place: FittedPlace, setting: int) -> Tensor:
    """What the projection gets at ω = 1, for one setting of the sample."""
    embeddings = sample.taps[place][setting]
    if gate is not None:
        with torch.device("cpu"):
            embeddings = gate(embeddings, torch.ones(()), sample.depths[setting][:, list(gate.depths)])
    return embeddings.double()


def _codes_or_numbers(cells: Tensor) -> Tensor:
    """A batch's column as the solver takes it: codes `[clips]`, or numbers `[clips, columns]`."""
    if cells.ndim == 1 and not cells.is_floating_point():
        return cells
    return cells.reshape(len(cells), -1).double()


def _label_to_keep(task: Task, sample: Collected) -> Tensor | None:
    """What the task needs to stay readable.

    That is each clip's label. The model's own answer stands in where a label is missing, and for a task whose targets
    are neither classes, tags nor numbers.
    """
    logits = None
    if task.is_predicted and sample.logits:
        logits = sample.logits[0]
    if not isinstance(task, LabelTask | Regression) or task.key not in sample.columns:
        return logits

    targets = sample.columns[task.key]
    if isinstance(task, Regression):
        return targets[:, :_MOST_TAGS]
    is_known = targets >= 0
    if isinstance(task, Classification):
        if logits is None:
            return targets
        return targets.where(is_known, logits.argmax(1))
    guesses = torch.nan if logits is None else task.probabilities(logits)
    return targets.float().where(is_known, guesses)[:, :_MOST_TAGS]
