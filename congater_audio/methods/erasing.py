"""`objective="linear"`: one pass over the clips, a projection gate for each domain, and no gradients."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import InputError
from ..gates.checks import check_domains, check_known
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
from ..wrapper.controller import Purpose
from ..wrapper.controls import controller_of, domains_of
from ..wrapper.taps import cleans_frames
from .base import METHODS, FittedPlace, Method, place_of
from .frames import open_what_frames_need

_MOST_TAGS = 1024


@METHODS.register("linear")
@dataclass(frozen=True, kw_only=True)
class LinearMethod(Method):
    gate_order: ClassVar[Mapping[str, int]] = {RecentringGate.kind: 40, ProjectionGate.kind: 50}

    augment: Mapping[str, Augmentation] = field(default_factory=dict)
    conditional: Collection[str] = ()
    keep: Collection[str] = ()
    open_channels: int | None = None
    on_frames: bool | None = None
    """Clean the frames that leave the last gated block, and not the embedding. By default, as earlier gates do."""

    def check(self, domains: Sequence[str]) -> None:
        if callable(self.augment):
            raise InputError('Say whose gates see the augmentation, as in augment={"device": RandomEqualizer(16000)}.')
        for named in (self.conditional, self.augment):
            for domain in check_domains(named) if named else ():
                check_known(domain, tuple(domains))
        if isinstance(self.keep, str):
            raise InputError(f"keep must be a list of columns, not a bare string. Write keep=[{self.keep!r}].")
        if both := sorted({*self.keep} & {*domains}):
            raise InputError(f"{both[0]!r} cannot be both kept and removed. Each dial keeps the other domains anyway.")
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
        self.place_gates(runner, place, self.solve(runner, clips, place, options))
        return []

    def solve(
        self, runner: Runner, clips: Clips, place: FittedPlace, options: LoopOptions
    ) -> dict[str, ProjectionGate]:
        augmented = [domain for domain in clips.domains if domain in self.augment]
        scatter: Tap = "frame_scatter" if place == "frames" else "embedding_scatter"
        taps: list[Tap] = [place, *[scatter] * self.reads_frames(runner)]
        sample = clips.sample(runner, taps, [self.augment[domain] for domain in augmented])
        problems, gates = self.problems(runner, sample, place), {}
        frames = sample.taps[scatter][0].double() if scatter in taps and scatter in sample.taps else None
        for domain in clips.domains:
            copies = [sample.taps[place][1 + augmented.index(domain)].double()] if domain in augmented else []
            erasure = erase(replace(problems[domain], copies=copies, frame_scatter=frames), self.open_channels)
            if frames is None or self.open_channels:
                options.notes.append(erasure.sentence(domain))
            else:
                options.notes.append(open_what_frames_need(runner, clips, place, domain, erasure))
            gates[domain] = erasure.gate
        return gates

    def reads_frames(self, runner: Runner) -> bool:
        """Whether what follows the gate reads single frames, and not only their average."""
        logits, on_frames = runner.example_outputs.logits, self.on_frames
        on_frames = cleans_frames(runner.model) if on_frames is None else on_frames
        return on_frames or runner.call.needs_prompt or (logits is not None and logits.ndim == 3)

    def problems(self, runner: Runner, sample: Collected, place: FittedPlace) -> dict[str, Problem]:
        """For every domain of the model that the clips have, so that it does not matter which are fitted together."""
        domains = {name: sample.columns[name] for name in domains_of(runner.model) if name in sample.columns}
        kept = [_as_column(sample.columns[name]) for name in self.keep]
        label = _label(runner.task, sample)
        return problems_of(sample.taps[place][0], domains, label, kept, sample.groups(), self.conditional)

    def place_gates(
        self, runner: Runner, place: FittedPlace, gates: Mapping[str, ProjectionGate], *, trains_blocks: bool = False
    ) -> None:
        """They are chained with those that earlier calls put there."""
        for domain in gates:
            self.install(runner, domain, [], trains_blocks=trains_blocks)
        controller = controller_of(runner.model)
        for domain, gate in chain(projections_at(runner, place) | dict(gates)).items():
            controller.remove_gates(domain, gate.kind)
            controller.add_gate(domain, gate, place)
            controller.purposes[domain] = Purpose(self.role, place)


def projections_at(runner: Runner, place: FittedPlace) -> dict[str, ProjectionGate]:
    """By domain, in the order in which they act."""
    controller = controller_of(runner.model)
    here = [one for one in controller.placed() if one.place == controller.checked_place(place)]
    return {one.domain: one.gate for one in here if isinstance(one.gate, ProjectionGate)}


def _as_column(cells: Tensor) -> Tensor:
    return cells if cells.ndim == 1 and not cells.is_floating_point() else cells.reshape(len(cells), -1).double()


def _label(task: Task, sample: Collected) -> Tensor | None:
    """An unlabelled clip counts as what the model takes it for, and a task of the user's own as the model's outputs."""
    logits = sample.logits[0] if task.is_predicted and sample.logits else None
    if not isinstance(task, LabelTask | Regression) or task.key not in sample.columns:
        return logits
    targets = sample.columns[task.key]
    if isinstance(task, Classification):
        return targets if logits is None else targets.where(targets >= 0, logits.argmax(1))
    if isinstance(task, LabelTask):
        targets = targets.float().where(targets >= 0, torch.nan if logits is None else task.probabilities(logits))
    return targets[:, :_MOST_TAGS]
