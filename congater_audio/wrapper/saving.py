"""Writing a wrapped model's gates into a folder. Blocks are stored by their index, so renamed modules do no harm."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor, nn

from ..files import JSON_SIGNATURE, FileSet, StrPath, expanded, write_json, write_tensors
from ..hooks.adapters import adapter_fingerprints, merged_head_fingerprint
from ..hooks.discovery import find_head
from ..hooks.weights import backbone_fingerprint, check_plain_weights, head_state, is_gate_key
from .controller import Controller, PlacedGate
from .controls import controller_of
from .split_file import SPLIT_FILE, with_split, write_split

FORMAT_VERSION = 3
CONFIG_FILE = "gates.json"
TENSORS_FILE = "gates.safetensors"
STATISTICS_FILE = "statistics.safetensors"
GATE_FILES = [CONFIG_FILE, TENSORS_FILE, STATISTICS_FILE, SPLIT_FILE]
"""All that `save_gates` can write."""
PRIVATE_PREFIX = "_private-"
"""Stands before the names of the statistics and the list of clips in a folder that may be uploaded.

transformers' `Trainer` uploads its whole folder, except for names that start with an underscore.
"""

_GATE_SET = FileSet(
    CONFIG_FILE,
    JSON_SIGNATURE,
    members=(TENSORS_FILE, STATISTICS_FILE, PRIVATE_PREFIX + STATISTICS_FILE, PRIVATE_PREFIX + SPLIT_FILE),
)


def save_gates(model: nn.Module, folder: StrPath, *, head: bool | None = None) -> None:
    """Store a wrapped model's gates and dials, with the shared ω and a fingerprint of the backbone.

    What a fit has left is stored too: the statistics that `adapt` needs, and the list of the clips that it has met.
    That list names files and values of the domains, so publish with `push_gates` and not by uploading the folder.

    Args:
        model: A wrapped model.
        folder: A new folder, or one whose earlier gates are to be replaced. Its other files stay.
        head: Whether to store the task head. By default it is stored if it has changed since the model was wrapped.
    """
    write_gates(controller_of(model), folder, head=head, private_names=False)


def write_gates(controller: Controller, folder: StrPath, *, head: bool | None, private_names: bool) -> None:
    """Do what `save_gates` does. With `private_names`, the files on the training clips get `PRIVATE_PREFIX`."""
    check_plain_weights(controller.model)
    head_tensors = head_state(controller.model, controller.head_path)
    store_head = controller.head_was_trained() if head is None else head
    if not store_head:
        head_tensors = {}
    is_stored = _worth_storing(controller)
    config = _describe(controller, is_stored, head_is_stored=bool(head_tensors))
    config["statistics"] = bool(controller.statistics) and not private_names
    config["split"] = bool(controller.known_clips) and not private_names
    prefix = PRIVATE_PREFIX if private_names else ""
    with gate_files_in(folder, with_public_split=config["split"]).writing(folder) as scratch:
        write_tensors(scratch / TENSORS_FILE, gate_tensors(controller.placed(), is_stored) | head_tensors)
        if controller.statistics:
            write_tensors(scratch / (prefix + STATISTICS_FILE), controller.statistics)
        if controller.known_clips:
            write_split(scratch / (prefix + SPLIT_FILE), controller.known_clips)
        write_json(scratch / CONFIG_FILE, config)


def gate_files_in(folder: StrPath, *, with_public_split: bool) -> FileSet:
    """Return the set of files that saving gates would replace in `folder`."""
    return with_split(_GATE_SET, expanded(folder), will_write=with_public_split)


def _describe(controller: Controller, is_stored: list[bool], *, head_is_stored: bool) -> dict[str, Any]:
    """Return what gates.json says of the gates and the model."""
    model = controller.model
    head_path = controller.head_path
    gates = [
        {"kind": gate.kind, "domain": domain, "place": place, "options": gate.options(), "stored": stored}
        for (place, domain, gate), stored in zip(controller.placed(), is_stored, strict=True)
    ]
    return {
        "format_version": FORMAT_VERSION,
        "domains": list(controller.domains),
        "dials": describe_dials(controller),
        "omega": controller.dial.shared.omega,
        "options": asdict(controller.options),
        "blocks": [asdict(site) for site in controller.sites],
        "gates": gates,
        "head": {
            "path": head_path,
            "discovered": head_path == find_head(model, None),
            "stored": head_is_stored,
            "fingerprint": merged_head_fingerprint(model, head_path),
        },
        "backbone": {
            "class": type(model).__name__,
            "fingerprint": backbone_fingerprint(model, head_path),
            "adapter": adapter_fingerprints(model, head_path),
        },
    }


def describe_dials(controller: Controller) -> dict[str, dict[str, str]]:
    """Return each dial's role and place as JSON values."""
    return {domain: asdict(controller.purposes[domain]) for domain in controller.domains}


def _worth_storing(controller: Controller) -> list[bool]:
    """Tell for each gate whether its weights are stored. An untrained gate is only described, while there is room."""
    room = unstored_room(controller.model)
    is_stored = []
    for placed in controller.placed():
        size = count_values(placed.gate.state_dict())
        can_be_described = placed.gate.is_untrained() and size <= room
        if can_be_described:
            room -= size
        is_stored.append(not can_be_described)
    return is_stored


def unstored_room(model: nn.Module) -> int:
    """Return how many values the gates that are only described may have in all.

    The limit is the model's own size, so that a small file cannot ask for any amount of memory.
    """
    return sum(weight.numel() for name, weight in model.named_parameters() if not is_gate_key(name))


def count_values(state: Mapping[str, Tensor]) -> int:
    """Count the numbers in a state dict."""
    return sum(tensor.numel() for tensor in state.values())


def gate_tensors(gates: list[PlacedGate], is_stored: list[bool]) -> dict[str, Tensor]:
    """Return the stored gates' tensors under their names in the file. They share the gates' memory."""
    tensors: dict[str, Tensor] = {}
    for number, placed in enumerate(gates):
        if is_stored[number]:
            tensors |= placed.gate.state_dict(prefix=f"gates.{number}.")
    return tensors
