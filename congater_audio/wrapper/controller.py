"""The plain object that knows a wrapped model's gates. Being no module, it adds nothing to the state dict."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import nn

from ..errors import InputError
from ..gates import Gate
from ..gates.dial import Dial
from ..gates.layer import ConGaterLayer
from ..gates.scaling import PAPER_BIAS, ScalingGate
from ..hooks.discovery import Site, speech_encoder
from ..hooks.places import BlockHook, DenseForBackward, EmbeddingHook, GateHook, HeadTap, InputHook, Place, Reads
from ..hooks.weights import head_state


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
    place: Place
    domain: str
    gate: Gate


class Controller:
    """Leaves the model untouched until `install`, so that a refusal before then changes nothing."""

    def __init__(
        self, model: nn.Module, domains: tuple[str, ...], sites: list[Site], head: str | None, options: BlockOptions
    ) -> None:
        self.model, self.dial, self.sites, self.head_path, self.options = model, Dial(domains), sites, head, options
        self.blocks: list[BlockHook] = []
        for site in sites:
            block = model.get_submodule(site.path)
            layer = ConGaterLayer(site.width, rank=options.rank, normalize=bool(options.normalize))
            self.blocks.append(BlockHook(block, layer.train(block.training), self.dial, options.reads))
        self.hooks: dict[Place, GateHook] = dict(enumerate(self.blocks))
        self.tap = None if head is None else HeadTap(model.get_submodule(head))
        self.head_when_wrapped = {name: value.clone() for name, value in head_state(model, head).items()}
        self.needs_no_warning: set[str] = set()
        self.handles: list[Any] = []  # of torch's own hooks, once installed

    @property
    def domains(self) -> tuple[str, ...]:
        return self.dial.domains

    @property
    def cleans_frames(self) -> bool:
        """Whether a fitted gate, and not only the paper's, sits at the place "frames"."""
        return any(not isinstance(gate, ScalingGate) for gate in self.blocks[-1].layer.gates.values())

    def placed(self) -> list[PlacedGate]:
        return [
            PlacedGate(place, domain, hook.layer.gates[key])
            for place, hook in self.hooks.items()
            for key, domain in hook.layer.domain_of.items()
        ]

    def gates(self, domain: str) -> list[Gate]:
        return [placed.gate for placed in self.placed() if placed.domain == domain]

    def scaling_gates(self, domain: str) -> list[ScalingGate]:
        return [gate for gate in self.gates(domain) if isinstance(gate, ScalingGate)]

    def gate_at(self, place: Place, domain: str, kind: str) -> Gate | None:
        return {(one.place, one.domain, one.gate.kind): one.gate for one in self.placed()}.get((place, domain, kind))

    def checked_place(self, place: Place | Literal["frames"]) -> Place:
        """Blocks get their number from 0. "frames" lies behind the last gated one."""
        if place == "frames":
            return len(self.blocks) - 1
        if isinstance(place, int) and -len(self.blocks) <= place < len(self.blocks):
            return place % len(self.blocks)
        if place not in ("input", "embedding"):
            raise InputError(
                f'A place is "input", "frames", "embedding" or one of {len(self.blocks)} blocks; got {place!r}.'
            )
        return place

    def add_gate(self, domain: str, gate: Gate, place: Place | Literal["frames"]) -> None:
        """A domain that is new gets a dial, at ω = 0."""
        place = self.checked_place(place)
        if place not in self.hooks:
            self.hooks[place] = self._outer_hook(place)
            if self.handles:
                self.hooks[place].install()
        hook = self.hooks[place]
        weight = next((weight for weight in hook.module.parameters() if weight.is_floating_point()), torch.empty(0))
        hook.layer.add(domain, gate.to(weight.dtype).to(weight.device))
        self.dial.add(domain)

    def add_scaling_gates(self, domains: Sequence[str]) -> None:
        """New ones behind every gated block, for those of `domains` that have none."""
        lacking = [domain for domain in domains if not self.scaling_gates(domain)]
        bias = PAPER_BIAS if self.options.init_bias is None else self.options.init_bias
        for place, site in enumerate(self.sites):
            for domain in lacking:
                self.add_gate(domain, ScalingGate(site.width, self.options.rank, bias), place)

    def remove_gates(self, domain: str, kind: str) -> None:
        """The domain keeps its dial."""
        for placed in self.placed():
            if (placed.domain, placed.gate.kind) == (domain, kind):
                self.hooks[placed.place].layer.remove(domain, kind)

    def remove_untrained_gates(self, domain: str) -> None:
        """Scaling gates that nothing has trained would only cost time and room."""
        if all(gate.is_untrained() for gate in self.scaling_gates(domain)):
            self.remove_gates(domain, ScalingGate.kind)

    def set_gates(self, domains: Sequence[str], gates: Sequence[PlacedGate]) -> None:
        """Make `gates`, in their order, all that `domains` have."""
        for place, domain, gate in self.placed():
            if domain in domains:
                self.hooks[place].layer.remove(domain, gate.kind)
        for domain in domains:
            self.dial.add(domain)
        for place, domain, gate in gates:
            self.add_gate(domain, gate, place)

    def sort_gates(self, rank_of_kind: Mapping[str, int]) -> None:
        """At each place, lower ranks act first. Other kinds have rank 0, and gates of one rank keep their order."""
        self.set_gates(self.domains, sorted(self.placed(), key=lambda one: rank_of_kind.get(one.gate.kind, 0)))

    def set_options(self, options: BlockOptions) -> None:
        self.options = options
        for block in self.blocks:
            block.reads, block.layer.rank, block.layer.normalize = options.reads, options.rank, bool(options.normalize)

    def default_to_normalize(self) -> None:
        """Turn `normalize` on, unless the user has chosen, or a scaling gate was trained without it."""
        untrained = all(gate.is_untrained() for domain in self.domains for gate in self.scaling_gates(domain))
        if self.options.normalize is None and untrained:
            self.set_options(replace(self.options, normalize=True))

    def layer_paths(self) -> dict[str, Place]:
        """Where in the model each place has its gates, or would have them."""
        paths = {module: path for path, module in self.model.named_modules()}
        outer: dict[Place, str] = {"input": InputHook.attribute, "embedding": EmbeddingHook.attribute}
        layers = {f"{paths[self._outer_module(place)]}.{name}".lstrip("."): place for place, name in outer.items()}
        return layers | {f"{site.path}.{BlockHook.attribute}": place for place, site in enumerate(self.sites)}

    def _outer_module(self, place: Place) -> nn.Module:
        """Where there is a decoder, the gates stay with the encoder, so that the decoder and `generate` get them."""
        has_head = place == "embedding" and self.tap is not None
        return self.model if has_head else speech_encoder(self.model) or self.model

    def _outer_hook(self, place: Place) -> GateHook:
        layer = ConGaterLayer(None).train(self.model.training)
        if place == "input":
            return InputHook(self._outer_module(place), layer, self.dial)
        hook = EmbeddingHook(self._outer_module(place), layer, self.dial)
        if self.tap is not None:
            hook.head_path, hook.tap, self.tap.hook = self.head_path, self.tap, hook
        return hook

    def _overrides(self) -> list[Any]:
        return [*self.hooks.values(), *filter(None, [self.tap])]

    def install(self) -> None:
        for override in self._overrides():
            override.install()
        encoders = [module for module in self.model.modules() if isinstance(module, nn.TransformerEncoder)]
        nesting = [encoder for encoder in encoders if getattr(encoder, "use_nested_tensor", False)]
        self.handles += [DenseForBackward(encoder, self.dial).handle for encoder in nesting]

    def remove(self) -> None:
        for override in [*reversed(self._overrides()), *self.handles]:
            override.remove()

    def head_was_trained(self) -> bool:
        then, now = self.head_when_wrapped, head_state(self.model, self.head_path)
        return then.keys() != now.keys() or any(not torch.equal(then[name].to(now[name]), now[name]) for name in now)
