"""The robust objective's settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import Tensor

from ...errors import InputError
from ...gates.checks import check_domains, check_known
from ...runtime.clips import Clips, check_cells
from ...runtime.runner import Runner
from ...tasks import Task
from ...training.loop import History, LoopOptions, epochs_for, train
from ..base import METHODS, Method, check_numbers
from .objective import RobustObjective

Augmentation: TypeAlias = Callable[[Tensor], Tensor]
MAX_TAGS = 20_000
_CLIPS_A_TURN = 24_000


@METHODS.register("robust")
@dataclass(frozen=True, kw_only=True)
class RobustMethod(Method):
    epochs: int | None = None
    lr: float = 2e-3
    strength: float = 1.0
    augment: Mapping[str, Augmentation] = field(default_factory=dict)
    conditional: Collection[str] = ()
    open_channels: int | None = None

    def check(self, domains: Sequence[str]) -> None:
        check_numbers(self.epochs, lr=self.lr, strength=self.strength)
        if callable(self.augment):
            raise InputError('Say whose gates see the augmentation, as in augment={"device": RandomEqualizer(16000)}.')
        for named in (self.conditional, self.augment):
            for domain in check_domains(named) if named else ():
                check_known(domain, tuple(domains))
        if self.open_channels is not None and not (isinstance(self.open_channels, int) and self.open_channels >= 2):
            raise InputError(f"open_channels must be a whole number from 2; got {self.open_channels!r}.")

    def check_size(self, clips: int, labels: int, values: dict[str, int], *, tags: bool) -> None:
        if tags and labels > MAX_TAGS:
            raise InputError(f"There are {labels:,} tags, above the limit of {MAX_TAGS:,}. Leave out the rarest.")
        for domain in self.conditional:
            fix = "Use fewer clips or classes, or no conditional domain."
            check_cells(max(clips, values[domain]), labels, "A conditional adversary's priors", fix)

    def blocks_to_gate(self, depth: int) -> int:
        return max(2, depth // 3)  # the top gates do the removing, and nothing below them needs a backward pass

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        objective = RobustObjective(runner, task, clips, **{k: v for k, v in vars(self).items() if k != "epochs"})
        return train(objective, clips, self.epochs or epochs_for(_CLIPS_A_TURN * len(objective.turns), clips), options)
