"""Methods that stand in for a gated model's own, so that transformers, peft and their trainers mind the gates."""

import importlib.util
import inspect
import warnings
from functools import partial
from typing import Any, ClassVar

import torch
from torch import nn

from ..errors import InputError
from ..files import StrPath, expanded
from ..hooks.norms import frozen_norms, has_statistics
from ..hooks.weights import head_modules
from .controls import CONTROLLER_ATTRIBUTE, controller_of, gate_parameters, has_one_controller
from .reading import restore_gates
from .saving import GATE_FILES, save_gates


def save_pretrained(owner: Any, save_directory: StrPath, *args: Any, **kwargs: Any) -> Any:
    """`owner`'s own `save_pretrained`, and the gates in files of their own, since `from_pretrained` drops them."""
    if not has_one_controller(owner):  # the model inside peft's has been unwrapped
        return type(owner).save_pretrained(owner, save_directory, *args, **kwargs)
    if kwargs.get("push_to_hub"):  # it uploads only the files that it wrote itself
        raise InputError(
            "save_pretrained(push_to_hub=True) would upload the model without its gates. "
            "Call model.push_to_hub(repo_id), or save to a folder and upload that."
        )
    # Trainer resumes by name, so it would pass over tensors stored under their older names, as AST's are.
    if "save_original_format" in inspect.signature(type(owner).save_pretrained).parameters:
        kwargs.setdefault("save_original_format", False)
    result = type(owner).save_pretrained(owner, str(expanded(save_directory)), *args, **kwargs)
    first_process = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    if kwargs.get("is_main_process", first_process):
        save_gates(owner, save_directory)
    warnings.warn(
        "from_pretrained will restore this model without its gates. They were saved in the same folder: "
        "restore them with load_gates(model, folder).",
        stacklevel=2,
    )
    return result


def load_adapter(owner: Any, model_id: StrPath, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """peft's own. Reloading an adapter that the model has, as `Trainer` does, also restores the gates saved with it."""
    reloading, folder = adapter_name in owner.peft_config, expanded(model_id)
    source = str(folder) if folder.is_dir() else model_id
    result = type(owner).load_adapter(owner, source, adapter_name, *args, **kwargs)
    if folder.name == adapter_name and not (folder / GATE_FILES[0]).is_file():  # peft's subfolder for a named adapter
        folder = folder.parent
    if reloading and has_one_controller(owner) and (folder / GATE_FILES[0]).is_file():
        restore_gates(owner, folder)
    return result


def train(model: nn.Module, mode: bool = True) -> nn.Module:
    """While gates learn, frozen BatchNorms stay in eval mode. Otherwise ω = 0 would drift from the bare model."""
    type(model).train(model, mode)
    if mode and any(weight.requires_grad for weight in gate_parameters(model)):
        head = nn.ModuleDict(head_modules(model, controller_of(model).head_path))
        for norm in frozen_norms(model, head, {weight for weight in model.parameters() if weight.requires_grad}):
            norm.eval()
    return model


def _is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model") and hasattr(type(module), "load_adapter")


def override_methods(owner: nn.Module) -> None:
    needed: dict[Any, bool] = {
        save_pretrained: hasattr(type(owner), "save_pretrained"),
        load_adapter: _is_peft_model(owner),
        train: CONTROLLER_ATTRIBUTE in vars(owner) and any(map(has_statistics, owner.modules())),
    }
    vars(owner).update({method.__name__: partial(method, owner) for method in needed if needed[method]})


def restore_own_methods(owner: nn.Module) -> None:
    for method in (save_pretrained, load_adapter, train):
        if getattr(vars(owner).get(method.__name__), "func", None) is method:
            del vars(owner)[method.__name__]


class PeftWatch:
    """Notices `get_peft_model(gated_model)`, whose result would save and resume without the gates.

    A module is not told when it is put inside another, and peft calls nothing on it with the new parent or the folder.
    Only torch's hook on all modules sees it happen. That is registered once a gated model exists, if peft is installed.
    """

    handle: ClassVar[Any] = None

    def __init__(self) -> None:
        if PeftWatch.handle is None and importlib.util.find_spec("peft"):
            PeftWatch.handle = nn.modules.module.register_module_module_registration_hook(_notice_peft)

    def __reduce__(self) -> tuple[Any, ...]:
        return PeftWatch, ()  # also in a process that only unpickles the model


def _notice_peft(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if child is not None and _is_peft_model(parent) and has_one_controller(child):
        override_methods(parent)
