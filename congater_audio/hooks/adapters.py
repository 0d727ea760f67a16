"""Recognising a model by what it computes, whether peft's adapters are merged into it or not."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .weights import backbone_weights, fingerprint, head_modules, head_state, is_gate_key


def adapter_fingerprints(model: nn.Module, head_path: str | None) -> dict[str, Any] | None:
    """Of the active adapters' weights, and of the backbone with them merged. None if they change nothing in it.

    Both are needed, since merging in another float type flips the signs of some weights near zero.
    """
    base = backbone_weights(model, head_path)
    merged = _as_merged(base, [model])
    if all(new is old or torch.equal(new, old) for new, old in zip(merged, base, strict=True)):
        return None
    in_head = set(nn.ModuleDict(head_modules(model, head_path)).modules())
    own = [
        weight
        for path, layer in model.named_modules()
        if layer not in in_head and _unmerged_adapters(layer)
        for key, weight in layer.named_parameters(path)
        if not is_gate_key(key) and set(key.split(".")) & set(_unmerged_adapters(layer))
    ]
    return {"weights": fingerprint(own), "merged": fingerprint(merged)}


def merged_head_fingerprint(model: nn.Module, head_path: str | None) -> dict[str, Any]:
    return fingerprint(_as_merged(head_state(model, head_path).values(), head_modules(model, head_path).values()))


def _unmerged_adapters(layer: Any) -> list[str]:
    if not {"base_layer", "modules_to_save"} & layer._modules.keys():
        return []
    off = getattr(layer, "disable_adapters", True) or getattr(layer, "merged", False)
    return [] if off else list(layer.active_adapters)


def _as_merged(tensors: Iterable[Tensor], parts: Iterable[nn.Module]) -> list[Tensor]:
    """The values that `tensors`, which belong to `parts`, would have after peft's `merge_and_unload`."""
    merged: dict[int, Tensor] = {}
    layers: list[Any] = [layer for part in parts for layer in part.modules() if _unmerged_adapters(layer)]
    for layer in layers:
        if "base_layer" in layer._modules:
            copied = copy.deepcopy(layer)
            try:
                copied.merge()
            except NotImplementedError:  # a kind of adapter that has no merged form
                continue
            before, after = layer.get_base_layer(), copied.get_base_layer()
        else:
            copies = [layer.modules_to_save[name] for name in layer.active_adapters if name in layer.modules_to_save]
            before, after = layer.original_module, copies[0] if copies else layer.original_module
        values = after.state_dict()
        merged |= {tensor.data_ptr(): values.get(key, tensor) for key, tensor in before.state_dict().items()}
    return [merged.get(tensor.data_ptr(), tensor) for tensor in tensors]
