"""A wrapped model's methods as typed functions. They also reach it inside peft, DDP or any other container."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from .controller import CONTROLLER_ATTRIBUTE, Controller
from .prefix import note_independent_pass
from .weights import backbone_state as backbone_state


def _controllers(model: nn.Module) -> list[Controller]:
    if CONTROLLER_ATTRIBUTE in vars(model):
        return [vars(model)[CONTROLLER_ATTRIBUTE]]
    return [controller for child in model.children() for controller in _controllers(child)]


def is_wrapped(model: nn.Module) -> bool:
    return bool(_controllers(model))


def controller_of(model: nn.Module) -> Controller:
    found = _controllers(model)
    if not found:
        raise InputError(f"This {type(model).__name__} has no gates. Call wrap_transformer or load_gates first.")
    if any(other is not found[0] for other in found):
        raise InputError(f"This {type(model).__name__} holds several wrapped models. Pass the one that you mean.")
    return found[0]


def set_omega(model: nn.Module, omega: Mapping[str, float] | None = None, /, **named: float) -> None:
    """Turn the dial, for every thread. Domains not named keep their value; a refused call changes nothing."""
    controller_of(model).set_omega(omega, **named)


def get_omega(model: nn.Module) -> dict[str, Any]:
    """The ω that applies here, by domain: a float, or the tensor given to an open `use_omega`."""
    return controller_of(model).get_omega()


def use_omega(
    model: nn.Module, omega: Mapping[str, float | Tensor] | None = None, /, **named: float | Tensor
) -> AbstractContextManager[None]:
    """Set ω inside a `with` block, for this thread or task only. A tensor gives each sample its own ω."""
    return controller_of(model).use_omega(omega, **named)


def gate_parameters(model: nn.Module, domain: str | None = None) -> list[nn.Parameter]:
    """The parameters of one domain's gates, or of all."""
    return controller_of(model).gate_parameters(domain)


@contextmanager
def sub_batch(model: nn.Module, indices: Sequence[int] | Tensor) -> Iterator[None]:
    """Run some samples of a batch on their own, each with its own per-sample ω."""
    if not is_wrapped(model):
        yield
        return
    dial = controller_of(model).dial
    note_independent_pass()
    rows = indices if isinstance(indices, Tensor) else list(indices)
    omega = dial.current().omega
    with dial.use({name: value[rows] for name, value in omega.items() if isinstance(value, Tensor) and value.ndim}):
        yield
