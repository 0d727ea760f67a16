"""Adding gates to a model, and taking them out again."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Literal, TypeVar

from torch import nn

from ..errors import InputError
from ..gates import Gate
from ..gates.checks import check_domains
from ..gates.layer import DATA_PARALLEL_REFUSAL
from ..hooks.discovery import BlockChoice, HeadChoice, find_head, find_sites, uncompiled
from ..hooks.places import GateHook, Place, Reads
from ..hooks.weights import check_plain_weights
from .controller import BlockOptions, Controller
from .controls import CONTROLLER_ATTRIBUTE, controller_of, gate_parameters, get_omega, is_wrapped, set_omega, use_omega
from .pretrained import PeftWatch, override_methods, restore_own_methods
from .saving import save_gates
from .sharing import push_gates
from .state_dict import follow_layout, write_layout

Model = TypeVar("Model", bound=nn.Module)

_PEFT_WATCH = "_congater_peft_watch"
_ADDED_METHODS = {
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

    The model keeps its class, signature, output type and state-dict keys. It gains the methods
    `set_omega`, `get_omega`, `use_omega`, `gate_parameters`, `save_gates` and `push_gates`. Every ω
    starts at 0, where the model computes what it did before.

    Args:
        domains: The names of the things to remove, such as `["device", "location"]`.
        blocks: The blocks to gate, as a module path, as modules, or as indices such as `[-2, -1]`.
            By default, all blocks that are found are gated.
        head: The task head, whose input is the embedding, as a path or a module. By default it is
            found by its name.
        rank: The width of a bottleneck in each gate. None keeps the gate's matrix square.
        init_bias: The gates' bias before training. None is the paper's 5, unless `fit` chooses its
            own start.
        normalize: Standardise each token before the gate reads it. None is off, unless `fit` turns
            it on.
        reads: Whether a gate reads its block's output, as in the paper, or the block's input, as in
            the authors' code.
        dim: The blocks' width, for blocks without a LayerNorm.
    """
    names = check_domains(domains)
    bare = wrappable(model)
    # NumPy's numbers and booleans could not be stored as JSON.
    if init_bias is not None:
        init_bias = float(init_bias)
    if normalize is not None:
        normalize = bool(normalize)
    options = BlockOptions(rank, init_bias, normalize, reads)
    controller = Controller(bare, names, find_sites(bare, blocks, dim), find_head(bare, head), options)
    controller.add_scaling_gates(names)
    attach(controller, given=model)
    return model


def add_gate(model: nn.Module, domain: str, gate: Gate, place: Place | Literal["frames"]) -> None:
    """Put a gate of any registered kind into a wrapped model.

    `place` is "input", "frames", "embedding" or the position of a gated block. With "frames", the
    dial counts as one that cleans the frames.
    """
    check_domains([domain])
    controller = controller_of(model)
    controller.add_gate(domain, gate, place)
    if place == "frames":
        controller.purposes[domain] = replace(controller.purposes[domain], place="frames")


def wrappable(model: nn.Module) -> nn.Module:
    """Return the module that takes the gates, or refuse a model that cannot take any.

    That module is `model` itself, or the one behind the wrapper of torch.compile or peft.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module; got a {type(model).__name__}. Pass the model itself.")
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise InputError(DATA_PARALLEL_REFUSAL)
    if is_wrapped(model) or any(GateHook.attribute in module._modules for module in model.modules()):
        raise InputError("This model is already wrapped. Name all domains in one call, or unwrap(model) first.")
    for name in _ADDED_METHODS:
        if hasattr(model, name):
            raise InputError(f"{type(model).__name__} already has {name}. Wrap the transformer inside it instead.")

    # A model that is only outlined on the meta device can take gates, and get all its weights later.
    has_meta_weights = any(weight.is_meta for weight in model.parameters())
    is_offloaded = any(hasattr(module, "_hf_hook") for module in model.modules())
    if is_offloaded or not has_meta_weights:
        check_plain_weights(model)

    inner = uncompiled(model)
    if hasattr(type(inner), "get_base_model"):  # peft's wrapper
        return inner.get_base_model()
    return inner


def attach(controller: Controller, *, given: nn.Module) -> None:
    """Install a controller's gates, and give its model the methods of a wrapped one.

    `given` is the module that the user passed. It may be a wrapper around the controller's model.
    """
    model = controller.model
    config = getattr(model, "config", None)
    if getattr(config, "use_weighted_layer_sum", False):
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
    vars(model)[CONTROLLER_ATTRIBUTE] = controller
    vars(model)[_PEFT_WATCH] = PeftWatch()
    for name, method in _ADDED_METHODS.items():
        vars(model)[name] = partial(method, model)
    override_methods(model)
    override_methods(uncompiled(given))  # peft's wrapper, if there is one


def unwrap(model: Model) -> Model:
    """Remove the gates and the added methods, in place, and return the model."""
    controller = controller_of(model)
    controller.remove()
    for module in model.modules():
        restore_own_methods(module)
    for name in (CONTROLLER_ATTRIBUTE, _PEFT_WATCH, *_ADDED_METHODS):
        vars(controller.model).pop(name, None)
    return model
