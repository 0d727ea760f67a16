"""Reading the gate files of any released format, and giving a controller those gates."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..files import read_json, read_tensors
from ..gates import GATES
from ..gates.checks import check_domains, check_known
from ..gates.scaling import ScalingGate
from ..hooks.weights import head_state, misfits
from .controller import BlockOptions, Controller, PlacedGate
from .controls import controller_of
from .saving import FORMAT_VERSION, GATE_FILES, gate_tensors, unstored_room

OTHER_GATES = f"{GATE_FILES[0]} describes other gates than {GATE_FILES[1]} holds. Save them again."


@contextmanager
def damage_reported(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise InputError(f"{folder / GATE_FILES[0]} is damaged ({error!r}). Copy or save it again.") from error


def read_gate_files(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The configuration and the tensors, as the newest format has them."""
    config = read_json(folder / GATE_FILES[0], newest_version=FORMAT_VERSION)
    stored = read_tensors(folder / GATE_FILES[1])
    with damage_reported(folder):
        return config, _from_format_1(config, stored) if config["format_version"] == 1 else stored


def _from_format_1(config: dict[str, Any], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """It lists no gates: every block has a scaling gate for every domain. Lists them, and renames the tensors."""
    domains, blocks = config["domains"], config["blocks"]
    if len(domains) * len(blocks) > len(stored):
        raise InputError(OTHER_GATES)
    config["gates"], names = [], dict[str, str]()
    for place, block in enumerate(blocks):
        for number, domain in enumerate(domains):
            names[f"gates.{place}.{number}"] = f"gates.{len(names)}"
            options = {"dim": block["width"], "rank": config["options"]["rank"]}
            entry = {"kind": ScalingGate.kind, "domain": domain, "place": place, "options": options, "stored": True}
            config["gates"].append(entry)
    parts = {name: name.rpartition(".") for name in stored}
    return {f"{names.get(owner, owner)}.{leaf}": stored[name] for name, (owner, _, leaf) in parts.items()}


def restore_gates(model: nn.Module, folder: Path) -> None:
    """Give a wrapped model the stored gates, and the head if it is stored. ω stays as it is."""
    controller = controller_of(model)
    config, stored = read_gate_files(folder)
    with damage_reported(folder):
        saved = [block["path"] if block["index"] is None else block["index"] for block in config["blocks"]]
        if saved != [site.path if site.index is None else site.index for site in controller.sites]:
            raise InputError(f"The gates in {folder} were wrapped with other blocks=. Wrap the model alike.")
        put_gates(controller, config, stored)


@torch.no_grad()
def put_gates(controller: Controller, config: dict[str, Any], stored: dict[str, Tensor]) -> None:
    """All that is stored, or nothing. A gate that is there keeps its parameter objects, which an optimiser may hold."""
    options, gates = BlockOptions(**config["options"]), list(_described_gates(controller, config, stored))
    head = head_state(controller.model, controller.head_path) if config["head"]["stored"] else {}
    filled = [entry["stored"] for entry in config["gates"]]
    _check_tensors(stored, gate_tensors(gates, filled) | head)
    for number, (place, domain, gate) in enumerate(gates):
        own = controller.gate_at(place, domain, gate.kind)
        if own is not None and not misfits(own.state_dict(), gate.state_dict()):
            own.load_state_dict(gate.state_dict())
            gates[number] = PlacedGate(place, domain, own)
    controller.set_options(options)
    controller.set_gates(config["domains"], gates)
    controller.infer_purposes()
    for name, target in (gate_tensors(gates, filled) | head).items():
        target.copy_(stored[name])


def _described_gates(controller: Controller, config: dict[str, Any], stored: dict[str, Tensor]) -> Iterator[PlacedGate]:
    """New gates, still without their stored weights."""
    domains, room = check_domains(config["domains"]), unstored_room(controller.model)
    for number, entry in enumerate(config["gates"]):
        check_known(entry["domain"], domains)
        with torch.device("meta"):  # the configuration may ask for no more memory than its weights hold
            outline = GATES[entry["kind"]](**entry["options"]).state_dict(prefix=f"gates.{number}.")
        room -= 0 if entry["stored"] else sum(map(Tensor.numel, outline.values()))
        if room < 0 or (
            entry["stored"] and misfits(outline, {name: stored[name] for name in outline if name in stored})
        ):
            raise InputError(OTHER_GATES)
        place = controller.checked_place(entry["place"])
        yield PlacedGate(place, entry["domain"], GATES[entry["kind"]](**entry["options"]))


def _check_tensors(stored: dict[str, Tensor], targets: dict[str, Tensor]) -> None:
    for name in misfits(stored, targets):
        saved, needed = (tuple(side[name].shape) if name in side else "absent" for side in (stored, targets))
        fix = "Save them again" if name.startswith("gates.") else "Build the model with the same head and classes"
        raise InputError(f"{name} is {saved} in {GATE_FILES[1]} and {needed} in this model. {fix}.")
    for name, tensor in stored.items():
        if not bool(tensor.isfinite().all()):
            raise InputError(f"{name} in {GATE_FILES[1]} is not finite. Train or save the gates again.")
