"""Telling a model's gates, head and backbone apart, and recognising a backbone again."""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import InputError

# peft's additions, and a vector that transformers makes up anew on loading when a checkpoint lacks it.
_NOT_THE_MODELS_OWN = ("lora_", "modules_to_save.", "masked_spec_embed")


def is_gate_key(key: str) -> bool:
    return re.search(r"(^|\.)congater(_input|_embedding)?\.(.+\.)?gates\.", key) is not None  # peft may add a level


def backbone_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict without the gates."""
    return {key: value for key, value in model.state_dict().items() if not is_gate_key(key)}


def head_modules(model: nn.Module, head_path: str | None) -> dict[str, nn.Module]:
    """The head, with the `projector` that wav2vec2 and Whisper put before it and initialise along with it."""
    if head_path is None:
        return {}
    modules = {"head": model.get_submodule(head_path)}
    projector = getattr(model.get_submodule(head_path.rpartition(".")[0]), "projector", None)
    return modules | {"projector": projector} if isinstance(projector, nn.Module) else modules


def head_state(model: nn.Module, head_path: str | None) -> dict[str, Tensor]:
    """The head's tensors, sharing its memory, under the names that they have without peft."""
    return {
        f"{part}.{key}".replace("base_layer.", "").replace("original_module.", ""): value
        for part, module in head_modules(model, head_path).items()
        for key, value in module.state_dict().items()
        if _is_own(key)
    }


def _is_own(key: str) -> bool:
    return not is_gate_key(key) and not any(word in key for word in _NOT_THE_MODELS_OWN)


def misfits(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> list[str]:
    """The names that only one of two state dicts has, or that they have in different shapes."""
    shapes = [{(name, tensor.shape) for name, tensor in state.items()} for state in (first, second)]
    return sorted({name for name, _ in shapes[0] ^ shapes[1]})


def check_plain_weights(model: nn.Module) -> None:
    """Refuse a model whose weights cannot be read, and so neither recognised nor stored."""
    if any(type(module).__module__.startswith("torch.ao.nn.quantized") for module in model.modules()):
        raise InputError("This model is quantised. Add, load or save its gates first, and quantise it afterwards.")
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            "Some of this model's weights are offloaded, or not loaded yet (on the meta device). Add, load or save "
            "its gates while it is whole in memory, and offload it afterwards."
        )


def backbone_fingerprint(model: nn.Module, head_path: str | None) -> dict[str, Any]:
    return fingerprint(backbone_weights(model, head_path))


def backbone_weights(model: nn.Module, head_path: str | None) -> list[nn.Parameter]:
    in_head = {id(weight) for module in head_modules(model, head_path).values() for weight in module.parameters()}
    return [weight for key, weight in model.named_parameters() if _is_own(key) and id(weight) not in in_head]


def fingerprint(tensors: Iterable[Tensor]) -> dict[str, Any]:
    """A hash of the weights' signs, and each tensor's size.

    A cast between float types keeps every sign bit, even on underflow, while a few training steps flip some.
    Names and order play no part, since transformers renames and reorders keys between versions.
    """
    digests, sizes = [], []
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            values = tensor.detach().cpu().float().contiguous()
            digests.append(hashlib.sha256(values.signbit().numpy().tobytes()).digest())
            sizes.append(float(f"{values.square().mean().sqrt():.4e}"))
    return {"signs": hashlib.sha256(b"".join(sorted(digests))).hexdigest(), "rms": sorted(sizes)}


def same_fingerprint(first: dict[str, Any], second: dict[str, Any]) -> bool:
    # bfloat16 rounds by up to 0.4%, and float16 loses what lies below about 1e-7.
    return first["signs"] == second["signs"] and all(
        math.isclose(a, b, rel_tol=0.006, abs_tol=1e-6) for a, b in zip(first["rms"], second["rms"], strict=True)
    )
