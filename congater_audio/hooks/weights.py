"""Telling a model's gates, head and backbone apart, and recognising a backbone again."""

import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import InputError

# A layer of gates, then perhaps a level that peft has added, then the layer's dict of gates.
_GATE_KEY = re.compile(r"(^|\.)congater(_input|_embedding)?\.(.+\.)?gates\.")
# peft's additions, and a vector that transformers makes up anew when a checkpoint lacks it.
_NOT_THE_MODELS_OWN = ("lora_", "modules_to_save.", "masked_spec_embed")
# A cast must not change a fingerprint. bfloat16 rounds by up to 0.4%, and float16 loses values
# below about 1e-7.
_RELATIVE_TOLERANCE = 0.006
_ABSOLUTE_TOLERANCE = 1e-6


def is_gate_key(key: str) -> bool:
    """Say whether a key of a state dict belongs to a gate."""
    return _GATE_KEY.search(key) is not None


def _is_models_own(key: str) -> bool:
    return not is_gate_key(key) and not any(word in key for word in _NOT_THE_MODELS_OWN)


def backbone_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state dict without the gates."""
    return {key: value for key, value in model.state_dict().items() if not is_gate_key(key)}


def backbone_weights(model: nn.Module, head_path: str | None) -> list[nn.Parameter]:
    """Return the model's own parameters, without those of the head, the gates and peft."""
    in_head = set(nn.ModuleDict(head_modules(model, head_path)).parameters())
    return [weight for key, weight in model.named_parameters() if _is_models_own(key) and weight not in in_head]


def head_modules(model: nn.Module, head_path: str | None) -> dict[str, nn.Module]:
    """Return the head, and the `projector` that wav2vec 2.0 and Whisper initialise along with it."""
    if head_path is None:
        return {}
    modules = {"head": model.get_submodule(head_path)}
    parent = model.get_submodule(head_path.rpartition(".")[0])
    projector = getattr(parent, "projector", None)
    if isinstance(projector, nn.Module):
        modules["projector"] = projector
    return modules


def head_state(model: nn.Module, head_path: str | None) -> dict[str, Tensor]:
    """Return the head's tensors under the names that they have without peft. They share its memory."""
    state = {}
    for part, module in head_modules(model, head_path).items():
        for key, tensor in module.state_dict().items():
            if _is_models_own(key):
                plain_key = key.replace("base_layer.", "").replace("original_module.", "")
                state[f"{part}.{plain_key}"] = tensor
    return state


def misfits(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> list[str]:
    """Return the names that only one of two state dicts has, or that they have in different shapes."""
    first_shapes = {(name, tensor.shape) for name, tensor in first.items()}
    second_shapes = {(name, tensor.shape) for name, tensor in second.items()}
    return sorted({name for name, _ in first_shapes ^ second_shapes})


def check_plain_weights(model: nn.Module) -> None:
    """Refuse a model whose weights cannot be read, and so can be neither recognised nor stored."""
    if any(type(module).__module__.startswith("torch.ao.nn.quantized") for module in model.modules()):
        raise InputError("This model is quantised. Add, load or save its gates first, and quantise it afterwards.")
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            "Some of this model's weights are offloaded, or not loaded yet (on the meta device). Add, load or save "
            "its gates while it is whole in memory, and offload it afterwards."
        )


def backbone_fingerprint(model: nn.Module, head_path: str | None) -> dict[str, Any]:
    """Return the fingerprint of the model without its head, gates and adapters."""
    return fingerprint(backbone_weights(model, head_path))


def fingerprint(tensors: Iterable[Tensor]) -> dict[str, Any]:
    """Return a hash of the weights' signs, and each tensor's root mean square.

    A cast between float types keeps every sign bit, even on underflow, while a few training steps
    flip some. Names and order play no part, since transformers changes both between versions.
    """
    digests = []
    sizes = []
    for tensor in tensors:
        if not tensor.is_floating_point() or tensor.numel() == 0:
            continue
        values = tensor.detach().cpu().float().contiguous()
        signs = values.signbit().numpy().tobytes()
        digests.append(hashlib.sha256(signs).digest())
        size = values.square().mean().sqrt()
        sizes.append(float(f"{size:.4e}"))
    all_signs = hashlib.sha256(b"".join(sorted(digests)))
    return {"signs": all_signs.hexdigest(), "rms": sorted(sizes)}


def same_fingerprint(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Say whether two fingerprints are of the same weights, perhaps in different float types."""
    if first["signs"] != second["signs"]:
        return False
    return all(
        math.isclose(size, other, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE)
        for size, other in zip(first["rms"], second["rms"], strict=True)
    )


def has_statistics(module: nn.Module) -> bool:
    """Say whether the module keeps running statistics, as a BatchNorm does."""
    return getattr(module, "track_running_stats", False)


def frozen_norms(model: nn.Module, head: nn.Module, learning: set[nn.Parameter]) -> Iterator[nn.Module]:
    """Yield the modules with running statistics that belong to a part that is not `learning`.

    Training must leave their statistics alone. A module without weights goes by the smallest part
    around it that has some.
    """
    gate_weights = {weight for name, weight in model.named_parameters() if is_gate_key(name)}
    for path, module in model.named_modules():
        if not has_statistics(module):
            continue
        unrelated = set(gate_weights)
        if module not in head.modules():
            unrelated.update(head.parameters())
        if _nearest_weights(model, path, unrelated).isdisjoint(learning):
            yield module


def _nearest_weights(model: nn.Module, path: str, unrelated: set[nn.Parameter]) -> set[nn.Parameter]:
    """Return the weights of the module at `path`, or of the smallest module around it that has some."""
    weights = set(model.get_submodule(path).parameters()) - unrelated
    if weights or not path:
        return weights
    return _nearest_weights(model, path.rpartition(".")[0], unrelated)
