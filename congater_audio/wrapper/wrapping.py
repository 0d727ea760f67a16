"""Adding gates to a model, and taking them out again."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, TypeVar

from torch import nn

from ..errors import InputError
from ..gates import Gate
from ..gates.checks import check_domains
from ..gates.layer import DATA_PARALLEL_REFUSAL
from ..hooks.discovery import BlockChoice, HeadChoice, find_head, find_sites
from ..hooks.places import Place, Reads
from ..hooks.weights import check_plain_weights
from .controller import BlockOptions, Controller
from .controls import CONTROLLER_ATTRIBUTE, controller_of, gate_parameters, get_omega, is_wrapped, set_omega, use_omega
from .pretrained import PeftWatch, override_methods, restore_own_methods
from .saving import save_gates
from .sharing import push_gates
from .state_dict import follow_layout, write_layout

Model = TypeVar("Model", bound=nn.Module)

_PEFT_WATCH = "_congater_peft_watch"
_METHODS = {
    method.__name__: method for method in (set_omega, get_omega, use_omega, gate_parameters, save_gates, push_gates)
}


def wrap_transformer(
    model: Model,
    domains: Iterable[str],
    *,
    blocks: BlockChoice = None,
    head: HeadChoice = None,
    rank: int | None = None,
    init_bias: float | None = None,
    normalize: bool | None = None,
    reads: Reads = "output",
    dim: int | None = None,
) -> Model:
    """Put a gate for each domain behind every transformer block of `model`, in place, and return it.

    The model keeps its class, signature, output type and state-dict keys. It gains the methods `set_omega`,
    `get_omega`, `use_omega`, `gate_parameters`, `save_gates` and `push_gates`. Every ω starts at 0: no change.

    Args:
        domains: Names of the things to remove, such as `["device", "location"]`.
        blocks: The blocks to gate, if not all that are found: a module path, modules, or indices such as `[-2, -1]`.
        head: The task head, whose input is the embedding, as a path or a module. Found by name if left out.
        rank: Width of a bottleneck in each gate; None keeps the gate's matrix square.
        init_bias: The gates' bias before training. None is the paper's 5, unless `fit` chooses its own start.
        normalize: Standardise each token before the gate reads it. None is off, unless `fit` turns it on.
        reads: Whether a gate reads its block's output, as in the paper, or its input, as in the authors' code.
        dim: The blocks' width, for blocks without a LayerNorm.
    """
    names = check_domains(domains)
    bare = wrappable(model)
    options = BlockOptions(
        rank, None if init_bias is None else float(init_bias), None if normalize is None else bool(normalize), reads
    )
    controller = Controller(bare, names, find_sites(bare, blocks, dim), find_head(bare, head), options)
    controller.add_scaling_gates(names)
    attach(controller, given=model)
    return model


def add_gate(model: nn.Module, domain: str, gate: Gate, place: Place | Literal["frames"]) -> None:
    """Put a gate of any registered kind into a wrapped model: at "input", "frames", "embedding" or a gated block."""
    controller_of(model).add_gate(check_domains([domain])[0], gate, place)


def wrappable(model: nn.Module) -> nn.Module:
    """The module that takes the gates: `model` itself, or the one behind torch.compile's or peft's wrapper."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module; got a {type(model).__name__}. Pass the model itself.")
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise InputError(DATA_PARALLEL_REFUSAL)
    if is_wrapped(model) or any("congater" in module._modules for module in model.modules()):
        raise InputError("This model is already wrapped. Name all domains in one call, or unwrap(model) first.")
    if taken := [name for name in _METHODS if hasattr(model, name)]:
        raise InputError(f"{type(model).__name__} already has {taken[0]}. Wrap the transformer inside it instead.")
    # A model that is only outlined on the meta device can take gates, and get all its weights later.
    outlined = any(weight.is_meta for weight in model.parameters())
    if not outlined or any(hasattr(module, "_hf_hook") for module in model.modules()):
        check_plain_weights(model)
    inner = _uncompiled(model)
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner


def _uncompiled(model: nn.Module) -> Any:
    return getattr(model, "_orig_mod", model)


def attach(controller: Controller, *, given: nn.Module) -> None:
    """Install prepared gates. `given` is the module that the user passed, which may hold the one that takes them."""
    model = controller.model
    if getattr(getattr(model, "config", None), "use_weighted_layer_sum", False):
        warnings.warn(
            "use_weighted_layer_sum mixes in hidden states from below the first gate, which no ω can clean. "
            "Expect part of the domain to remain, or turn that option off.",
            stacklevel=3,
        )
    controller.install()
    controller.handles += [
        model.register_state_dict_post_hook(write_layout),
        model.register_load_state_dict_pre_hook(follow_layout),
    ]
    vars(model).update({CONTROLLER_ATTRIBUTE: controller, _PEFT_WATCH: PeftWatch()})
    vars(model).update({name: partial(method, model) for name, method in _METHODS.items()})
    for owner in (model, _uncompiled(given)):  # the second is peft's, if any
        override_methods(owner)


def unwrap(model: Model) -> Model:
    """Remove the gates and the added methods, in place, and return the model."""
    controller = controller_of(model)
    controller.remove()
    for module in model.modules():
        restore_own_methods(module)
    for name in (CONTROLLER_ATTRIBUTE, _PEFT_WATCH, *_METHODS):
        vars(controller.model).pop(name, None)
    return model
