"""The plain object that knows a wrapped model's gates. Being no module, it adds nothing to the state dict."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gates import GATES, Gate
from ..gates.dial import Dial
from ..gates.layer import ConGaterLayer, domain_and_kind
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
        self._handles: list[Any] = []  # of torch's own hooks, once installed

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
            if self._handles:
                self.hooks[place].install()
        hook = self.hooks[place]
        weight = next((weight for weight in hook.module.parameters() if weight.is_floating_point()), torch.empty(0))
        hook.layer.add(domain, gate.to(weight.device, weight.dtype))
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

    def _add_gates_in(self, model: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
        """Fitting adds gates, so a newly wrapped model has to gain them before it loads a fitted one's state dict."""
        found: dict[tuple[Any, str], dict[str, Tensor]] = defaultdict(dict)
        layers = {f"{site.path}.congater": place for place, site in enumerate(self.sites)}
        paths = {module: path for path, module in self.model.named_modules()}
        outer: dict[Place, str] = {"input": InputHook.attribute, "embedding": EmbeddingHook.attribute}
        places: dict[str, Any] = layers | {
            f"{paths[self._outer_module(place)]}.{name}".lstrip("."): place for place, name in outer.items()
        }
        for name, tensor in state.items():
            layer, _gates, rest = name.removeprefix(prefix).partition(".gates.")
            if layer in places:
                found[places[layer], rest.partition(".")[0]][rest.partition(".")[2]] = tensor
        for (place, key), tensors in found.items():
            domain, kind = domain_and_kind(key)
            if (options := GATES[kind].options_for(tensors)) is not None:
                self.add_gate(domain, GATES[kind](**options), place)

    def _outer_module(self, place: Place) -> nn.Module:
        """Where there is a decoder, the gates stay with the encoder, so that the decoder and `generate` hear them."""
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
        self._handles = [DenseForBackward(encoder, self.dial).handle for encoder in nesting]
        self._handles.append(self.model.register_load_state_dict_pre_hook(self._add_gates_in))

    def remove(self) -> None:
        for override in [*reversed(self._overrides()), *self._handles]:
            override.remove()

    def head_was_trained(self) -> bool:
        then, now = self.head_when_wrapped, head_state(self.model, self.head_path)
        return then.keys() != now.keys() or any(not torch.equal(then[name].to(now[name]), now[name]) for name in now)
