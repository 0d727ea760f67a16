"""Adding gates to a model, and taking them out again."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar, get_args

import torch
from torch import nn

from ..errors import InputError
from .attachment import GATE_ATTRIBUTE, DenseForBackward, GatedBlock, Reads
from .controller import CONTROLLER_ATTRIBUTE, Controller, GateOptions
from .controls import controller_of, is_wrapped
from .dial import Dial
from .discovery import BlockChoice, HeadChoice, Site, find_head, find_sites
from .layer import DATA_PARALLEL_REFUSAL, PAPER_BIAS, ConGaterLayer, check_domains

Model = TypeVar("Model", bound=nn.Module)

_METHODS = ("set_omega", "get_omega", "use_omega", "gate_parameters", "save_gates")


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
    `get_omega`, `use_omega`, `gate_parameters` and `save_gates`. Every ω starts at 0, the model as it was.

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
    options = GateOptions(
        rank, None if init_bias is None else float(init_bias), None if normalize is None else bool(normalize), reads
    )
    attach(prepare(bare, names, find_sites(bare, blocks, dim), find_head(bare, head), options), given=model)
    return model


def wrappable(model: nn.Module) -> nn.Module:
    """The module that takes the gates: `model` itself, or the one behind torch.compile's or peft's wrapper."""
    if not isinstance(model, nn.Module):
        raise InputError(f"Expected a torch.nn.Module; got a {type(model).__name__}. Pass the model itself.")
    if any(isinstance(module, nn.DataParallel) for module in model.modules()):
        raise InputError(DATA_PARALLEL_REFUSAL)
    if is_wrapped(model) or any(GATE_ATTRIBUTE in module._modules for module in model.modules()):
        raise InputError("This model is already wrapped. Name all domains in one call, or unwrap(model) first.")
    if taken := [name for name in _METHODS if hasattr(model, name)]:
        raise InputError(f"{type(model).__name__} already has {taken[0]}. Wrap the transformer inside it instead.")
    inner = _uncompiled(model)
    return inner.get_base_model() if hasattr(type(inner), "get_base_model") else inner


def _uncompiled(model: nn.Module) -> Any:
    return getattr(model, "_orig_mod", model)


def prepare(
    model: nn.Module, domains: tuple[str, ...], sites: list[Site], head_path: str | None, options: GateOptions
) -> Controller:
    """Build the gates without touching the model, so that a refusal leaves it as it was."""
    if options.reads not in get_args(Reads):
        raise InputError(f'reads must be "output" or "input"; got {options.reads!r}.')
    dial = Dial(domains)
    init_bias = PAPER_BIAS if options.init_bias is None else options.init_bias
    blocks = {}
    for site in sites:
        block = model.get_submodule(site.path)
        layer = ConGaterLayer(
            site.width, domains, rank=options.rank, init_bias=init_bias, normalize=bool(options.normalize)
        )
        weight = next((weight for weight in block.parameters() if weight.is_floating_point()), torch.empty(0))
        layer.to(weight.device, weight.dtype).train(block.training)
        blocks[site] = GatedBlock(block, layer, dial, options.reads)
    return Controller(model, dial, blocks, head_path, options)


def attach(controller: Controller, *, given: nn.Module | None = None) -> None:
    """Install prepared gates. `given` is the module that the user passed, which may hold the one that takes them."""
    model = controller.model
    if getattr(getattr(model, "config", None), "use_weighted_layer_sum", False):
        warnings.warn(
            "use_weighted_layer_sum mixes in hidden states from below the first gate, which no ω can clean. "
            "Expect part of the domain to remain, or turn that option off.",
            stacklevel=3,
        )
    for block in controller.blocks:
        block.install()
    if controller.tap is not None:
        controller.tap.install()
    controller.encoder_hooks = [
        DenseForBackward(module, controller.dial)
        for module in model.modules()
        if isinstance(module, nn.TransformerEncoder) and getattr(module, "use_nested_tensor", False)
    ]
    if given is not None and (peft_model := _uncompiled(given)) is not model:
        vars(peft_model)["save_pretrained"] = partial(controller.save_beside, peft_model)
    vars(model)[CONTROLLER_ATTRIBUTE] = controller
    vars(model).update({name: getattr(controller, name) for name in _added_methods(model)})


def unwrap(model: Model) -> Model:
    """Remove the gates and the added methods, in place, and return the model."""
    controller = controller_of(model)
    if controller.tap is not None:
        controller.tap.remove()
    for block in controller.blocks:
        block.remove()
    for hook in controller.encoder_hooks:
        hook.handle.remove()
    for module in model.modules():
        if getattr(vars(module).get("save_pretrained"), "func", None) == controller.save_beside:
            del vars(module)["save_pretrained"]
    for name in (CONTROLLER_ATTRIBUTE, *_added_methods(controller.model)):
        vars(controller.model).pop(name, None)
    return model


def _added_methods(model: nn.Module) -> tuple[str, ...]:
    return (*_METHODS, "save_pretrained") if hasattr(type(model), "save_pretrained") else _METHODS
