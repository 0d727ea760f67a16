"""Reading a folder of gates in any released format, and giving a controller those gates."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..files import read_json, read_tensors
from ..gates import GATES
from ..gates.checks import check_domains, check_known
from ..hooks.discovery import Site
from ..hooks.weights import head_state, misfits
from .controller import BlockOptions, Controller, PlacedGate, Purpose
from .controls import controller_of
from .migrations import migrate
from .saving import (
    CONFIG_FILE,
    FORMAT_VERSION,
    PRIVATE_PREFIX,
    STATISTICS_FILE,
    TENSORS_FILE,
    count_values,
    gate_tensors,
    unstored_room,
)
from .split_file import SPLIT_FILE, read_split

OTHER_GATES = f"{CONFIG_FILE} describes other gates than {TENSORS_FILE} holds. Save them again."


@dataclass(frozen=True)
class StoredGates:
    """The content of a folder of gates, as the newest format has it."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    statistics: dict[str, Tensor]
    known_clips: list[dict[str, str]]


@contextmanager
def damage_reported(folder: Path) -> Iterator[None]:
    """Turn what a wrong value in gates.json raises inside the block into a message that names the file."""
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise InputError(f"{folder / CONFIG_FILE} is damaged ({error!r}). Copy or save it again.") from error


def read_gate_files(folder: Path) -> StoredGates:
    """Read all files of a folder of gates, and migrate those of an earlier format."""
    config = read_json(folder / CONFIG_FILE, newest_version=FORMAT_VERSION)
    tensors = read_tensors(folder / TENSORS_FILE)
    with damage_reported(folder):
        migrate(config, tensors, folder)
        statistics_path = _training_file(folder, STATISTICS_FILE, is_promised=config["statistics"])
        split_path = _training_file(folder, SPLIT_FILE, is_promised=config["split"])
        statistics = read_tensors(statistics_path) if statistics_path else {}
        known_clips = read_split(split_path) if split_path else []
    return StoredGates(config, tensors, statistics, known_clips)


def _training_file(folder: Path, name: str, *, is_promised: bool) -> Path | None:
    """Find a file that tells of the training clips. gates.json promises no private one, since uploads lack those."""
    if is_promised:
        return folder / name
    private_path = folder / (PRIVATE_PREFIX + name)
    return private_path if private_path.is_file() else None


def restore_gates(model: nn.Module, folder: Path) -> None:
    """Give a model that is already wrapped the stored gates, and the head if it is stored. ω stays as it is."""
    controller = controller_of(model)
    stored = read_gate_files(folder)
    with damage_reported(folder):
        stored_sites = [Site(**block) for block in stored.config["blocks"]]
        if _identities(stored_sites) != _identities(controller.sites):
            raise InputError(f"The gates in {folder} were wrapped with other blocks=. Wrap the model alike.")
        put_gates(controller, stored)


def _identities(sites: list[Site]) -> list[int | str]:
    """A block is known by its index, and by its path only if it is none of the discovered blocks."""
    return [site.path if site.index is None else site.index for site in sites]


@torch.no_grad()
def put_gates(controller: Controller, stored: StoredGates) -> None:
    """Give the controller all that is stored. Everything is checked first, so a refusal changes nothing."""
    config = stored.config
    options = BlockOptions(**config["options"])
    gates = _blank_gates(controller, stored)
    purposes = {domain: Purpose(**config["dials"][domain]) for domain in config["domains"]}
    is_stored = [entry["stored"] for entry in config["gates"]]
    head = {}
    if config["head"]["stored"]:
        head = head_state(controller.model, controller.head_path)
    _check_tensors(stored.tensors, gate_tensors(gates, is_stored) | head)

    gates = [_reusing_present_gate(controller, placed) for placed in gates]
    controller.set_gates(config["domains"], gates)
    controller.set_options(options)
    controller.purposes.update(purposes)
    controller.statistics = stored.statistics
    controller.known_clips = stored.known_clips or controller.known_clips  # Trainer's checkpoints list none
    # The gates have moved to the model's device by now, so their tensors are looked up again.
    targets = gate_tensors(gates, is_stored) | head
    for name, target in targets.items():
        target.copy_(stored.tensors[name])


def _blank_gates(controller: Controller, stored: StoredGates) -> list[PlacedGate]:
    """Build the described gates, still without their weights.

    Each is first outlined without memory, so that gates.json cannot ask for more than the stored weights hold.
    """
    domains = check_domains(stored.config["domains"])
    room = unstored_room(controller.model)
    gates = []
    for number, entry in enumerate(stored.config["gates"]):
        check_known(entry["domain"], domains)
        gate_class = GATES[entry["kind"]]
        with torch.device("meta"):
            outline = gate_class(**entry["options"]).state_dict(prefix=f"gates.{number}.")
        if entry["stored"]:
            weights = {name: stored.tensors[name] for name in outline if name in stored.tensors}
            fits = not misfits(outline, weights)
        else:
            room -= count_values(outline)
            fits = room >= 0
        if not fits:
            raise InputError(OTHER_GATES)
        place = controller.checked_place(entry["place"])
        gate = gate_class(**entry["options"])
        controller.check_gate(gate, place)
        gates.append(PlacedGate(place, entry["domain"], gate))
    return gates


def _reusing_present_gate(controller: Controller, blank: PlacedGate) -> PlacedGate:
    """Prefer the model's gate of the same build, made blank, since an optimiser may hold its parameters."""
    present = controller.gate_at(blank.place, blank.domain, blank.gate.kind)
    if present is None or present.depths != blank.gate.depths:
        return blank
    if misfits(present.state_dict(), blank.gate.state_dict()):
        return blank
    present.load_state_dict(blank.gate.state_dict())
    return blank._replace(gate=present)


def _check_tensors(stored: dict[str, Tensor], needed: dict[str, Tensor]) -> None:
    unfit = misfits(stored, needed)
    if unfit:
        name = unfit[0]
        fix = "Save them again" if name.startswith("gates.") else "Build the model with the same head and classes"
        raise InputError(
            f"{name} is {_shape_in(stored, name)} in {TENSORS_FILE} and {_shape_in(needed, name)} in this model. {fix}."
        )
    for name, tensor in stored.items():
        if not tensor.isfinite().all():
            raise InputError(f"{name} in {TENSORS_FILE} is not finite. Train or save the gates again.")


def _shape_in(state: dict[str, Tensor], name: str) -> str:
    return str(tuple(state[name].shape)) if name in state else "absent"
