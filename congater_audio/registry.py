"""Tables of the parts that can be swapped: kinds of gate, tasks and methods."""

from collections.abc import Callable
from typing import Generic, TypeVar

from .errors import InputError

Part = TypeVar("Part")
Registered = TypeVar("Registered", bound=type)


class Registry(dict[str, type[Part]], Generic[Part]):
    def __init__(self, noun: str) -> None:
        self.noun = noun

    def register(self, kind: str) -> Callable[[Registered], Registered]:
        """A class decorator, which also gives the class its `kind`."""

        def add(part: Registered) -> Registered:
            setattr(part, "kind", kind)  # noqa: B010
            self[kind] = part
            return part

        return add

    def __missing__(self, kind: str) -> type[Part]:
        raise InputError(f"Unknown {self.noun} {kind!r}. Choose among {', '.join(self)}, or register it first.")
