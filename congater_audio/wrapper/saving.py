"""Writing gates.json and gates.safetensors, keyed by block index so that renamed modules do no harm."""

import inspect
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..files import StrPath, write_json, write_tensors
from ..hooks.discovery import find_head
from ..hooks.weights import backbone_fingerprint, fingerprint, head_state, is_gate_key
from .controller import Controller
from .controls import controller_of

FORMAT_VERSION = 2
GATE_FILES = ["gates.json", "gates.safetensors"]


def save_gates(model: nn.Module, folder: StrPath, *, head: bool | None = None) -> None:
    """Store the gates, their options, the shared ω and a fingerprint of the backbone.

    The task head is stored too if it changed since the model was wrapped; `head` forces that on or off.
    """
    controller = controller_of(model)
    if Path(folder).is_file():
        raise InputError(f"{folder} is a file. Gates are saved in a folder; name a new or an existing one.")
    head_tensors = head_state(controller.model, controller.head_path)
    store_head = bool(head_tensors) and (controller.head_was_trained() if head is None else head)
    stored = _worth_storing(controller)
    config = {
        "format_version": FORMAT_VERSION,
        "domains": list(controller.domains),
        "omega": controller.dial.shared.omega,
        "options": asdict(controller.options),
        "blocks": [asdict(site) for site in controller.sites],
        "gates": [
            {"kind": gate.kind, "domain": domain, "place": place, "options": gate.options(), "stored": kept}
            for (place, domain, gate), kept in zip(controller.placed(), stored, strict=True)
        ],
        "head": {
            "path": controller.head_path,
            "discovered": controller.head_path == find_head(controller.model, None),
            "stored": store_head,
            "fingerprint": fingerprint(head_tensors.values()),
        },
        "backbone": {
            "class": type(controller.model).__name__,
            "fingerprint": backbone_fingerprint(controller.model, controller.head_path),
        },
    }
    folder = Path(folder).expanduser()
    write_tensors(Path(folder, GATE_FILES[1]), gate_tensors(controller, stored) | (head_tensors if store_head else {}))
    write_json(Path(folder, GATE_FILES[0]), config)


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


def gate_tensors(controller: Controller, stored: list[bool]) -> dict[str, Tensor]:
    states = {number: placed.gate.state_dict() for number, placed in enumerate(controller.placed()) if stored[number]}
    return {f"gates.{number}.{name}": tensor for number, state in states.items() for name, tensor in state.items()}


def save_pretrained(owner: Any, save_directory: StrPath, *args: Any, **kwargs: Any) -> Any:
    """`owner`'s own `save_pretrained`, and the gates in files of their own, since `from_pretrained` drops them."""
    if kwargs.get("push_to_hub"):  # it uploads only the files that it wrote itself
        raise InputError(
            "save_pretrained(push_to_hub=True) would upload the model without its gates. "
            "Call model.push_to_hub(repo_id), or save to a folder and upload that."
        )
    # Trainer resumes by name, so it would pass over tensors stored under their older names, as AST's are.
    if "save_original_format" in inspect.signature(type(owner).save_pretrained).parameters:
        kwargs.setdefault("save_original_format", False)
    result = type(owner).save_pretrained(owner, save_directory, *args, **kwargs)
    first_process = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    if kwargs.get("is_main_process", first_process):
        save_gates(owner, save_directory)
    warnings.warn(
        "from_pretrained will restore this model without its gates. They were saved in the same folder: "
        "restore them with load_gates(model, folder).",
        stacklevel=2,
    )
    return result
