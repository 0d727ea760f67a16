"""Gates on disk: gates.json and gates.safetensors, keyed by block index so that renamed modules do no harm."""

import warnings
from dataclasses import asdict
from operator import index
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..files import StrPath, locate_folder, read_json, read_tensors, write_json, write_tensors
from .controller import Controller, GateOptions
from .controls import controller_of
from .discovery import Site, discover_blocks, find_head, submodule
from .layer import check_domains
from .weights import backbone_fingerprint, fingerprint, head_state, same_fingerprint
from .wrapping import Model, attach, prepare, wrappable

FORMAT_VERSION = 1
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
    config = {
        "format_version": FORMAT_VERSION,
        "domains": list(controller.domains),
        "omega": controller.dial.shared.omega,
        "options": asdict(controller.options),
        "blocks": [asdict(site) for site in controller.sites],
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
    write_tensors(Path(folder, GATE_FILES[1]), _gate_tensors(controller) | (head_tensors if store_head else {}))
    write_json(Path(folder, GATE_FILES[0]), config)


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
        controller = _rebuild(bare, config, stored, check_backbone)
        targets = _gate_tensors(controller)
        head_tensors = head_state(bare, controller.head_path)
        if config["head"]["stored"]:
            targets |= head_tensors
        other_head = not same_fingerprint(config["head"]["fingerprint"], fingerprint(head_tensors.values()))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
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
    controller.needs_no_warning.update(controller.domains)
    attach(controller, given=model)
    return model


def _gate_tensors(controller: Controller) -> dict[str, Tensor]:
    return {
        f"gates.{block}.{domain}.{name}": parameter
        for domain, domain_name in enumerate(controller.domains)
        for block, gate in enumerate(controller.gates(domain_name))
        for name, parameter in gate.named_parameters()
    }


def _rebuild(model: nn.Module, config: dict[str, Any], stored: dict[str, Tensor], check_backbone: bool) -> Controller:
    head_path = find_head(model, None if config["head"]["discovered"] else config["head"]["path"])
    backbone = config["backbone"]
    if check_backbone and not same_fingerprint(backbone["fingerprint"], backbone_fingerprint(model, head_path)):
        raise InputError(
            f"These gates were saved for another backbone: a {backbone['class']} whose weights differ from this "
            f"{type(model).__name__}'s. Load the model that they were trained on, or pass check_backbone=False."
        )
    domains, options = check_domains(config["domains"]), GateOptions(**config["options"])
    discovered = discover_blocks(model)
    sites = [_site_in(model, discovered, Site(**site)) for site in config["blocks"]]
    _check_size(len(domains), sites, options.rank, stored)
    controller = prepare(model, domains, sites, head_path, options)
    controller.dial.set(controller.dial.check(config["omega"], per_sample=False))
    return controller


def _check_size(domains: int, sites: list[Site], rank: int | None, stored: dict[str, Tensor]) -> None:
    """The configuration may ask for no more gates, and no more memory, than its weights hold."""
    # operator.index raises for text or a list, which a multiplication would repeat.
    asked = domains * sum(index(site.width) * index(rank or site.width) for site in sites)
    fits = 0 < asked <= sum(map(Tensor.numel, stored.values())) and domains * len(sites) <= len(stored)
    if not fits or len({site.path for site in sites}) < len(sites):
        raise InputError(f"{GATE_FILES[0]} describes other gates than {GATE_FILES[1]} holds. Save them again.")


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
