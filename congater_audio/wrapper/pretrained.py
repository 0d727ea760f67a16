"""Taking the gates along when transformers and peft save a model, and when peft reloads an adapter."""

import inspect
import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..files import StrPath, expanded
from .controls import has_one_controller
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


def _is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model") and hasattr(type(module), "load_adapter")


def take_gates_along(owner: nn.Module) -> None:
    if hasattr(type(owner), "save_pretrained"):
        vars(owner)["save_pretrained"] = partial(save_pretrained, owner)
    if _is_peft_model(owner):
        vars(owner)["load_adapter"] = partial(load_adapter, owner)


def restore_own_methods(owner: nn.Module) -> None:
    for method in (save_pretrained, load_adapter):
        if getattr(vars(owner).get(method.__name__), "func", None) is method:
            del vars(owner)[method.__name__]


def _notice_peft(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if child is not None and _is_peft_model(parent) and has_one_controller(child):
        take_gates_along(parent)


# A module is not told when it is put inside another, so only this hook sees peft being applied to a gated model.
nn.modules.module.register_module_module_registration_hook(_notice_peft)
