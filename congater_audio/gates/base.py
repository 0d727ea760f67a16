"""What every kind of gate is."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..registry import Registry


class Gate(nn.Module):
    """`gate(x, omega)` acts on `x` for one domain, and is the identity at ω = 0.

    `omega` is a tensor that broadcasts against `x`, so `forward` must not branch on it. Only the
    state dict and `options` are stored. Weights stay in float32 when the model is cast, since
    bfloat16 would round a faint gate away.
    """

    kind: ClassVar[str]
    reads_source: ClassVar[bool] = False
    """Whether it is called as `gate(x, omega, source)`.

    The source is what its place held before any gate acted.
    """
    is_affine: ClassVar[bool] = False
    """Whether it is x ↦ A x + b at every ω, which `merge` can fold into a linear layer."""
    depths: tuple[int, ...] = ()
    """The model's depths that a gate at the embedding reads. The constructor sets them.

    Such a gate is called as `gate(x, omega, depths)`. The tensor `depths` is `[batch, depths,
    2 * width]`, with each depth's means and then its deviations. If `x` has frames, `depths` has
    further axes of size 1, so that `depths.flatten(-2)` broadcasts against `x`.
    """

    @classmethod
    def jointly(
        cls, gates: Sequence[Any], x: Tensor, omegas: Sequence[Tensor | None], reading: Tensor | None
    ) -> Tensor:
        """Apply neighbouring gates of this class that read the same depths: by default, one by one.

        A kind whose gates must know of each other overrides this. A gate whose dial is off has
        None for its ω, and at least one dial is on. `reading` is the pooled depths or the source,
        if the gates read either.
        """
        for gate, omega in zip(gates, omegas, strict=True):
            if omega is None:
                continue
            x = gate(x, omega) if reading is None else gate(x, omega, reading)
        return x

    def options(self) -> dict[str, Any]:
        """Return the constructor's arguments, as JSON values."""
        options = self.options_for(self.state_dict())
        if options is None:
            raise NotImplementedError
        return options

    @classmethod
    def options_for(cls, state: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """Return the options of the gate that has this state dict, if its shapes tell them."""
        return None

    def is_untrained(self) -> bool:
        """Say whether `options` alone would give as good a gate. Its weights are then not stored."""
        return False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def at_least_float32(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            if moved.is_floating_point() and moved.dtype.itemsize < 4:
                return tensor.to(moved.device, torch.float32)
            return moved

        return super()._apply(at_least_float32, recurse)


GATES = Registry[Gate]("kind of gate")


def side_by_side(omegas: Sequence[Tensor | None], x: Tensor) -> Tensor:
    """Join the ω of `jointly` along a last axis of gates, with 0 for the dials that are off.

    The other axes broadcast against those of `x`, whose device the result has.
    """
    off = torch.zeros((), device="cpu")
    values = [off if omega is None else omega for omega in omegas]
    if all(value.ndim == 0 and value.device == off.device for value in values):
        return torch.stack(values).to(widened(x))  # one transfer for all
    columns = torch.broadcast_tensors(*[torch.atleast_1d(value.to(widened(x))) for value in values])
    return torch.cat(columns, dim=-1)


def widened(tensor: Tensor) -> Tensor:
    """Return the tensor in at least float32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def exactly(x: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off on the device of `x`, for work that half precision would spoil."""
    if torch.is_autocast_enabled(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return nullcontext()
