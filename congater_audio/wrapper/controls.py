"""A wrapped model's methods as typed functions. They also reach it inside peft, DDP or any other container."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gates.checks import check_domains, check_known
from ..hooks.prefix import note_independent_pass
from .controller import Controller

CONTROLLER_ATTRIBUTE = "_congater"


def _controllers(model: nn.Module) -> list[Controller]:
    if CONTROLLER_ATTRIBUTE in vars(model):
        return [vars(model)[CONTROLLER_ATTRIBUTE]]
    return [controller for child in model.children() for controller in _controllers(child)]


def is_wrapped(model: nn.Module) -> bool:
    return bool(_controllers(model))


def has_one_controller(model: nn.Module) -> bool:
    return len(set(_controllers(model))) == 1


def controller_of(model: nn.Module) -> Controller:
    found = _controllers(model)
    if not found:
        raise InputError(f"This {type(model).__name__} has no gates. Call wrap_transformer or load_gates first.")
    if any(other is not found[0] for other in found):
        raise InputError(f"This {type(model).__name__} holds several wrapped models. Pass the one that you mean.")
    return found[0]


def set_omega(model: nn.Module, omega: Mapping[str, float] | None = None, /, **named: float) -> None:
    """Turn the dial, for every thread. Domains not named keep their value; a refused call changes nothing."""
    controller_of(model).dial.set(_checked(model, omega, named, per_sample=False))


def get_omega(model: nn.Module) -> dict[str, Any]:
    """The ω that applies here, by domain: a float, or the tensor given to an open `use_omega`."""
    return dict(controller_of(model).dial.current().omega)


def use_omega(
    model: nn.Module, omega: Mapping[str, float | Tensor] | None = None, /, **named: float | Tensor
) -> AbstractContextManager[None]:
    """Set ω inside a `with` block, for this thread or task only. A tensor gives each sample its own ω."""
    return controller_of(model).dial.use(_checked(model, omega, named, per_sample=True))


def gate_parameters(model: nn.Module, domain: str | None = None) -> list[nn.Parameter]:
    """The parameters of one domain's gates, or of all."""
    domains = chosen_domains(model, None if domain is None else [domain])
    return [weight for name in domains for gate in controller_of(model).gates(name) for weight in gate.parameters()]


def domains_of(model: nn.Module) -> tuple[str, ...]:
    return controller_of(model).domains if is_wrapped(model) else ()


def compensated_domains(model: nn.Module) -> list[str]:
    """Those whose gates only make up for a recorder. They erase nothing, so their values need not be known."""
    gates = {domain: controller_of(model).gates(domain) for domain in domains_of(model)}
    return [domain for domain, own in gates.items() if own and not any(gate.erases for gate in own)]


def chosen_domains(model: nn.Module, domains: Sequence[str] | None) -> tuple[str, ...]:
    known = controller_of(model).domains
    chosen = known if domains is None else check_domains(domains)
    for domain in chosen:
        check_known(domain, known)
    return chosen


def _checked(model: nn.Module, omega: object, named: Mapping[str, object], *, per_sample: bool) -> dict[str, Any]:
    controller = controller_of(model)
    if omega is not None and not isinstance(omega, Mapping):
        raise InputError(f"Name the domain, as in {controller.domains[0]}=0.9, or pass one mapping; got {omega!r}.")
    checked = controller.dial.check({**(omega or {}), **named}, per_sample=per_sample)
    for domain, value in () if controller.model.training else checked.items():
        if domain not in controller.needs_no_warning and bool(torch.as_tensor(value).any()):
            controller.needs_no_warning.add(domain)
            if all(gate.is_untrained() for gate in controller.gates(domain)):
                warnings.warn(
                    f"The gates for {domain!r} were never trained or loaded, so ω removes nothing. "
                    "Call fit or load_gates first.",
                    stacklevel=3,
                )
    return checked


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
