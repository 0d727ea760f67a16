"""Tables of the parts that a user can add to: kinds of gate, tasks and methods."""

from collections.abc import Callable
from typing import Generic, TypeVar

from .errors import InputError

Part = TypeVar("Part")
Registered = TypeVar("Registered", bound=type)


class Registry(dict[str, type[Part]], Generic[Part]):
    """Classes by the name of their kind. An unknown name gets a message that calls the parts `noun`."""

    def __init__(self, noun: str) -> None:
        self.noun = noun

    def register(self, kind: str) -> Callable[[Registered], Registered]:
        """Return a decorator that lists a class under `kind`, and stores that name in its attribute `kind`."""

        def add(part_class: Registered) -> Registered:
            setattr(part_class, "kind", kind)  # noqa: B010
            self[kind] = part_class
            return part_class

        return add

    def __missing__(self, kind: str) -> type[Part]:
        raise InputError(f"Unknown {self.noun} {kind!r}. Choose among {', '.join(self)}, or register it first.")
