"""What every method is: a frozen dataclass of settings whose `fit` collects, solves and installs."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from ..errors import InputError
from ..gates import Gate
from ..gates.depth import RecorderGate
from ..gates.equalizer import BandShift, Filter
from ..gates.shrinkage import Realignment
from ..hooks.places import Place
from ..registry import Registry
from ..runtime.clips import Clips
from ..runtime.runner import Runner, training_mode
from ..tasks import Task
from ..training.loop import History, LoopOptions
from ..wrapper.controller import Controller, Purpose, Role
from ..wrapper.controls import controller_of
from ..wrapper.taps import cleans_frames

FittedPlace: TypeAlias = Literal["frames", "embedding"]
"""Where a solver's gate goes. It is also the name of the tap that the gate is fitted on."""
PlacedGates: TypeAlias = Sequence[tuple[Place | FittedPlace, Gate]]

# An equaliser acts before all else. A recorder's own readout has the last word before the projections.
_ORDER_OF_ADAPTED_GATES = {BandShift.kind: 10, Filter.kind: 10, Realignment.kind: 35, RecorderGate.kind: 36}


@dataclass(frozen=True, kw_only=True)
class Method:
    """A way to fit gates. Its fields are keywords of `fit` and flags of `train`, with the same defaults."""

    kind: ClassVar[str]
    role: ClassVar[Role] = "erasing"
    """The role of the dials that it fits."""
    needs_labels: ClassVar[bool] = False
    gate_order: ClassVar[Mapping[str, int]] = {}
    """A rank for each kind of gate that it installs. At one place, lower ranks act first."""

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        """Fit the gates of `clips.domains`. torch has been seeded, alike in all processes."""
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
        """Whether fitting also trains the model's own weights."""
        return False

    def columns(self) -> tuple[str, ...]:
        """Return the batches' keys that it reads, beside the target and the domains."""
        return tuple(getattr(self, "keep", ()))

    def blocks_to_gate(self, depth: int) -> int:
        """Return how many of the top blocks `congater-audio train` gates."""
        return depth

    def install(self, runner: Runner, domain: str, gates: PlacedGates, *, trains_blocks: bool = False) -> None:
        """Replace whatever has been fitted for `domain` by these gates.

        Block gates that were never trained would only cost time and room. So they go too, unless
        the method `trains_blocks` next.
        """
        controller = controller_of(runner.model)
        if not trains_blocks:
            controller.remove_untrained_gates(domain)
        replace_gates(controller, domain, gates, self.role)

    @classmethod
    def setting_names(cls) -> set[str]:
        """Return the names of its fields."""
        return {field.name for field in fields(cls)}

    def described(self) -> dict[str, Any]:
        """Return the settings that a resumed training can compare.

        A function of the user's has no identity across programs, so functions are left out.
        """
        described: dict[str, Any] = {}
        for name, value in vars(self).items():
            if not callable(value):
                described[name] = sorted(value) if isinstance(value, Collection) else value
        return described | {"objective": self.kind}


METHODS = Registry[Method]("objective")


def replace_gates(controller: Controller, domain: str, gates: PlacedGates, role: Role) -> None:
    """Swap a dial's solved gates for new ones, put all gates in order, and state the dial's purpose."""
    ranks = dict(_ORDER_OF_ADAPTED_GATES)
    for method in METHODS.values():
        ranks.update(method.gate_order)
    for kind in ranks:
        controller.remove_gates(domain, kind)
    for place, gate in gates:
        controller.add_gate(domain, gate, place)
    controller.sort_gates(ranks)
    is_on_frames = any(place == "frames" for place, _ in gates)
    controller.purposes[domain] = Purpose(role, "frames" if is_on_frames else "embedding")


def place_of(runner: Runner, on_frames: bool | None = None) -> FittedPlace:
    """Return where a new gate goes. By default it joins any gates that are on the frames."""
    if on_frames is None:
        on_frames = cleans_frames(runner.model)
    if on_frames or not gates_reach_embedding(runner):
        return "frames"
    return "embedding"


@torch.no_grad()
def gates_reach_embedding(runner: Runner) -> bool:
    """Say whether a gate at the embedding changes what the runner takes for the embedding.

    A user's `forward`, or a container around the wrapped model, may take it from somewhere else.
    """
    controller = controller_of(runner.model)
    domain = controller.domains[0]
    controller.add_gate(domain, _Marker(), "embedding")
    try:
        with training_mode(runner.model, False):
            embedding = runner(runner.example, {domain: 1.0}).embedding
    finally:
        controller.remove_gates(domain, _Marker.kind)
    return torch.allclose(embedding, torch.full_like(embedding, _Marker.VALUE), atol=1e-2)


class _Marker(Gate):
    """Overwrites its input with a value that is easy to recognise."""

    kind = "marker"
    VALUE = 0.5

    def forward(self, x: Tensor, omega: Tensor) -> Tensor:
        return torch.full_like(x, self.VALUE)


def check_numbers(epochs: int | None, **numbers: float) -> None:
    """Refuse a number of epochs below 1, and other numbers that are negative or not finite."""
    if epochs is not None and not (isinstance(epochs, int) and epochs >= 1):
        raise InputError(f"epochs must be a whole number from 1; got {epochs!r}.")
    for name, value in numbers.items():
        if not 0 <= value < math.inf:
            raise InputError(f"{name} must be a finite number, 0 or more; got {value}.")
