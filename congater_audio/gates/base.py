"""What every kind of gate is."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..registry import Registry


class Gate(nn.Module):
    """`gate(x, omega)` removes one domain from `x`, and is the identity at ω = 0.

    `omega` is a tensor that broadcasts against `x`, so `forward` must not branch on it. The state dict and `options`
    are all that is stored. Weights stay in float32 when the model is cast, since bfloat16 rounds a faint gate away.
    """

    kind: ClassVar[str]
    reads_source: ClassVar[bool] = False
    """Whether `forward` takes a third argument: what its place offers all gates to read, before any has acted."""
    erases: ClassVar[bool] = True
    """False for a gate that only compensates. A sweep then expects no removal, and no values of its domain."""
    is_affine: ClassVar[bool] = False
    """Whether it is x ↦ A x + b at every ω, which `merge` can fold into a linear layer."""

    def options(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON values."""
        if (options := self.options_for(self.state_dict())) is None:
            raise NotImplementedError
        return options

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """The options of the gate that has this state dict, if its shapes tell them."""
        return None

    def is_untrained(self) -> bool:
        """Whether the constructor would give as good a gate from `options` alone. Its weights are then not stored."""
        return False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def never_narrow(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            narrow = moved.is_floating_point() and moved.dtype.itemsize < 4
            return tensor.to(moved.device, torch.float32) if narrow else moved

        return super()._apply(never_narrow, recurse)


GATES = Registry[Gate]("kind of gate")


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def exactly(x: Tensor) -> AbstractContextManager[Any]:
    """Outside autocast: a whitening matrix magnifies the rounding of half precision."""
    return torch.autocast(x.device.type, enabled=False) if torch.is_autocast_enabled(x.device.type) else nullcontext()
