"""Making a wrapped model's state dict say all that decides its output, ω aside.

Fitting adds, removes and orders gates, and may turn `normalize` on. One further entry, the layout, records that. It is
JSON in a tensor of bytes, so that safetensors and `weights_only` loading take it.
"""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from ..gates import GATES, Gate
from ..gates.layer import domain_and_kind
from ..gates.scaling import ScalingGate
from ..hooks.weights import is_gate_key
from .controller import BlockOptions, Controller, PlacedGate
from .controls import controller_of

_LAYOUT = "congater.gates._extra_state"  # torch's name for an entry that is no parameter or buffer


def write_layout(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    controller = controller_of(model)
    placed = sorted(controller.placed(), key=lambda one: str(one.place))
    gates = [[place, domain, gate.kind, _sizes(gate)] for place, domain, gate in placed]
    layout = {"sites": _sites(controller), "options": asdict(controller.options), "domains": controller.domains}
    text = json.dumps(layout | {"gates": gates}).encode()
    state[f"{prefix}{controller.sites[0].path}.{_LAYOUT}"] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")


def follow_layout(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Give the model the gates that `state` is about to fill. Domains that it does not know keep theirs."""
    controller = controller_of(model)
    key = f"{prefix}{controller.sites[0].path}.{_LAYOUT}"
    if key not in state:
        _follow_keys(controller, {name.removeprefix(prefix): tensor for name, tensor in state.items()})
        return
    layout = json.loads(bytes(map(round, state[key].tolist())))  # it may have been cast or averaged with the weights
    if layout["sites"] != _sites(controller):
        return  # which leaves the key to be reported as unexpected
    del state[key]
    gates = []
    for place, domain, kind, sizes in layout["gates"]:
        own = controller.gate_at(place, domain, kind)  # an optimiser may hold its parameters
        gate = own if own is not None and _sizes(own) == sizes else GATES[kind](**sizes or {})
        gates.append(PlacedGate(place, domain, gate))
    controller.set_options(BlockOptions(**layout["options"]))
    controller.set_gates(layout["domains"], gates)
    controller.infer_purposes()


def _sites(controller: Controller) -> list[str | None]:
    return [*(site.path for site in controller.sites), controller.head_path]


def _sizes(gate: Gate) -> Any:
    """The constructor's arguments, where possible without those that training changes."""
    with suppress(NotImplementedError):
        return json.loads(json.dumps(gate.options_for(gate.state_dict()) or gate.options()))


def _follow_keys(controller: Controller, state: dict[str, Tensor]) -> None:
    """Without a layout, as up to version 0.2 or in a part of a state dict, the keys tell which gates to add."""
    places = controller.layer_paths()
    found: dict[tuple[Any, str, str], dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in state.items():
        layer, _, rest = name.partition(".gates.")
        key, _, own_name = rest.partition(".")
        if layer in places and own_name:
            found[places[layer], *domain_and_kind(key)][own_name] = tensor
    for (place, domain, kind), tensors in found.items():
        if controller.gate_at(place, domain, kind) is None and (options := GATES[kind].options_for(tensors)):
            controller.add_gate(domain, GATES[kind](**options), place)
        if kind == "recentring":  # only the default objective leaves one, since version 0.2
            controller.default_to_normalize()
    controller.infer_purposes()
    if all(name in state or is_gate_key(name) for name, _ in controller.model.named_parameters()):
        scaled = {domain for _, domain, kind in found if kind == ScalingGate.kind}
        for domain in {domain for _, domain, _ in found} - scaled:  # a closed-form fit removed these
            controller.remove_untrained_gates(domain)
