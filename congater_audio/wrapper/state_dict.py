"""Making a wrapped model's state dict say all that decides its output, ω aside.

Fitting adds, removes and orders gates, and may turn `normalize` on. One further entry, the layout, records that. It is
JSON in a tensor, so that safetensors and `weights_only` loading take it. The fit's statistics get entries beside it.
"""

import json
from collections import defaultdict
from dataclasses import asdict
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gates import GATES, Gate
from ..gates.layer import domain_and_kind
from ..gates.scaling import ScalingGate
from ..hooks.places import Place
from ..hooks.weights import is_gate_key, misfits
from .controller import BlockOptions, Controller, PlacedGate, Purpose
from .controls import controller_of
from .migrations import purposes_from_kinds
from .saving import describe_dials

_GateStates: TypeAlias = dict[tuple[Place, str, str], dict[str, Tensor]]
"""Each gate's own state dict, by its place, domain and kind."""

_LAYOUT = "_extra_state"  # torch's name for an entry that is no parameter or buffer
_STATISTICS = "_statistics."


class StateDictError(InputError, RuntimeError):
    """A state dict was refused before anything was loaded. It is a `RuntimeError`, as torch's own refusals are."""


def write_layout(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Add the layout and the statistics to a state dict. torch calls this at the end of `state_dict`."""
    controller = controller_of(model)
    # Sorted, so that the layout does not depend on which place got its first gate first.
    gates = sorted(controller.placed(), key=lambda placed: str(placed.place))
    layout = {
        "sites": _site_paths(controller),
        "widths": _widths(controller),
        "options": asdict(controller.options),
        "domains": controller.domains,
        "dials": describe_dials(controller),
        "gates": [[place, domain, gate.kind, _build_options(gate)] for place, domain, gate in gates],
    }
    extras = _extras_prefix(controller, prefix)
    # Floats, since checkpoints get averaged: a sum of bytes overflows, and even bfloat16 holds a byte exactly.
    state[extras + _LAYOUT] = torch.tensor(list(json.dumps(layout).encode()), dtype=torch.float32, device="cpu")
    for name, tensor in controller.statistics.items():
        state[extras + _STATISTICS + name] = tensor.clone(memory_format=torch.contiguous_format)


def without_statistics(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict without the entries that describe the training clips."""
    return {key: value for key, value in state.items() if f".congater.gates.{_STATISTICS}" not in key}


def follow_layout(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Give the model the gates that `state` is about to fill. torch calls this at the start of `load_state_dict`.

    Domains that the state dict does not know keep their gates. A refusal leaves the whole model as it was.
    """
    controller = controller_of(model)
    extras = _extras_prefix(controller, prefix)
    model_state = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    _check_backbone_shapes(controller, model_state)
    if extras + _LAYOUT in state:
        layout = _decode(state[extras + _LAYOUT])
        if layout["sites"] != _site_paths(controller):
            return  # torch then reports the layout as an unexpected key
        _apply_layout(controller, layout, _gate_states(controller, model_state))
        del state[extras + _LAYOUT]
        controller.statistics = {}
    else:
        _follow_keys(controller, model_state)
    for key in [key for key in state if key.startswith(extras + _STATISTICS)]:
        name = key.removeprefix(extras + _STATISTICS)
        controller.statistics[name] = state.pop(key).detach().to("cpu", copy=True)


def _extras_prefix(controller: Controller, prefix: str) -> str:
    """The further entries stand among the first block's gates, so whatever filters out gates takes them along."""
    return f"{prefix}{controller.sites[0].path}.congater.gates."


def _site_paths(controller: Controller) -> list[str | None]:
    return [*(site.path for site in controller.sites), controller.head_path]


def _widths(controller: Controller) -> list[int]:
    return [site.width for site in controller.sites]


def _build_options(gate: Gate) -> dict[str, Any] | None:
    """Return the constructor's arguments as they come back from JSON, if possible without any that training changes."""
    try:
        options = gate.options_for(gate.state_dict()) or gate.options()
    except NotImplementedError:  # a user's gate need not say how it is built
        return None
    return json.loads(json.dumps(options))


def _decode(tensor: Tensor) -> dict[str, Any]:
    try:
        return json.loads(bytes(map(round, tensor.tolist())))  # it may have been cast or averaged with the weights
    except (ValueError, OverflowError) as error:
        raise StateDictError(
            f"The state dict's entry {_LAYOUT}, which lists its gates, is damaged, so nothing was loaded. "
            "When you combine checkpoints, copy that entry from one of them."
        ) from error


def _check_backbone_shapes(controller: Controller, state: dict[str, Tensor]) -> None:
    """torch would refuse these too, but only after the gates had been replaced."""
    for name, weight in controller.model.named_parameters():
        given = state.get(name)
        if not isinstance(given, Tensor) or is_gate_key(name) or nn.parameter.is_lazy(weight):
            continue
        if given.shape != weight.shape and weight.numel() > 0:  # a sharded model's weights may be empty stand-ins
            raise StateDictError(
                f"There is a size mismatch for {name}, so nothing was loaded: it is {tuple(given.shape)} in the state "
                f"dict and {tuple(weight.shape)} in this model. Build the model as the saved one was built."
            )


def _gate_states(controller: Controller, state: dict[str, Tensor]) -> _GateStates:
    place_of_layer = controller.layer_paths()
    gate_states: _GateStates = defaultdict(dict)
    for name, tensor in state.items():
        layer, _, name_in_layer = name.partition(".gates.")
        gate_key, _, name_in_gate = name_in_layer.partition(".")
        if layer in place_of_layer and name_in_gate and not name_in_layer.startswith(_STATISTICS):
            domain, kind = domain_and_kind(gate_key)
            gate_states[place_of_layer[layer], domain, kind][name_in_gate] = tensor
    return gate_states


def _new_gate(domain: str, kind: str, options: dict[str, Any], gate_state: dict[str, Tensor]) -> Gate:
    """Build a gate only if the state dict fills all of it. A blank one would leave its dial without effect."""
    with torch.device("meta"):
        outline = GATES[kind](**options).state_dict()
    if misfits(outline, gate_state):
        raise _incomplete(domain, kind)
    return GATES[kind](**options)


def _incomplete(domain: str, kind: str) -> StateDictError:
    return StateDictError(
        f"The state dict has a {kind} gate for {domain!r}, but not all of that gate's tensors, so nothing was loaded. "
        "Load it whole: a freshly wrapped model lacks some of its keys, and gains them while loading."
    )


def _apply_layout(controller: Controller, layout: dict[str, Any], gate_states: _GateStates) -> None:
    if layout.get("widths", _widths(controller)) != _widths(controller):
        raise StateDictError(
            f"There is a size mismatch, so nothing was loaded: the state dict's gated blocks are {layout['widths']} "
            f"wide, and this model's {_widths(controller)}. Build the model as the saved one was built."
        )
    block_options = BlockOptions(**layout["options"])
    if "dials" in layout:
        purposes = {domain: Purpose(**dial) for domain, dial in layout["dials"].items()}
    else:  # version 0.3
        described = [(place, domain, kind) for place, domain, kind, _ in layout["gates"]]
        purposes = purposes_from_kinds(layout["domains"], described, last_block=len(controller.sites) - 1)
    gates = []
    for place, domain, kind, options in layout["gates"]:
        gate = controller.gate_at(place, domain, kind)  # preferred, since an optimiser may hold its parameters
        if gate is None or _build_options(gate) != options:
            gate = _new_gate(domain, kind, options or {}, gate_states[place, domain, kind])
        gates.append(PlacedGate(place, domain, gate))
    controller.set_gates(layout["domains"], gates)
    controller.set_options(block_options)
    controller.purposes.update(purposes)


def _follow_keys(controller: Controller, state: dict[str, Tensor]) -> None:
    """Without a layout, as up to version 0.2 or in a part of a state dict, the keys tell which gates to add."""
    gate_states = _gate_states(controller, state)
    new_gates = []
    for (place, domain, kind), gate_state in gate_states.items():
        if controller.gate_at(place, domain, kind) is not None:
            continue
        try:
            options = GATES[kind].options_for(gate_state)
        except KeyError as error:
            raise _incomplete(domain, kind) from error
        if options:
            new_gates.append(PlacedGate(place, domain, _new_gate(domain, kind, options, gate_state)))
    for place, domain, gate in new_gates:
        controller.add_gate(domain, gate, place)
    changed_domains = {placed.domain for placed in new_gates}
    last_block = len(controller.sites) - 1
    controller.purposes.update(purposes_from_kinds(changed_domains, list(gate_states), last_block=last_block))

    # Only version 0.2's default objective left this kind, and it trained its block gates with `normalize`.
    if any(kind == "recentring" for _, _, kind in gate_states):
        controller.default_to_normalize()
    # Where a whole state dict has no scaling gates for a domain, a closed-form fit has removed them.
    is_whole = all(name in state or is_gate_key(name) for name, _ in controller.model.named_parameters())
    if is_whole:
        domains = {domain for _, domain, _ in gate_states}
        scaled_domains = {domain for _, domain, kind in gate_states if kind == ScalingGate.kind}
        for domain in domains - scaled_domains:
            controller.remove_untrained_gates(domain)
