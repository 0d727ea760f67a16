"""Running any model on a dict batch."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gating.controls import controller_of, is_wrapped
from ..gating.embedding import embed, logits_of

Batch: TypeAlias = Mapping[str, Any]
Loader: TypeAlias = Iterable[Batch]
Forward: TypeAlias = Callable[[Any, Batch], tuple[Tensor | None, Tensor]]
"""`forward(model, batch)` returns `(logits, embedding)`; the logits are None for a model without a head."""

GROUP = "group"
AUTO = "auto"
_USUAL_TARGETS = ("label", "labels", "target", "targets")


def first_batch(loader: Loader) -> Batch:
    if isinstance(loader, Iterator):
        raise InputError("The loader is an iterator, which can be read only once. Pass a DataLoader or a list.")
    batch = next(iter(loader), None)
    if batch is None:
        raise InputError("The loader gives no batches. Check its dataset, and drop_last.")
    if not isinstance(batch, Mapping):
        raise InputError(
            f"Batches must be dicts, not {type(batch).__name__}s. Have the dataset return the model's inputs, "
            'the target and each domain by name, as in {"input_values": x, "label": 3, "device": 0}.'
        )
    return batch


def has_head(model: nn.Module) -> bool:
    controller = controller_of(model)
    path = controller.head_path
    return path is not None and not isinstance(controller.model.get_submodule(path), nn.Identity)


def find_target(model: nn.Module, batch: Batch, target: str | None) -> str | None:
    """The key of the task's target, or None when there is no task."""
    if target is None:
        return None
    found = [key for key in (_USUAL_TARGETS if target == AUTO else [target]) if key in batch]
    if len(found) == 1:
        return found[0]
    if not found and target == AUTO and is_wrapped(model) and not has_head(model):
        return None
    raise InputError(
        f"Cannot tell the target among the batch's keys: {', '.join(batch)}. "
        "Name its key with target=, or pass target=None if there are no task labels."
    )


def to_device(batch: Batch, device: torch.device) -> dict[str, Any]:
    # Lengths steer Python code, which would have to wait for them on a GPU.
    return {
        key: value.to(device, non_blocking=device.type == "cuda")
        if isinstance(value, Tensor) and key != "lengths"
        else value
        for key, value in batch.items()
    }


def _parameters(model: nn.Module) -> list[str]:
    """The named arguments of `forward`, looking through wrappers that only pass theirs on."""
    for module in (model, *([controller_of(model).model] if is_wrapped(model) else [])):
        parameters = inspect.signature(type(module).forward).parameters.values()
        if names := [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]:
            return names
    return []


class Caller:
    """Gives `(logits, embedding)` for a batch, through the user's `forward` or by matching keys to arguments."""

    def __init__(self, model: nn.Module, batch: Batch, annotations: Collection[str | None], forward: Forward | None):
        self.model, self.forward = model, forward
        domains = controller_of(model).domains if is_wrapped(model) else ()
        taken = {*annotations, *domains, GROUP, *_USUAL_TARGETS}
        keys = [key for key, value in batch.items() if key not in taken and isinstance(value, Tensor)]
        parameters = _parameters(model)
        self.named = [name for name in parameters if name in keys]
        # The signal itself is the only float tensor among masks, lengths and labels.
        floats = [key for key in keys if batch[key].is_floating_point() and batch[key].ndim > 1]
        self.main_input = next((key for key in (*self.named, *floats) if key in floats), None)
        self.positional = [] if any(key in floats for key in self.named) else floats
        if forward is None:
            self._check(keys, parameters)

    def _check(self, keys: list[str], parameters: list[str]) -> None:
        name = type(self.model).__name__
        if type(self.model).forward is nn.Module.forward:
            raise InputError(f"{name} has no forward. Pass forward=lambda model, batch: (logits, embedding).")
        if len(self.positional) > 1 or not (self.positional or self.named):
            raise InputError(
                f"Cannot match the batch's inputs ({', '.join(keys) or 'none'}) to {name}'s arguments "
                f"({', '.join(parameters)}). Rename the keys, or pass forward=lambda model, batch: (logits, embedding)."
            )
        for key in keys:
            if key not in self.named and ("mask" in key or "length" in key):
                warnings.warn(
                    f"{name} takes no argument {key!r}, so padding is not masked. Rename the key or pass forward=.",
                    stacklevel=4,
                )

    def __call__(self, batch: Batch) -> tuple[Tensor | None, Tensor]:
        if self.forward is not None:
            result = self.forward(self.model, batch)
            if not (isinstance(result, tuple) and len(result) == 2 and getattr(result[1], "ndim", None) == 2):
                raise InputError("forward= must return (logits, embedding), with an embedding shaped [batch, dim].")
            logits, embedding = result
        else:
            arguments = (batch[key] for key in self.positional)
            output, embedding = embed(self.model, *arguments, **{key: batch[key] for key in self.named})
            logits = logits_of(output) if not is_wrapped(self.model) or has_head(self.model) else None
        return None if logits is None else logits.float(), embedding.float()


@contextmanager
def training_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Put the model in train or eval mode, and afterwards each of its modules back as it was."""
    before = {module: module.training for module in model.modules()}
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before.items():
            module.training = was_training
