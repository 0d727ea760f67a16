"""The object that knows a wrapped model's dials and gates.

It is no module, so it adds nothing to the model's state dict.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gates import Gate
from ..gates.dial import Dial
from ..gates.layer import ConGaterLayer
from ..gates.scaling import PAPER_BIAS, ScalingGate
from ..hooks.depths import DepthReader
from ..hooks.discovery import Site, speech_encoder
from ..hooks.override import Override
from ..hooks.places import BlockHook, DenseForBackward, EmbeddingHook, GateHook, HeadTap, InputHook, Place, Reads
from ..hooks.weights import head_state

Role: TypeAlias = Literal["erasing", "compensating", "adapted"]
"""An erasing dial removes its domain. A compensating one makes up for unknown recorders, and an
adapted one for a single known recorder. Those two hide nothing, so their domain needs no values."""
DialPlace: TypeAlias = Literal["embedding", "frames"]
"""What a dial cleans: the head's input, or the frames that leave the last gated block."""


@dataclass(frozen=True)
class Purpose:
    """What a dial does, and where."""

    role: Role = "erasing"
    place: DialPlace = "embedding"

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise InputError(f"A dial's role is one of {', '.join(get_args(Role))}; got {self.role!r}.")
        if self.place not in get_args(DialPlace):
            raise InputError(f"A dial's place is one of {', '.join(get_args(DialPlace))}; got {self.place!r}.")


@dataclass(frozen=True)
class BlockOptions:
    """What `wrap_transformer` was told about the gates behind the blocks."""

    rank: int | None
    init_bias: float | None
    normalize: bool | None
    reads: Reads

    def __post_init__(self) -> None:
        if self.reads not in get_args(Reads):
            raise InputError(f'reads must be "output" or "input"; got {self.reads!r}.')


class PlacedGate(NamedTuple):
    """A gate, with where it sits and whose dial turns it."""

    place: Place
    domain: str
    gate: Gate


class Snapshot(NamedTuple):
    """What fitting replaces in a controller. It holds the gates themselves, not copies of them."""

    gates: list[PlacedGate]
    purposes: dict[str, Purpose]
    statistics: dict[str, Tensor]


