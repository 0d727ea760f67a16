"""What every method is: a frozen dataclass of settings with a `fit`, which collects, solves and installs."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from ..errors import InputError
from ..gates import Gate
from ..hooks.places import Place
from ..registry import Registry
from ..runtime.clips import Clips
from ..runtime.runner import Runner, training_mode
from ..tasks import Task
from ..training.loop import History, LoopOptions
from ..wrapper.controller import DialPlace, Purpose, Role
from ..wrapper.controls import controller_of
from ..wrapper.taps import cleans_frames

FittedPlace: TypeAlias = Literal["frames", "embedding"]
"""Where a solver's gate goes, which is also the tap that it is fitted on."""


@dataclass(frozen=True, kw_only=True)
class Method:
    """Its fields are keywords of `fit` and flags of `train`, and their defaults are those of both."""

    kind: ClassVar[str]
    role: ClassVar[Role] = "erasing"
    """That of the dials that it fits."""
    needs_labels: ClassVar[bool] = False
    gate_order: ClassVar[Mapping[str, int]] = {}
    """The kinds of gate that it installs. At one place, lower ranks act first, whichever method was fitted first."""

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

    @property
    def changes_backbone(self) -> bool:
        return False

    def columns(self) -> tuple[str, ...]:
        """The batches' keys that it reads, beside the target and the domains."""
        return tuple(vars(self).get("keep", ()))

    def blocks_to_gate(self, depth: int) -> int:
        """How many of the top blocks `congater-audio train` gates."""
        return depth

    def install(
        self,
        runner: Runner,
        domain: str,
        gates: Sequence[tuple[Place | Literal["frames"], Gate]],
        *,
        trains_blocks: bool = False,
    ) -> None:
        """Replace whatever a method has fitted for `domain`.

        Block gates that were never trained go too, so that they cost neither time nor room, unless `trains_blocks`.
        """
        controller = controller_of(runner.model)
        ranks = {kind: rank for method in METHODS.values() for kind, rank in method.gate_order.items()}
        for kind in ranks:
            controller.remove_gates(domain, kind)
        if not trains_blocks:
            controller.remove_untrained_gates(domain)
        for place, gate in gates:
            controller.add_gate(domain, gate, place)
        controller.sort_gates(ranks)
        cleans: DialPlace = "frames" if any(place == "frames" for place, _ in gates) else "embedding"
        controller.purposes[domain] = Purpose(self.role, cleans)

    @classmethod
    def setting_names(cls) -> set[str]:
        return {field.name for field in fields(cls)}

    def described(self) -> dict[str, Any]:
        """What can be compared when resuming; a function of the user's has no identity across programs."""
        plain = {name: value for name, value in vars(self).items() if not callable(value)}
        listed = {name: sorted(value) for name, value in plain.items() if isinstance(value, Collection)}
        return plain | listed | {"objective": self.kind}


METHODS = Registry[Method]("objective")


@torch.no_grad()
def place_of(runner: Runner, on_frames: bool | None = None) -> FittedPlace:
    """By default, a new gate joins any that are on the frames.

    A user's `forward`, or a container around the wrapped model, may take its embedding from where no gate reaches it.
    """
    if cleans_frames(runner.model) if on_frames is None else on_frames:
        return "frames"
    controller = controller_of(runner.model)
    controller.add_gate(controller.domains[0], _Marker(), "embedding")
    try:
        with training_mode(runner.model, False):
            embedding = runner(runner.example, {controller.domains[0]: 1.0}).embedding
    finally:
        controller.remove_gates(controller.domains[0], _Marker.kind)
    return "embedding" if (embedding - _Marker.VALUE).abs().max() < 1e-2 else "frames"


class _Marker(Gate):
    kind, VALUE = "marker", 0.5

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        return torch.full_like(x, self.VALUE)


def check_numbers(epochs: int | None, **numbers: float) -> None:
    if epochs is not None and not (isinstance(epochs, int) and epochs >= 1):
        raise InputError(f"epochs must be a whole number from 1; got {epochs!r}.")
    for name, value in numbers.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be a finite number, 0 or more; got {value}.")
