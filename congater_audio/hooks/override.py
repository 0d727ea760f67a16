"""Replacing a module's `forward` on the instance.

Unlike a hook, this survives torch.compile. Unlike a wrapper module or a new class, it keeps the
model's state-dict keys and pickles.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn


class Override:
    """Stands in front of a module's `forward`, and of any replacement that was there before."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous: Callable[..., Any] | None = None
        self.active = True

    def install(self) -> None:
        """Make calls of the module go to `run`."""
        slot = _forward_slot(self.module)
        self.previous = vars(self.module).get(slot)
        forward = partial(_run, self)
        # transformers' Trainer and `generate` read the names of the arguments from the signature.
        vars(forward)["__wrapped__"] = self.previous or partial(type(self.module).forward, self.module)
        setattr(self.module, slot, forward)

    def remove(self) -> None:
        """Undo `install`. If something has since been put in front, only pass its calls on."""
        self.active = False
        slot = _forward_slot(self.module)
        forward = vars(self.module).get(slot)
        is_in_front = isinstance(forward, partial) and forward.func is _run and forward.args[0] is self
        if not is_in_front:
            return
        if self.previous is not None:
            setattr(self.module, slot, self.previous)
        elif slot == "forward":
            delattr(self.module, slot)
        else:
            setattr(self.module, slot, MethodType(type(self.module).forward, self.module))

    def original(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module as it would run without this override."""
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Answer a call of the module."""
        raise NotImplementedError


def _run(override: Override, /, *args: Any, **kwargs: Any) -> Any:
    if override.active:
        return override.run(*args, **kwargs)
    return override.original(*args, **kwargs)


def _forward_slot(module: nn.Module) -> str:
    """Go behind a hook of accelerate's, since removing that hook drops whatever is in front of it."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the first tensor among a call's arguments."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    return tensors[0]


def first_float_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Return a call's waveforms or features. The other tensors are masks, lengths and labels."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.is_floating_point():
            return value
    return None


def main_output(output: Any) -> Tensor:
    """Return the hidden states that a module gave, whether alone or first in a tuple."""
    return output if isinstance(output, Tensor) else output[0]
