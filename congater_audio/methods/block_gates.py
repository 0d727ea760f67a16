"""The default method: the linear method's projection, and the paper's scaling gates trained below it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..backbones.depth_classifier import DepthClassifier
from ..gates.projection import ProjectionGate
from ..gates.recentring import OMEGAS, RecentringGate
from ..gates.scaling import ScalingGate
from ..runtime.batches import Replay
from ..runtime.clips import SAMPLED_CLIPS, Clips
from ..runtime.runner import Runner, training_mode
from ..tasks import Task
from ..training.loop import History, LoopOptions, train
from ..wrapper.controls import controller_of
from ..wrapper.taps import last_gated_block, tapping
from .base import METHODS, FittedPlace, check_numbers, place_of
from .block_training import BlockGateObjective, without_gates
from .erasing import LinearMethod, projections_at, put_last

FEWEST_CLIPS = 1600
"""Block gates are trained by default from this many clips on. On fewer they have not beaten the projection."""

_FRAME_BUDGET = 500_000  # frames in a default training, which then takes about as long whatever the clips' length
_FEWEST_EPOCHS = 3  # stopping early needs so many to compare
_MOST_EPOCHS = 12  # very short clips would otherwise be learnt by heart
_FEWEST_TRAINED_CLIPS = 128  # however long they are, so that a clip has some neighbours
_RECENTRING_CLIPS = 64  # each clip is compared with itself, so few are enough


@METHODS.register("robust")
@dataclass(frozen=True, kw_only=True)
class RobustMethod(LinearMethod):
    """Fits depth gates and projections, and then trains block gates to take out what those leave of each domain."""

    fits_depth_gates = True

    epochs: int | None = None
    """By default, held-out clips decide how long the block gates learn, and whether they stay."""
    lr: float = 1e-2
    strength: float = 1.0

    def check(self, domains: Sequence[str]) -> None:
        check_numbers(self.epochs, lr=self.lr, strength=self.strength)
        super().check(domains)

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        # The gates' target is made of clips' averages, so it says nothing of single frames.
        is_promising = clips.count >= FEWEST_CLIPS and not self.reads_frames(runner)
        if not (self.epochs or is_promising):
            return super().fit(runner, task, clips, options)
        if _reads_no_block(runner):
            options.notes.append("No block gates are trained, since the head reads only the first block's input.")
            return super().fit(runner, task, clips, options)

        place = place_of(runner, self.on_frames)
        dials = self.solve(runner, clips, place, options)
        most_clips, epochs = self._length_of_training(runner, clips)
        batches = clips.replay(runner, most_clips)
        if not self.epochs and len(batches) < 2:  # no batch could be held out
            self.place_gates(runner, place, dials)
            return []

        objective = BlockGateObjective(
            runner,
            clips,
            place,
            # A compiled model cannot replay the frozen part's work.
            batches=[dict(batch) for batch in batches] if options.compile else batches,
            method=self,
            dials=dials,
            lr=self.lr,
            strength=self.strength,
            holds_out=not self.epochs,
        )
        training_clips = replace(clips, loader=objective.training_batches, transform=None)
        history = train(objective, training_clips, epochs, options)
        if not self.epochs:
            options.notes.append(objective.keep_best(history))
        self._recentre(runner, clips, place, batches)
        return history

    def _length_of_training(self, runner: Runner, clips: Clips) -> tuple[int, int]:
        """The most clips to train on, and the number of epochs."""
        if self.epochs:
            return SAMPLED_CLIPS, self.epochs
        clip_budget = _FRAME_BUDGET // _frames_a_clip(runner)
        most_clips = min(max(clip_budget // _FEWEST_EPOCHS, _FEWEST_TRAINED_CLIPS), SAMPLED_CLIPS)
        epochs = clip_budget // min(most_clips, clips.count)
        return most_clips, min(max(epochs, _FEWEST_EPOCHS), _MOST_EPOCHS)

    def _recentre(self, runner: Runner, clips: Clips, place: FittedPlace, batches: Replay) -> None:
        """Add gates that take out the shift which block gates give to every embedding below ω = 1.

        Training sees only the directions that are open at 1, and moves the mean freely in the others. The shift is
        taken out in front of all projections, so that each reads embeddings like those that it was fitted on.
        """
        controller = controller_of(runner.model)
        clip_count = sum(len(batch[clips.domains[0]]) for batch in batches)
        few_batches = Replay(batches[:: 1 + clip_count // _RECENTRING_CLIPS])
        for domain in clips.domains:
            if controller.scaling_gates(domain):
                drifts = _drifts(runner, few_batches, place, domain)
                gate = RecentringGate(drifts.shape[1])
                gate.load_state_dict({"drifts": drifts})
                controller.add_gate(domain, gate, place)
        put_last(runner, place, projections_at(runner, place))


def _reads_no_block(runner: Runner) -> bool:
    model = controller_of(runner.model).model
    return isinstance(model, DepthClassifier) and model.depths == (0,)


@torch.no_grad()
def _frames_a_clip(runner: Runner) -> int:
    block = last_gated_block(runner.model)
    with training_mode(runner.model, False), tapping(runner.model, [block]) as tapped:
        runner(runner.example, {})
    return tapped.frames(block).states.shape[1]


def _drifts(runner: Runner, batches: Replay, place: FittedPlace, domain: str) -> Tensor:
    """How far the domain's block gates move the mean of what enters its projection, at each of `OMEGAS`."""

    def mean_embeddings() -> Tensor:
        settings = [{domain: omega} for omega in OMEGAS]
        collected = runner.collect(batches, settings, [place], logits=False, title="Recentring")
        return torch.stack(collected.taps[place]).mean(1)

    with without_gates(runner, [domain], ProjectionGate.kind):
        with_block_gates = mean_embeddings()
        with without_gates(runner, [domain], ScalingGate.kind):
            return with_block_gates - mean_embeddings()
