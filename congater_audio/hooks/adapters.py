"""Recognising a model by what it computes, whether peft's adapters are merged into it or not."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .weights import backbone_weights, fingerprint, head_modules, head_state, is_gate_key


def adapter_fingerprints(model: nn.Module, head_path: str | None) -> dict[str, Any] | None:
    """Return the fingerprints of the active adapters, and of the backbone with them merged.

    Both are needed, since merging in another float type flips the signs of some weights near zero.
    The result is None if no adapter changes the backbone.
    """
    plain = backbone_weights(model, head_path)
    merged = _as_merged(plain, [model])
    if all(new is old or torch.equal(new, old) for new, old in zip(merged, plain, strict=True)):
        return None
    return {"weights": fingerprint(_adapter_weights(model, head_path)), "merged": fingerprint(merged)}


def merged_head_fingerprint(model: nn.Module, head_path: str | None) -> dict[str, Any]:
    """Return the fingerprint that the head would have with its adapters merged."""
    tensors = head_state(model, head_path).values()
    return fingerprint(_as_merged(tensors, head_modules(model, head_path).values()))


def _adapter_weights(model: nn.Module, head_path: str | None) -> list[nn.Parameter]:
    """Return the weights of the active adapters outside the head."""
    in_head = set(nn.ModuleDict(head_modules(model, head_path)).modules())
    weights = []
    for path, layer in model.named_modules():
        adapters = set(_unmerged_adapters(layer))
        if not adapters or layer in in_head:
            continue
        for key, weight in layer.named_parameters(path):
            if not is_gate_key(key) and adapters.intersection(key.split(".")):
                weights.append(weight)
    return weights


def _unmerged_adapters(layer: Any) -> list[str]:
    """Return the names of the adapters that act in a layer of peft's. Other modules have none."""
    if "base_layer" not in layer._modules and "modules_to_save" not in layer._modules:
        return []
    if getattr(layer, "disable_adapters", True) or getattr(layer, "merged", False):
        return []
    return list(layer.active_adapters)


def _as_merged(tensors: Iterable[Tensor], parts: Iterable[nn.Module]) -> list[Tensor]:
    """Return what the `tensors` of `parts` would hold after peft's `merge_and_unload`."""
    merged_by_address: dict[int, Tensor] = {}
    for layer in nn.ModuleList(parts).modules():
        if not _unmerged_adapters(layer):
            continue
        before, after = _before_and_after_merging(layer)
        merged_state = after.state_dict()
        for key, tensor in before.state_dict().items():
            merged_by_address[tensor.data_ptr()] = merged_state.get(key, tensor)
    return [merged_by_address.get(tensor.data_ptr(), tensor) for tensor in tensors]


def _before_and_after_merging(layer: Any) -> tuple[nn.Module, nn.Module]:
    """Return the module that a layer of peft's wraps, and the module that merging would leave."""
    if "base_layer" in layer._modules:
        merged = copy.deepcopy(layer)
        try:
            merged.merge()
        except NotImplementedError:  # a kind of adapter that has no merged form
            merged = layer
        return layer.get_base_layer(), merged.get_base_layer()
    for name in layer.active_adapters:
        if name in layer.modules_to_save:
            return layer.original_module, layer.modules_to_save[name]
    return layer.original_module, layer.original_module
