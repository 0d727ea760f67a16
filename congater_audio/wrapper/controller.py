"""The plain object that knows a wrapped model's gates. Being no module, it adds nothing to the state dict."""

from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import torch
from torch import nn

from ..errors import InputError
from ..gates import Gate
from ..gates.dial import Dial
from ..gates.layer import ConGaterLayer
from ..gates.scaling import ScalingGate
from ..hooks.discovery import Site
from ..hooks.places import BlockHook, DenseForBackward, EmbeddingHook, GateHook, HeadTap, InputHook, Place, Reads
from ..hooks.weights import head_state


@dataclass(frozen=True)
class BlockOptions:
    """What `wrap_transformer` was told about the gates behind the blocks."""

    rank: int | None
    init_bias: float | None
    normalize: bool | None
    reads: Reads


class PlacedGate(NamedTuple):
    place: Place
    domain: str
    gate: Gate


class Controller:
    """Leaves the model untouched until `install`, so that a refusal before then changes nothing."""

    def __init__(
        self, model: nn.Module, domains: tuple[str, ...], sites: list[Site], head: str | None, options: BlockOptions
    ) -> None:
        if options.reads not in get_args(Reads):
            raise InputError(f'reads must be "output" or "input"; got {options.reads!r}.')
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
        self._encoder_hooks: list[DenseForBackward] | None = None

    @property
    def domains(self) -> tuple[str, ...]:
        return self.dial.domains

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

    def add_gate(self, domain: str, gate: Gate, place: Place) -> None:
        """A domain that is new gets a dial, at ω = 0."""
        if isinstance(place, int) and -len(self.blocks) <= place < len(self.blocks):
            place %= len(self.blocks)
        elif place not in ("input", "embedding"):
            raise InputError(f'A place is "input", "embedding" or one of {len(self.blocks)} blocks; got {place!r}.')
        if place not in self.hooks:
            self.hooks[place] = self._outer_hook(place)
            if self._encoder_hooks is not None:
                self.hooks[place].install()
        hook = self.hooks[place]
        weight = next((weight for weight in hook.module.parameters() if weight.is_floating_point()), torch.empty(0))
        hook.layer.add(domain, gate.to(weight.device, weight.dtype))
        self.dial.add(domain)

    def _outer_hook(self, place: Place) -> GateHook:
        layer = ConGaterLayer(None).train(self.model.training)
        if place == "input":
            return InputHook(self.model, layer, self.dial)
        hook = EmbeddingHook(self.model, layer, self.dial)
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
        self._encoder_hooks = [DenseForBackward(encoder, self.dial) for encoder in nesting]

    def remove(self) -> None:
        for override in [*reversed(self._overrides()), *(hook.handle for hook in self._encoder_hooks or ())]:
            override.remove()

    def head_was_trained(self) -> bool:
        then, now = self.head_when_wrapped, head_state(self.model, self.head_path)
        return then.keys() != now.keys() or any(not torch.equal(then[name].to(now[name]), now[name]) for name in now)
