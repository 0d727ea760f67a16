"""`objective="linear"`: one pass over the clips, and no gradients."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ...errors import InputError
from ...gates import Gate
from ...gates.checks import check_domains, check_known
from ...gates.projection import ProjectionGate
from ...gates.recentring import RecentringGate
from ...gates.scaling import ScalingGate
from ...gates.shrinkage import BandShrinkage, ShrinkageGate
from ...hooks.places import Place
from ...runtime.clips import Clips
from ...runtime.runner import Runner, training_mode
from ...tasks.base import LabelTask, Task
from ...tasks.transcripts import Transcription
from ...training.loop import History, LoopOptions
from ...wrapper.controls import controller_of
from ..base import METHODS, Method
from .directions import chain, fit_projection
from .matching import Matcher
from .one_recorder import add_blind_gates, has_one_recorder
from .sample import Augmentation, Sample, draw_sample


@dataclass(frozen=True)
class Projections:
    """The fitted gates, in the order in which they act, and what they were fitted from."""

    sample: Sample
    gates: dict[str, ProjectionGate]
    matchers: dict[str, Matcher]


@METHODS.register("linear")
@dataclass(frozen=True, kw_only=True)
class LinearMethod(Method):
    augment: Mapping[str, Augmentation] = field(default_factory=dict)
    conditional: Collection[str] = ()
    open_channels: int | None = None
    on_frames: bool = False
    """Clean the frames that leave the last gated block, and not the embedding."""

    def check(self, domains: Sequence[str]) -> None:
        if callable(self.augment):
            raise InputError('Say whose gates see the augmentation, as in augment={"device": RandomEqualizer(16000)}.')
        for named in (self.conditional, self.augment):
            for domain in check_domains(named) if named else ():
                check_known(domain, tuple(domains))
        if self.open_channels is not None and not (isinstance(self.open_channels, int) and self.open_channels >= 2):
            raise InputError(f"open_channels must be a whole number from 2; got {self.open_channels!r}.")

    def check_clips(self, runner: Runner, task: Task, clips: Clips) -> None:
        super().check_clips(runner, task, clips.of(self.removed(clips)))
        if self.conditional and not (task.is_predicted and isinstance(task, LabelTask)):
            raise InputError("A conditional domain needs a task head and class labels or tags.")
        if self.augment and runner.main_input is None:
            raise InputError("augment= found no signal in the batch to change: a float tensor such as the waveforms.")

    def blocks_to_gate(self, depth: int) -> int:
        return 1

    def removed(self, clips: Clips) -> list[str]:
        """The domains that are erased. The others have one recorder, and are compensated."""
        return [domain for domain in clips.domains if not (domain in self.augment and has_one_recorder(clips, domain))]

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        self.choose_place(runner, clips)
        solved = self.solve(runner, task, clips, options) if self.removed(clips) else None
        self.install(runner, clips, solved, options, keep_untrained=())
        return []

    def choose_place(self, runner: Runner, clips: Clips) -> None:
        """Point `runner` at the last gated block, if that is where the gates will sit."""
        if self.on_frames or not _embedding_can_be_gated(runner, clips.domains[0]):
            runner.block = controller_of(runner.model).blocks[-1]

    def solve(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> Projections:
        removed = self.removed(clips)
        augment = {domain: change for domain, change in self.augment.items() if domain in removed}
        of_frames = self.on_frames or runner.needs_prompt or isinstance(task, Transcription)
        sample = draw_sample(runner, task, clips, augment, progress=options.progress, of_frames=of_frames)
        gates, matchers = {}, {}
        for domain in removed:
            gates[domain], matchers[domain] = fit_projection(
                sample, task, domain, conditional=domain in self.conditional, open_channels=self.open_channels
            )
        # The first gate's reading of the content is what passes all, and the narrowest gate's is the cleanest.
        gates = dict(sorted(gates.items(), key=lambda item: item[1].open_channels))
        chain(list(gates.values()))
        return Projections(sample, gates, matchers)

    def install(
        self,
        runner: Runner,
        clips: Clips,
        solved: Projections | None,
        options: LoopOptions,
        keep_untrained: Collection[str],
    ) -> None:
        """Block gates that nothing will train are taken out, so that they cost neither time nor room."""
        controller, projections = controller_of(runner.model), solved.gates if solved else {}
        place = place_of(runner)
        for domain in clips.domains:
            for fitted in (ProjectionGate, RecentringGate, ShrinkageGate, BandShrinkage):
                controller.remove_gates(domain, fitted.kind)
            if domain not in keep_untrained and all(one.is_untrained() for one in controller.scaling_gates(domain)):
                controller.remove_gates(domain, ScalingGate.kind)
            if domain not in projections:
                add_blind_gates(runner, clips, domain, self.augment[domain], place, options.progress)
        for domain, gate in projections.items():
            controller.add_gate(domain, gate, place)


def place_of(runner: Runner) -> Place:
    """Where the fitted gates sit, once `choose_place` has been called."""
    return "embedding" if runner.block is None else -1


@torch.no_grad()
def _embedding_can_be_gated(runner: Runner, domain: str) -> bool:
    """A user's `forward`, or a container around the wrapped model, may take its embedding from somewhere else."""
    controller = controller_of(runner.model)
    controller.add_gate(domain, _Marker(), "embedding")
    try:
        with training_mode(runner.model, False):
            return bool((runner(runner.example, {domain: 1.0}).embedding - _Marker.VALUE).abs().max() < 1e-2)
    finally:
        controller.remove_gates(domain, _Marker.kind)


class _Marker(Gate):
    kind, VALUE = "marker", 0.5

    def forward(self, x: torch.Tensor, omega: torch.Tensor) -> torch.Tensor:
        return torch.full_like(x, self.VALUE)
