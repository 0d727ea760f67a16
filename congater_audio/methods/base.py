"""What every method is: a frozen dataclass of settings with a `fit`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from ..errors import InputError
from ..registry import Registry
from ..runtime.clips import Clips
from ..runtime.runner import Runner
from ..tasks import Task
from ..training.loop import History, LoopOptions


@dataclass(frozen=True, kw_only=True)
class Method:
    """Its fields are keywords of `fit`, and their defaults are those of Python and of the command line."""

    kind: ClassVar[str]
    needs_labels: ClassVar[bool] = False

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        """Fit the gates of `clips.domains`. torch is seeded, alike in all processes."""
        raise NotImplementedError

    def check(self, domains: Sequence[str]) -> None:
        """Refuse settings that cannot work, before any clip is read."""

    def check_clips(self, runner: Runner, task: Task, clips: Clips) -> None:
        """Refuse data that the method cannot learn from, before any gate changes."""
        for domain in clips.domains:
            if len(clips.values_seen(domain)) < 2:
                raise InputError(
                    f"The clips have fewer than two known values of {domain!r}, so there is nothing to remove. For a "
                    f"dial from one recorder, the default objective takes augment={{{domain!r}: Recolouring(rate)}}."
                )
        if self.needs_labels and not task.is_predicted:
            raise InputError(
                f"The {self.kind} objective needs a task head and labels. Use the default one without them."
            )

    def blocks_to_gate(self, depth: int) -> int:
        """How many of the top blocks `congater-audio train` gates."""
        return depth

    @classmethod
    def setting_names(cls) -> set[str]:
        return {field.name for field in fields(cls)}

    def described(self) -> dict[str, Any]:
        """What can be compared when resuming; a function of the user's has no identity across programs."""
        plain = {name: value for name, value in vars(self).items() if not callable(value)}
        listed = {name: sorted(value) for name, value in plain.items() if isinstance(value, Collection)}
        return plain | listed | {"objective": self.kind}


METHODS = Registry[Method]("objective")


def check_numbers(epochs: int | None, **numbers: float) -> None:
    if epochs is not None and not (isinstance(epochs, int) and epochs >= 1):
        raise InputError(f"epochs must be a whole number from 1; got {epochs!r}.")
    for name, value in numbers.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be a finite number, 0 or more; got {value}.")
