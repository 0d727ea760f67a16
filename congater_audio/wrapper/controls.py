"""A wrapped model's methods as typed functions.

They also reach a model that lies inside peft, DDP or any other container.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gates.checks import check_domains, check_known
from ..hooks.depths import end_part
from ..hooks.prefix import note_independent_pass
from .controller import Controller

CONTROLLER_ATTRIBUTE = "_congater"


def _controllers(model: nn.Module) -> list[Controller]:
    if CONTROLLER_ATTRIBUTE in vars(model):
        return [vars(model)[CONTROLLER_ATTRIBUTE]]
    controllers = []
    for child in model.children():
        controllers += _controllers(child)
    return controllers


def is_wrapped(model: nn.Module) -> bool:
    """Say whether the model, or a module inside it, has gates."""
    return bool(_controllers(model))


def has_one_controller(model: nn.Module) -> bool:
    """Say whether the model holds exactly one wrapped model."""
    return len(set(_controllers(model))) == 1


def controller_of(model: nn.Module) -> Controller:
    """Return the controller of the one wrapped model that `model` is or holds."""
    controllers = _controllers(model)
    if not controllers:
        raise InputError(f"This {type(model).__name__} has no gates. Call wrap_transformer or load_gates first.")
    if any(other is not controllers[0] for other in controllers):
        raise InputError(f"This {type(model).__name__} holds several wrapped models. Pass the one that you mean.")
    return controllers[0]


def set_omega(model: nn.Module, omega: Mapping[str, float] | None = None, /, **named: float) -> None:
    """Turn the dial, for every thread.

    Domains that are not named keep their value. A refused call changes nothing.
    """
    controller = controller_of(model)
    controller.dial.set(_checked_omega(controller, omega, named, per_sample=False))


def get_omega(model: nn.Module) -> dict[str, Any]:
    """Return each domain's present ω: a float, or the tensor given to an open `use_omega`."""
    return controller_of(model).dial.current().omega


def use_omega(
    model: nn.Module, omega: Mapping[str, float | Tensor] | None = None, /, **named: float | Tensor
) -> AbstractContextManager[None]:
    """Set ω inside a `with` block, for this thread or task only.

    A tensor gives each sample of the batch its own ω.
    """
    controller = controller_of(model)
    return controller.dial.use(_checked_omega(controller, omega, named, per_sample=True))


def gate_parameters(model: nn.Module, domain: str | None = None) -> list[nn.Parameter]:
    """Return the parameters of one domain's gates, or of all gates."""
    controller = controller_of(model)
    parameters: list[nn.Parameter] = []
    for name in chosen_domains(model, None if domain is None else [domain]):
        for gate in controller.gates(name):
            parameters += gate.parameters()
    return parameters


def domains_of(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the model's dials. A model without gates has none."""
    if not is_wrapped(model):
        return ()
    return controller_of(model).domains


def compensated_domains(model: nn.Module) -> list[str]:
    """Return the dials that only make up for recorders. Their domains need no values."""
    if not is_wrapped(model):
        return []
    purposes = controller_of(model).purposes
    return [domain for domain, purpose in purposes.items() if purpose.role != "erasing"]


def chosen_domains(model: nn.Module, domains: Sequence[str] | None) -> tuple[str, ...]:
    """Return `domains`, having made sure that the model has them. None stands for all of them."""
    known = controller_of(model).domains
    if domains is None:
        return known
    chosen = check_domains(domains)
    for domain in chosen:
        check_known(domain, known)
    return chosen


def _checked_omega(
    controller: Controller, omega: object, named: Mapping[str, object], *, per_sample: bool
) -> dict[str, Any]:
    if omega is not None and not isinstance(omega, Mapping):
        raise InputError(f"Name the domain, as in {controller.domains[0]}=0.9, or pass one mapping; got {omega!r}.")
    checked = controller.dial.check({**(omega or {}), **named}, per_sample=per_sample)
    if not controller.model.training:  # untrained gates are turned on in order to train them
        for domain, value in checked.items():
            _warn_if_untrained(controller, domain, value)
    return checked


def _warn_if_untrained(controller: Controller, domain: str, omega: float | Tensor) -> None:
    """Look at a domain's gates only the first time that its dial is turned on."""
    if domain in controller.needs_no_warning or not torch.as_tensor(omega).any():
        return
    controller.needs_no_warning.add(domain)
    if all(gate.is_untrained() for gate in controller.gates(domain)):
        warnings.warn(
            f"The gates for {domain!r} were never trained or loaded, so ω removes nothing. "
            "Call fit or load_gates first.",
            stacklevel=4,
        )


@contextmanager
def sub_batch(model: nn.Module, rows: Sequence[int] | Tensor) -> Iterator[None]:
    """Run some rows of a batch on their own.

    Each keeps its own ω, and their pooled depths go back to their places in the batch.
    """
    if not isinstance(rows, Tensor):
        rows = list(rows)
    if is_wrapped(model):
        dial = controller_of(model).dial
        omega_of_rows = {
            domain: value[rows]
            for domain, value in dial.current().omega.items()
            if isinstance(value, Tensor) and value.ndim
        }
        note_independent_pass()
        with dial.use(omega_of_rows):
            yield
    else:
        yield
    end_part(rows)
