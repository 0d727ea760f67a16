"""Wrapping a bare model with stored gates, if it is the model that they were saved for."""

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
    """Wrap a bare model with stored gates, restore their ω, and return it. A refusal leaves the model as it was.

    Args:
        model: The model that the gates were fitted on, not yet wrapped.
        folder_or_hub_id: Where `save_gates`, `save_pretrained` or `push_gates` put them.
        revision: A branch, tag or commit on the hub.
        check_backbone: Gates work only on the weights that they were fitted on. False loads them on others anyway.
    """
    bare = wrappable(model)
    check_plain_weights(bare)
    folder = locate_folder(folder_or_hub_id, GATE_FILES, revision=revision)
    stored = read_gate_files(folder)
    config = stored.config
    with damage_reported(folder):
        named_head = None if config["head"]["discovered"] else config["head"]["path"]
        head_path = find_head(bare, named_head)
        if check_backbone:
            _check_backbone(config["backbone"], bare, head_path)
        sites = _sites_in(bare, config["blocks"])
        domains = check_domains(config["domains"])
        controller = Controller(bare, domains, sites, head_path, BlockOptions(**config["options"]))
        controller.dial.set(controller.dial.check(config["omega"], per_sample=False))
        if check_backbone and not config["head"]["stored"]:
            _check_head(config["head"]["fingerprint"], bare, head_path)
        put_gates(controller, stored)
    attach(controller, given=model)
    return model


def _check_head(saved: dict[str, Any], model: nn.Module, head_path: str | None) -> None:
    """Warn of another head. It may match with peft's changes to it or without them."""
    plain_head = fingerprint(head_state(model, head_path).values())
    merged_head = merged_head_fingerprint(model, head_path)
    if not same_fingerprint(saved, plain_head) and not same_fingerprint(saved, merged_head):
        warnings.warn(
            "These gates were trained beside another task head than this model has. Load that head too, "
            "or store it with save_gates(folder, head=True).",
            stacklevel=3,
        )


def _check_backbone(saved: dict[str, Any], model: nn.Module, head_path: str | None) -> None:
    """Refuse other weights. An adapter such as LoRA may be merged on either side."""
    base = backbone_fingerprint(model, head_path)
    adapter = adapter_fingerprints(model, head_path)
    saved_base = saved["fingerprint"]
    saved_adapter = saved.get("adapter")
    merged = adapter["merged"] if adapter else base
    saved_merged = saved_adapter["merged"] if saved_adapter else saved_base
    if same_fingerprint(saved_merged, merged):
        return
    if not same_fingerprint(saved_base, base):
        raise InputError(
            f"These gates were saved for another backbone: a {saved['class']} whose weights differ from this "
            f"{type(model).__name__}'s. Load the model that they were trained on, or pass check_backbone=False."
        )
    if saved_adapter:
        if not adapter or not same_fingerprint(saved_adapter["weights"], adapter["weights"]):
            raise InputError(
                "These gates were saved over a LoRA or other adapter that this model lacks. Load that adapter first, "
                "merged or not, or pass check_backbone=False."
            )
    elif "adapter" in saved:  # format 1 does not say whether there was one
        warnings.warn("These gates were saved without this model's adapter, so they may remove less.", stacklevel=3)


def _sites_in(model: nn.Module, blocks: list[dict[str, Any]]) -> list[Site]:
    """Find the stored blocks in this model, whose modules may have been renamed since."""
    discovered = discover_blocks(model)
    sites = [_site_in(model, discovered, Site(**block)) for block in blocks]
    distinct_paths = {site.path for site in sites}
    if not sites or len(distinct_paths) < len(sites):
        raise InputError(OTHER_GATES)
    return sites


def _site_in(model: nn.Module, discovered: list[str], saved: Site) -> Site:
    if saved.index is None:
        path = saved.path
    elif 0 <= saved.index < len(discovered):
        path = discovered[saved.index]
    else:
        raise InputError(
            f"These gates were saved for another backbone: one follows block {saved.index}, "
            f"and this model has {len(discovered)} blocks. Load the model that they were trained on."
        )
    # A block's width is among the sizes of its weights, if it has any.
    sizes: set[int] = set()
    for weight in submodule(model, path, "blocks").parameters():
        sizes.update(weight.shape)
    if saved.width < 1 or (sizes and saved.width not in sizes):
        raise InputError(
            f"These gates were saved for another backbone: they are {saved.width} wide, and the block {path!r} "
            "is not. Load the model that they were trained on."
        )
    return Site(path, saved.index, saved.width)
