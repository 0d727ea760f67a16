"""Replacing a module's `forward` on the instance.

Unlike a hook this survives torch.compile, and unlike a wrapper module or a new class it keeps the state-dict keys
and pickles.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn


class Override:
    """Stands in front of a module's `forward`, and of any instance `forward` that was there, such as accelerate's."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous: Callable[..., Any] | None = None
        self.active = True

    def install(self) -> None:
        self.previous = vars(self.module).get("forward")
        self.module.forward = partial(_run, self)

    def remove(self) -> None:
        self.active = False  # another library may since have chained its own forward in front of ours
        if installed_override(self.module) is self:
            del self.module.forward
            if self.previous is not None:
                self.module.forward = self.previous

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def _run(override: Override, /, *args: Any, **kwargs: Any) -> Any:
    return override.run(*args, **kwargs) if override.active else override.original(*args, **kwargs)


def installed_override(module: nn.Module) -> Override | None:
    forward = vars(module).get("forward")
    return forward.args[0] if isinstance(forward, partial) and forward.func is _run else None


def first_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][0]  # noqa: RUF015
