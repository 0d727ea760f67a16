"""The default: the linear method's gate at the embedding, and block gates that are trained below it."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from ...runtime.clips import Clips
from ...runtime.runner import Runner
from ...tasks import Task
from ...training.loop import History, LoopOptions, epochs_for, train
from ...wrapper.controls import controller_of
from ..base import METHODS, check_numbers
from ..linear.method import LinearMethod, place_of
from .drift import add_recentring
from .objective import RobustObjective


@METHODS.register("robust")
@dataclass(frozen=True, kw_only=True)
class RobustMethod(LinearMethod):
    epochs: int | None = None
    clips_a_turn: int = 6400
    """What sets the number of epochs, if that is not given."""
    lr: float = 2e-3
    strength: float = 1.0

    def check(self, domains: Sequence[str]) -> None:
        check_numbers(self.epochs, lr=self.lr, strength=self.strength)
        super().check(domains)

    def blocks_to_gate(self, depth: int) -> int:
        return max(2, depth // 3)  # the top gates do the removing, and nothing below them needs a backward pass

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        if not self.removed(clips):
            return super().fit(runner, task, clips, options)
        with nullcontext() if options.compile else runner.keeping_frozen_outputs():
            objective = self.objective(runner, task, clips, options)
            epochs = self.epochs or epochs_for(self.clips_a_turn * len(objective.turns), clips)
            history = train(objective, clips, epochs, options)
            add_recentring(runner, clips, objective.solved, place_of(runner))
        return history

    def objective(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> RobustObjective:
        self.choose_place(runner, clips)
        solved = self.solve(runner, task, clips, options)
        controller_of(runner.model).add_scaling_gates(list(solved.gates))
        return RobustObjective(
            runner,
            task,
            clips,
            solved,
            install=lambda: self.install(runner, clips, solved, options, keep_untrained=solved.gates),
            lr=self.lr,
            strength=self.strength,
            augment=self.augment,
            compiled=options.compile,
        )