class Controller:
    """Adds, finds, orders and removes the gates of one model.

    The model stays untouched until `install`, so a refusal before then changes nothing.
    """

    def __init__(
        self, model: nn.Module, domains: tuple[str, ...], sites: list[Site], head: str | None, options: BlockOptions
    ) -> None:
        self.model = model
        self.sites = sites
        self.head_path = head
        self.options = options
        self.dial = Dial(domains)
        self.purposes = dict.fromkeys(domains, Purpose())
        """Each dial's role and place. The method that fits a dial states them."""
        self.statistics: dict[str, Tensor] = {}
        """What a fit leaves for a later `adapt`. It stays on the CPU, and no forward pass reads it."""
        self.known_clips: list[dict[str, str]] = []
        """A row of text for each clip that the model has met. It is stored with the gates, and never pushed."""
        self.blocks = [self._block_hook(site) for site in sites]
        self.hooks: dict[Place, GateHook] = dict(enumerate(self.blocks))
        self.tap = None if head is None else HeadTap(model.get_submodule(head))
        self.head_when_wrapped = {name: value.clone() for name, value in head_state(model, head).items()}
        self.needs_no_warning: set[str] = set()
        """The domains whose gates need no check for being untrained when their dial is turned."""
        self.handles: list[Any] = []
        """Of the hooks that were registered with torch, to be removed along with the gates."""
        self._is_installed = False

    @property
    def domains(self) -> tuple[str, ...]:
        """The names of all dials."""
        return self.dial.domains

    def dials(self, role: Role) -> list[str]:
        """Return the names of the dials that have this role."""
        return [domain for domain, purpose in self.purposes.items() if purpose.role == role]

    @property
    def cleans_frames(self) -> bool:
        """Whether some dial cleans the frames. Later fits and measures then use that place too."""
        return any(purpose.place == "frames" for purpose in self.purposes.values())

    def gated_blocks(self) -> list[nn.Module]:
        """Return the blocks behind which gates can sit."""
        return [hook.module for hook in self.blocks]

    def placed(self) -> list[PlacedGate]:
        """Return every gate. Those of one place come in the order in which they act."""
        placed = []
        for place, hook in self.hooks.items():
            for key, domain in hook.layer.domain_of.items():
                placed.append(PlacedGate(place, domain, hook.layer.gates[key]))
        return placed

    def gates(self, domain: str) -> list[Gate]:
        """Return the domain's gates at all places."""
        return [placed.gate for placed in self.placed() if placed.domain == domain]

    def scaling_gates(self, domain: str) -> list[ScalingGate]:
        """Return the domain's gates of the paper's kind."""
        return [gate for gate in self.gates(domain) if isinstance(gate, ScalingGate)]

    def gate_at(self, place: Place, domain: str, kind: str) -> Gate | None:
        """Return the domain's gate of this kind at this place, if it has one."""
        for placed in self.placed():
            if placed.place == place and placed.domain == domain and placed.gate.kind == kind:
                return placed.gate
        return None

    def checked_place(self, place: Place | Literal["frames"]) -> Place:
        """Return the place with blocks numbered from 0. "frames" lies behind the last gated block."""
        count = len(self.blocks)
        if place == "frames":
            return count - 1
        if isinstance(place, int) and -count <= place < count:
            return place % count
        if place not in ("input", "embedding"):
            raise InputError(f'A place is "input", "frames", "embedding" or one of {count} blocks; got {place!r}.')
        return place

    def check_gate(self, gate: Gate, place: Place | Literal["frames"]) -> None:
        """Refuse a gate that could not run at this place."""
        if self.checked_place(place) != "embedding" and gate.depths:
            raise InputError(f"A {gate.kind} gate reads depths, so it can only sit at the embedding.")
        if gate.depths:
            self._depth_reader().check(gate.depths)

    def add_gate(self, domain: str, gate: Gate, place: Place | Literal["frames"]) -> None:
        """Put a gate behind those at its place. A new domain gets an erasing dial, at ω = 0."""
        self.check_gate(gate, place)
        place = self.checked_place(place)
        if place not in self.hooks:
            self.hooks[place] = self._outer_hook(place)
            if self._is_installed:
                self.hooks[place].install()
        hook = self.hooks[place]
        weight = _some_weight(hook.module)
        hook.layer.add(domain, gate.to(weight.dtype).to(weight.device))
        self._add_dial(domain)
        self._watch_depths_if_read()

    def _add_dial(self, domain: str) -> None:
        self.dial.add(domain)
        self.purposes.setdefault(domain, Purpose())

    def add_scaling_gates(self, domains: Sequence[str]) -> None:
        """Put a new scaling gate behind every gated block, for those of `domains` that have none."""
        lacking = [domain for domain in domains if not self.scaling_gates(domain)]
        bias = PAPER_BIAS if self.options.init_bias is None else self.options.init_bias
        for place, site in enumerate(self.sites):
            for domain in lacking:
                self.add_gate(domain, ScalingGate(site.width, self.options.rank, bias), place)

    def remove_gates(self, domain: str, kind: str) -> None:
        """Remove the domain's gates of this kind. The domain keeps its dial."""
        for placed in self.placed():
            if placed.domain == domain and placed.gate.kind == kind:
                self.hooks[placed.place].layer.remove(domain, kind)

    def remove_untrained_gates(self, domain: str) -> None:
        """Remove the domain's scaling gates if none was trained, since they would only cost time."""
        if all(gate.is_untrained() for gate in self.scaling_gates(domain)):
            self.remove_gates(domain, ScalingGate.kind)

    def set_gates(self, domains: Sequence[str], gates: Sequence[PlacedGate]) -> None:
        """Replace all gates of `domains` by `gates`, in their order. A refusal changes nothing."""
        for place, _, gate in gates:
            self.check_gate(gate, place)
        for place, domain, gate in self.placed():
            if domain in domains:
                self.hooks[place].layer.remove(domain, gate.kind)
        for domain in domains:
            self._add_dial(domain)
        for place, domain, gate in gates:
            self.add_gate(domain, gate, place)

    def sort_gates(self, rank_of_kind: Mapping[str, int]) -> None:
        """Let lower ranks act first at each place.

        Kinds that are not listed have rank 0, and gates of one rank keep their order.
        """
        in_order = sorted(self.placed(), key=lambda placed: rank_of_kind.get(placed.gate.kind, 0))
        self.set_gates(self.domains, in_order)

    def snapshot(self) -> Snapshot:
        """Note the gates, purposes and statistics, so that a failed fit can be undone."""
        return Snapshot(self.placed(), dict(self.purposes), dict(self.statistics))

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot. Dials that were added since then stay, without gates."""
        self.set_gates(self.domains, snapshot.gates)
        self.purposes.update(snapshot.purposes)
        self.statistics = dict(snapshot.statistics)

    def set_options(self, options: BlockOptions) -> None:
        """Change how the gates behind the blocks are made and what they read."""
        self.options = options
        for block in self.blocks:
            block.reads = options.reads
            block.layer.rank = options.rank
            block.layer.normalize = bool(options.normalize)

    def default_to_normalize(self) -> None:
        """Turn `normalize` on, unless the user has chosen or a scaling gate was trained without it."""
        scaling_gates = [placed.gate for placed in self.placed() if isinstance(placed.gate, ScalingGate)]
        if self.options.normalize is None and all(gate.is_untrained() for gate in scaling_gates):
            self.set_options(replace(self.options, normalize=True))

    def layer_paths(self) -> dict[str, Place]:
        """Map the path that each place's layer has in the model, or would have, to that place."""
        path_of = {module: path for path, module in self.model.named_modules()}
        outer_layers: dict[Place, str] = {"input": InputHook.attribute, "embedding": EmbeddingHook.attribute}
        places: dict[str, Place] = {}
        for place, attribute in outer_layers.items():
            owner = path_of[self._outer_module(place)]
            places[f"{owner}.{attribute}".lstrip(".")] = place
        for number, site in enumerate(self.sites):
            places[f"{site.path}.{BlockHook.attribute}"] = number
        return places

    def head_was_trained(self) -> bool:
        """Say whether the task head has changed since the model was wrapped."""
        before = self.head_when_wrapped
        now = head_state(self.model, self.head_path)
        if before.keys() != now.keys():
            return True
        return not all(torch.equal(before[name].to(tensor), tensor) for name, tensor in now.items())

    def install(self) -> None:
        """Put the gates into the model."""
        for override in self._overrides():
            override.install()
        for module in self.model.modules():
            if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False):
                self.handles.append(DenseForBackward(module, self.dial).handle)
        self._is_installed = True
        self._watch_depths_if_read()

    def remove(self) -> None:
        """Take out of the model all that `install` and `add_gate` have put in."""
        for override in reversed(self._overrides()):
            override.remove()
        for handle in self.handles:
            handle.remove()

    def _overrides(self) -> list[Override]:
        overrides: list[Override] = list(self.hooks.values())
        if self.tap is not None:
            overrides.append(self.tap)
        return overrides

    def _depth_reader(self) -> DepthReader:
        hook = self.hooks.get("embedding")
        if isinstance(hook, EmbeddingHook) and hook.reader is not None:
            return hook.reader
        return DepthReader(self._outer_module("embedding"), self.gated_blocks())

    def _watch_depths_if_read(self) -> None:
        """Blocks without gates are left alone until some gate reads their depths."""
        hook = self.hooks.get("embedding")
        if not self._is_installed or not isinstance(hook, EmbeddingHook) or hook.reader is not None:
            return
        if any(gate.depths for gate in hook.layer.gates.values()):
            hook.watch_depths(self._depth_reader())

    def _block_hook(self, site: Site) -> BlockHook:
        block = self.model.get_submodule(site.path)
        layer = ConGaterLayer(site.width, rank=self.options.rank, normalize=bool(self.options.normalize))
        return BlockHook(block, layer.train(block.training), self.dial, self.options.reads)

    def _outer_module(self, place: Place) -> nn.Module:
        """Beside a decoder, the gates stay with the encoder, which `generate` calls directly."""
        if place == "embedding" and self.tap is not None:
            return self.model
        return speech_encoder(self.model) or self.model

    def _outer_hook(self, place: Place) -> GateHook:
        layer = ConGaterLayer(None).train(self.model.training)
        if place == "input":
            return InputHook(self._outer_module(place), layer, self.dial)
        hook = EmbeddingHook(self._outer_module(place), layer, self.dial)
        if self.tap is not None:
            hook.head_path = self.head_path
            hook.tap = self.tap
            self.tap.hook = hook
        return hook


def _some_weight(module: nn.Module) -> Tensor:
    """Return a tensor with the module's float type and device."""
    for weight in module.parameters():
        if weight.is_floating_point():
            return weight
    return torch.empty(0)
