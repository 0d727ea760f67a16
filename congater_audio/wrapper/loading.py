"""Reading stored gates of any released format onto a bare model."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..files import StrPath, locate_folder, read_json, read_tensors
from ..gates import GATES
from ..gates.checks import check_domains, check_known
from ..gates.scaling import ScalingGate
from ..hooks.discovery import Site, discover_blocks, find_head, submodule
from ..hooks.weights import backbone_fingerprint, fingerprint, head_state, same_fingerprint
from .controller import BlockOptions, Controller
from .saving import FORMAT_VERSION, GATE_FILES, gate_tensors, unstored_room
from .wrapping import Model, attach, wrappable

_OTHER_GATES = f"{GATE_FILES[0]} describes other gates than {GATE_FILES[1]} holds. Save them again."


def load_gates(
    model: Model, folder_or_hub_id: StrPath, *, revision: str | None = None, check_backbone: bool = True
) -> Model:
    """Wrap a bare `model` with stored gates, restore their ω and return it. A refusal leaves the model as it was.

    Gates only work on the weights that they were trained on; `check_backbone=False` loads them on others anyway.
    """
    bare = wrappable(model)
    folder = locate_folder(folder_or_hub_id, GATE_FILES, revision=revision)
    config = read_json(folder / GATE_FILES[0], newest_version=FORMAT_VERSION)
    stored = read_tensors(folder / GATE_FILES[1])
    try:
        if config["format_version"] == 1:
            stored = _from_format_1(config, stored)
        controller = _rebuild(bare, config, stored, check_backbone)
        targets = gate_tensors(controller, [entry["stored"] for entry in config["gates"]])
        head_tensors = head_state(bare, controller.head_path)
        if config["head"]["stored"]:
            targets |= head_tensors
        other_head = not same_fingerprint(config["head"]["fingerprint"], fingerprint(head_tensors.values()))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError) as error:
        raise InputError(f"{folder / GATE_FILES[0]} is damaged ({error!r}). Copy or save it again.") from error
    _check_tensors(stored, targets)
    if other_head and not config["head"]["stored"] and check_backbone:
        warnings.warn(
            "These gates were trained beside another task head than this model has. Load that head too, "
            "or store it with save_gates(folder, head=True).",
            stacklevel=2,
        )
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(stored[name])
    attach(controller, given=model)
    return model


def _from_format_1(config: dict[str, Any], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """It lists no gates: every block has a scaling gate for every domain. Lists them, and renames the tensors."""
    domains, blocks = config["domains"], config["blocks"]
    if len(domains) * len(blocks) > len(stored):
        raise InputError(_OTHER_GATES)
    config["gates"], names = [], dict[str, str]()
    for place, block in enumerate(blocks):
        for number, domain in enumerate(domains):
            names[f"gates.{place}.{number}"] = f"gates.{len(names)}"
            options = {"dim": block["width"], "rank": config["options"]["rank"]}
            entry = {"kind": ScalingGate.kind, "domain": domain, "place": place, "options": options, "stored": True}
            config["gates"].append(entry)
    parts = {name: name.rpartition(".") for name in stored}
    return {f"{names.get(owner, owner)}.{leaf}": stored[name] for name, (owner, _, leaf) in parts.items()}


def _rebuild(model: nn.Module, config: dict[str, Any], stored: dict[str, Tensor], check_backbone: bool) -> Controller:
    head_path = find_head(model, None if config["head"]["discovered"] else config["head"]["path"])
    backbone = config["backbone"]
    if check_backbone and not same_fingerprint(backbone["fingerprint"], backbone_fingerprint(model, head_path)):
        raise InputError(
            f"These gates were saved for another backbone: a {backbone['class']} whose weights differ from this "
            f"{type(model).__name__}'s. Load the model that they were trained on, or pass check_backbone=False."
        )
    domains, options = check_domains(config["domains"]), BlockOptions(**config["options"])
    discovered = discover_blocks(model)
    sites = [_site_in(model, discovered, Site(**site)) for site in config["blocks"]]
    if len({site.path for site in sites}) < len(sites):
        raise InputError(_OTHER_GATES)
    controller = Controller(model, domains, sites, head_path, options)
    room = unstored_room(model)
    for number, entry in enumerate(config["gates"]):
        check_known(entry["domain"], domains)
        with torch.device("meta"):  # the configuration may ask for no more memory than its weights hold
            outline = GATES[entry["kind"]](**entry["options"]).state_dict()
        room -= 0 if entry["stored"] else sum(map(Tensor.numel, outline.values()))
        shapes = {name: getattr(stored.get(f"gates.{number}.{name}"), "shape", None) for name in outline}
        if room < 0 or (entry["stored"] and shapes != {name: tensor.shape for name, tensor in outline.items()}):
            raise InputError(_OTHER_GATES)
        controller.add_gate(entry["domain"], GATES[entry["kind"]](**entry["options"]), entry["place"])
    controller.dial.set(controller.dial.check(config["omega"], per_sample=False))
    return controller


def _site_in(model: nn.Module, discovered: list[str], site: Site) -> Site:
    if site.index is not None and not 0 <= site.index < len(discovered):
        raise InputError(
            f"These gates were saved for another backbone: one follows block {site.index}, "
            f"and this model has {len(discovered)} blocks. Load the model that they were trained on."
        )
    path = site.path if site.index is None else discovered[site.index]
    sizes = {size for weight in submodule(model, path, "blocks").parameters() for size in weight.shape}
    if site.width < 1 or (sizes and site.width not in sizes):
        raise InputError(
            f"These gates were saved for another backbone: they are {site.width} wide, and the block {path!r} "
            "is not. Load the model that they were trained on."
        )
    return Site(path, site.index, site.width)


def _check_tensors(stored: dict[str, Tensor], targets: dict[str, Tensor]) -> None:
    for name in sorted(stored.keys() | targets.keys()):
        saved, needed = (tuple(side[name].shape) if name in side else "absent" for side in (stored, targets))
        if saved != needed:
            fix = "Save them again" if name.startswith("gates.") else "Build the model with the same head and classes"
            raise InputError(f"{name} is {saved} in {GATE_FILES[1]} and {needed} in this model. {fix}.")
        if not bool(stored[name].isfinite().all()):
            raise InputError(f"{name} in {GATE_FILES[1]} is not finite. Train or save the gates again.")
