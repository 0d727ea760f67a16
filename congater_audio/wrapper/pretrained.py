"""Methods that stand in for a gated model's own, so that transformers, peft and their trainers mind the gates.

They are set on the instance, and each calls the class's method of the same name.
"""

import importlib.util
import inspect
import re
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from ..errors import InputError
from ..files import JSON_SIGNATURE, StrPath, expanded, has_signature
from ..hooks.weights import frozen_norms, has_statistics, head_modules
from .controls import CONTROLLER_ATTRIBUTE, controller_of, gate_parameters, has_one_controller
from .reading import restore_gates
from .saving import CONFIG_FILE, gate_files_in, write_gates
from .sharing import training_data_withheld
from .state_dict import without_statistics

# With hub_strategy="checkpoint", Trainer uploads every file of such a folder, whatever its name.
_TRAINER_CHECKPOINT = re.compile(r"checkpoint-\d+")


def save_pretrained(owner: Any, save_directory: StrPath, *args: Any, **kwargs: Any) -> Any:
    """Save the model as transformers or peft does, with its gates, ω and feature extractor beside it.

    `from_pretrained` and `pipeline` give the model without its gates. `load_gates(model, folder)` then restores them.

    The list of the clips that the model has met, and the statistics that `adapt` needs, get names that start with
    `_private-`. `Trainer` does not upload those, and its checkpoints get neither. Leave them out when you share the
    folder in another way.
    """
    own_method = type(owner).save_pretrained
    if not has_one_controller(owner):  # the model inside peft's has been unwrapped
        return own_method(owner, save_directory, *args, **kwargs)
    if kwargs.get("push_to_hub"):  # it uploads only the files that it wrote itself
        raise InputError(
            "save_pretrained(push_to_hub=True) would upload the model without its gates. "
            "Call model.push_to_hub(repo_id) instead."
        )
    # Trainer resumes by name, so it would pass over tensors stored under their older names, as AST's are.
    if "save_original_format" in inspect.signature(own_method).parameters:
        kwargs.setdefault("save_original_format", False)
    folder = expanded(save_directory)
    is_first_process = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
    writes_files = kwargs.get("is_main_process", is_first_process)
    if has_signature(folder / "run.json", JSON_SIGNATURE):
        raise InputError(f"{folder} holds a run, whose weights and gates this would replace. Name another folder.")
    if writes_files:
        gate_files_in(folder, with_public_split=False).check(folder)
    if kwargs.get("state_dict") is not None:
        kwargs["state_dict"] = without_statistics(kwargs["state_dict"])
    with training_data_withheld(owner):
        result = own_method(owner, str(folder), *args, **kwargs)
    if writes_files:
        is_checkpoint = _TRAINER_CHECKPOINT.fullmatch(folder.name)
        with training_data_withheld(owner) if is_checkpoint else nullcontext():
            write_gates(controller_of(owner), folder, head=None, private_names=True)
        _save_feature_extractor(controller_of(owner).model, folder)
    warnings.warn(
        "from_pretrained will restore this model without its gates, and so will pipeline. Both may list the gates as "
        "unexpected keys. Restore them with load_gates(model, folder), or load_gates(pipe.model, folder).",
        stacklevel=2,
    )
    return result


def _save_feature_extractor(model: nn.Module, folder: Path) -> None:
    """A pipeline needs one, and transformers does not save it with the model. Nothing is downloaded for this."""
    source = getattr(model, "name_or_path", "")
    if not source or (folder / "preprocessor_config.json").exists():
        return
    from transformers import AutoFeatureExtractor

    extractor = None
    with suppress(OSError, ValueError):  # the model's source has none, or is gone
        extractor = AutoFeatureExtractor.from_pretrained(source, local_files_only=True, trust_remote_code=False)
    if extractor is not None:
        extractor.save_pretrained(folder)


def push_to_hub(owner: Any, *args: Any, private: bool | None = None, **kwargs: Any) -> Any:
    """Push the model as transformers does, with its gates, but without its list of clips and its statistics.

    A new repository is private unless `private` is False.
    """
    with training_data_withheld(owner):
        return type(owner).push_to_hub(owner, *args, private=private is not False, **kwargs)


def load_adapter(owner: Any, model_id: StrPath, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Load an adapter as peft does. Reloading one that the model has, as `Trainer` does, also restores the gates."""
    is_reloading = adapter_name in owner.peft_config
    folder = expanded(model_id)
    source = str(folder) if folder.is_dir() else model_id
    result = type(owner).load_adapter(owner, source, adapter_name, *args, **kwargs)
    # peft puts a named adapter into a subfolder, while the gates lie above it.
    if folder.name == adapter_name and not (folder / CONFIG_FILE).is_file():
        folder = folder.parent
    if is_reloading and has_one_controller(owner) and (folder / CONFIG_FILE).is_file():
        restore_gates(owner, folder)
    return result


def train(model: nn.Module, mode: bool = True) -> nn.Module:
    """Set the training mode, but keep frozen BatchNorms in eval mode while gates learn.

    Their statistics would change otherwise, and ω = 0 would drift from the bare model.
    """
    type(model).train(model, mode)
    gates_learn = mode and any(weight.requires_grad for weight in gate_parameters(model))
    if gates_learn:
        head = nn.ModuleDict(head_modules(model, controller_of(model).head_path))
        learning = {weight for weight in model.parameters() if weight.requires_grad}
        for norm in frozen_norms(model, head, learning):
            norm.eval()
    return model


def override_methods(owner: nn.Module) -> None:
    """Give a gated model, or peft's model around one, those of the methods above that it needs."""
    methods: list[Callable[..., Any]] = []
    if hasattr(type(owner), "save_pretrained"):
        methods.append(save_pretrained)
    if hasattr(type(owner), "push_to_hub"):
        methods.append(push_to_hub)
    if _is_peft_model(owner):
        methods.append(load_adapter)
    if CONTROLLER_ATTRIBUTE in vars(owner) and any(map(has_statistics, owner.modules())):
        methods.append(train)
    for method in methods:
        vars(owner)[method.__name__] = partial(method, owner)


def restore_own_methods(owner: nn.Module) -> None:
    """Undo `override_methods`. A method that someone else has replaced since then stays."""
    for method in (save_pretrained, push_to_hub, load_adapter, train):
        override = vars(owner).get(method.__name__)
        if isinstance(override, partial) and override.func is method:
            del vars(owner)[method.__name__]


def _is_peft_model(module: nn.Module) -> bool:
    return hasattr(type(module), "get_base_model") and hasattr(type(module), "load_adapter")


class PeftWatch:
    """Notices `get_peft_model(gated_model)`, whose result would save and resume without the gates.

    A module is not told when it is put inside another, and peft calls nothing on it with the new parent or the folder.
    Only torch's hook on all modules sees it happen. Each gated model holds a `PeftWatch`, and the first one registers
    that hook if peft is installed.
    """

    handle: ClassVar[Any] = None

    def __init__(self) -> None:
        if PeftWatch.handle is None and importlib.util.find_spec("peft"):
            PeftWatch.handle = nn.modules.module.register_module_module_registration_hook(_notice_peft)

    def __reduce__(self) -> tuple[Any, ...]:
        return PeftWatch, ()  # so that the constructor also runs in a process that only unpickles the model


def _notice_peft(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    if child is not None and _is_peft_model(parent) and has_one_controller(child):
        override_methods(parent)
