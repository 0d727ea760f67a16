"""Replacing a module's `forward` on the instance.

Unlike a hook this survives torch.compile, and unlike a wrapper module or a new class it keeps the state-dict keys
and pickles.
"""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import Tensor, nn


class Override:
    """Stands in front of a module's `forward`, and of any instance `forward` that was there."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous: Callable[..., Any] | None = None
        self.active = True

    def install(self) -> None:
        slot = forward_slot(self.module)
        self.previous = vars(self.module).get(slot)
        setattr(self.module, slot, partial(_run, self))

    def remove(self) -> None:
        self.active = False  # another library may since have chained its own forward in front of ours
        slot = forward_slot(self.module)
        forward = vars(self.module).get(slot)
        if isinstance(forward, partial) and forward.func is _run and forward.args[0] is self:
            if self.previous is None and slot == "forward":
                delattr(self.module, slot)
            else:
                setattr(self.module, slot, self.previous or MethodType(type(self.module).forward, self.module))

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def _run(override: Override, /, *args: Any, **kwargs: Any) -> Any:
    return override.run(*args, **kwargs) if override.active else override.original(*args, **kwargs)


def forward_slot(module: nn.Module) -> str:
    """Behind a hook of accelerate's, if there is one: taking that off drops whatever stands in front of it."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][0]  # noqa: RUF015
