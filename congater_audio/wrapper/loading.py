"""Wrapping a bare model with stored gates, if it is the one that they were saved for."""

import warnings
from typing import Any

from torch import nn

from ..errors import InputError
from ..files import StrPath, locate_folder
from ..gates.checks import check_domains
from ..hooks.adapters import adapter_fingerprints, merged_head_fingerprint
from ..hooks.discovery import Site, discover_blocks, find_head, submodule
from ..hooks.weights import backbone_fingerprint, check_plain_weights, fingerprint, head_state, same_fingerprint
from .controller import BlockOptions, Controller
from .reading import OTHER_GATES, damage_reported, put_gates, read_gate_files
from .saving import GATE_FILES
from .wrapping import Model, attach, wrappable


def load_gates(
    model: Model, folder_or_hub_id: StrPath, *, revision: str | None = None, check_backbone: bool = True
) -> Model:
    """Wrap a bare `model` with stored gates, restore their ω and return it. A refusal leaves the model as it was.

    Gates only work on the weights that they were trained on; `check_backbone=False` loads them on others anyway.
    """
    bare = wrappable(model)
    check_plain_weights(bare)
    folder = locate_folder(folder_or_hub_id, GATE_FILES, revision=revision)
    config, stored = read_gate_files(folder)
    with damage_reported(folder):
        head_path = find_head(bare, None if config["head"]["discovered"] else config["head"]["path"])
        if check_backbone:
            _check_backbone(config["backbone"], bare, head_path)
        discovered = discover_blocks(bare)
        sites = [_site_in(bare, discovered, Site(**site)) for site in config["blocks"]]
        if not sites or len({site.path for site in sites}) < len(sites):
            raise InputError(OTHER_GATES)
        controller = Controller(
            bare, check_domains(config["domains"]), sites, head_path, BlockOptions(**config["options"])
        )
        controller.dial.set(controller.dial.check(config["omega"], per_sample=False))
        if check_backbone and not config["head"]["stored"]:
            _check_head(config["head"]["fingerprint"], bare, head_path)
        put_gates(controller, config, stored)
    attach(controller, given=model)
    return model


def _check_head(saved: dict[str, Any], model: nn.Module, head_path: str | None) -> None:
    heads = fingerprint(head_state(model, head_path).values()), merged_head_fingerprint(model, head_path)
    if not any(same_fingerprint(saved, head) for head in heads):
        warnings.warn(
            "These gates were trained beside another task head than this model has. Load that head too, "
            "or store it with save_gates(folder, head=True).",
            stacklevel=3,
        )


def _check_backbone(saved: dict[str, Any], model: nn.Module, head_path: str | None) -> None:
    base, adapter = backbone_fingerprint(model, head_path), adapter_fingerprints(model, head_path)
    saved_adapter = saved.get("adapter")
    saved_merged = saved_adapter["merged"] if saved_adapter else saved["fingerprint"]
    if same_fingerprint(saved_merged, adapter["merged"] if adapter else base):
        return
    if not same_fingerprint(saved["fingerprint"], base):
        raise InputError(
            f"These gates were saved for another backbone: a {saved['class']} whose weights differ from this "
            f"{type(model).__name__}'s. Load the model that they were trained on, or pass check_backbone=False."
        )
    if saved_adapter and not (adapter and same_fingerprint(saved_adapter["weights"], adapter["weights"])):
        raise InputError(
            "These gates were saved over a LoRA or other adapter that this model lacks. Load that adapter first, "
            "merged or not, or pass check_backbone=False."
        )
    if not saved_adapter and "adapter" in saved:  # format 1 does not say
        warnings.warn("These gates were saved without this model's adapter, so they may remove less.", stacklevel=3)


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
