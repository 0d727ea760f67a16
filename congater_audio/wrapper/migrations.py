"""Bringing gates that an earlier release stored into the newest format."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from ..gates.scaling import ScalingGate
from ..hooks.places import Place
from .controller import DialPlace, Purpose, Role
from .split_file import has_old_split

# Up to format 2, only `adapt` made the first kinds of gate, and only a fit on one recorder made the second.
_ADAPTED_KINDS = {"band-shift", "filter", "realignment"}
_COMPENSATING_KINDS = {"shrinkage", "band-shrinkage"}


def migrate(config: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> None:
    """Change the content of a folder's gates.json and gates.safetensors, in place, into that of the newest format."""
    if config["format_version"] < 2:
        _list_the_gates(config, tensors)
    if config["format_version"] < 3:
        gates = [(entry["place"], entry["domain"], entry["kind"]) for entry in config["gates"]]
        purposes = purposes_from_kinds(config["domains"], gates, last_block=len(config["blocks"]) - 1)
        config["dials"] = {domain: asdict(purpose) for domain, purpose in purposes.items()}
        config["statistics"] = False
        config["split"] = has_old_split(folder)


def _list_the_gates(config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Format 1 had a scaling gate for every block and domain, whose tensors were numbered by both."""
    if len(config["blocks"]) * len(config["domains"]) > len(tensors):
        raise ValueError("it describes more gates than are stored")
    config["gates"] = []
    new_prefixes: dict[str, str] = {}
    for place, block in enumerate(config["blocks"]):
        for domain_number, domain in enumerate(config["domains"]):
            new_prefixes[f"gates.{place}.{domain_number}"] = f"gates.{len(config['gates'])}"
            options = {"dim": block["width"], "rank": config["options"]["rank"]}
            entry = {"kind": ScalingGate.kind, "domain": domain, "place": place, "options": options, "stored": True}
            config["gates"].append(entry)
    renamed = {}
    for name, tensor in tensors.items():
        prefix, _, own_name = name.rpartition(".")
        renamed[f"{new_prefixes.get(prefix, prefix)}.{own_name}"] = tensor
    tensors.clear()
    tensors.update(renamed)


def purposes_from_kinds(
    domains: Iterable[str], gates: Sequence[tuple[Place, str, str]], *, last_block: int
) -> dict[str, Purpose]:
    """Tell each dial's role and place from its gates, for files and state dicts that do not state them.

    Args:
        domains: The dials' names.
        gates: The place, domain and kind of each gate.
        last_block: The place behind the last gated block, where a gate other than the paper's cleans the frames.
    """
    purposes = {}
    for domain in domains:
        kinds = {kind for _, owner, kind in gates if owner == domain}
        role: Role = "erasing"
        if kinds & _ADAPTED_KINDS:
            role = "adapted"
        elif kinds & _COMPENSATING_KINDS:
            role = "compensating"
        kinds_on_frames = {kind for place, owner, kind in gates if owner == domain and place == last_block}
        dial_place: DialPlace = "frames" if kinds_on_frames - {ScalingGate.kind} else "embedding"
        purposes[domain] = Purpose(role, dial_place)
    return purposes
