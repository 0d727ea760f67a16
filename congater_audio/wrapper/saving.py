"""Writing gates.json and gates.safetensors, keyed by block index so that renamed modules do no harm."""

from dataclasses import asdict

from torch import Tensor, nn

from ..files import JSON_SIGNATURE, FileSet, StrPath, write_json, write_tensors
from ..hooks.adapters import adapter_fingerprints, merged_head_fingerprint
from ..hooks.discovery import find_head
from ..hooks.weights import backbone_fingerprint, check_plain_weights, head_state, is_gate_key
from .controller import Controller, PlacedGate
from .controls import controller_of

FORMAT_VERSION = 2
GATE_FILES = ["gates.json", "gates.safetensors"]
GATE_SET = FileSet("gates.json", JSON_SIGNATURE, members=("gates.safetensors",))


def save_gates(model: nn.Module, folder: StrPath, *, head: bool | None = None) -> None:
    """Store the gates, their options, the shared ω and a fingerprint of the backbone.

    The task head is stored too if it changed since the model was wrapped; `head` forces that on or off.
    """
    controller = controller_of(model)
    check_plain_weights(controller.model)
    head_tensors = head_state(controller.model, controller.head_path)
    store_head = bool(head_tensors) and (controller.head_was_trained() if head is None else head)
    placed, stored = controller.placed(), _worth_storing(controller)
    config = {
        "format_version": FORMAT_VERSION,
        "domains": list(controller.domains),
        "omega": controller.dial.shared.omega,
        "options": asdict(controller.options),
        "blocks": [asdict(site) for site in controller.sites],
        "gates": [
            {"kind": gate.kind, "domain": domain, "place": place, "options": gate.options(), "stored": kept}
            for (place, domain, gate), kept in zip(placed, stored, strict=True)
        ],
        "head": {
            "path": controller.head_path,
            "discovered": controller.head_path == find_head(controller.model, None),
            "stored": store_head,
            "fingerprint": merged_head_fingerprint(controller.model, controller.head_path),
        },
        "backbone": {
            "class": type(controller.model).__name__,
            "fingerprint": backbone_fingerprint(controller.model, controller.head_path),
            "adapter": adapter_fingerprints(controller.model, controller.head_path),
        },
    }
    with GATE_SET.writing(folder) as scratch:
        write_tensors(scratch / GATE_FILES[1], gate_tensors(placed, stored) | (head_tensors if store_head else {}))
        write_json(scratch / GATE_FILES[0], config)


def _worth_storing(controller: Controller) -> list[bool]:
    room, stored = unstored_room(controller.model), []
    for _, _, gate in controller.placed():
        size = sum(map(Tensor.numel, gate.state_dict().values()))
        stored.append(size > room or not gate.is_untrained())
        room -= 0 if stored[-1] else size
    return stored


def unstored_room(model: nn.Module) -> int:
    """Untrained gates are only described. So that a small file cannot ask for any memory, up to the model's size."""
    return sum(weight.numel() for name, weight in model.named_parameters() if not is_gate_key(name))


def gate_tensors(gates: list[PlacedGate], stored: list[bool]) -> dict[str, Tensor]:
    states = {number: placed.gate.state_dict() for number, placed in enumerate(gates) if stored[number]}
    return {f"gates.{number}.{name}": tensor for number, state in states.items() for name, tensor in state.items()}
