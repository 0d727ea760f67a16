"""The ω values of one model: shared ones, those of a thread or task, and those of a pending backward pass."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from .activation import check_omega, strength_of
from .layer import check_known

_COMPILER_READS_CONTEXT = torch.__version__ >= "2.14"
_REMEMBERED_PASSES = 1024


@dataclass(frozen=True)
class Setting:
    """ω by domain, and log2(1 + ω) as a tensor, or None for a gate that is off.

    Compiled code specialises on None against tensor and reads the tensor's value at run time, so moving between
    non-zero values never recompiles. Settings are replaced, never changed, so a pending backward pass is safe.
    """

    omega: dict[str, float | Tensor]
    strengths: dict[str, Tensor | None]

    @classmethod
    def of(cls, omega: Mapping[str, float | Tensor]) -> "Setting":
        with torch.inference_mode(False):  # an inference tensor could not take part in later training
            return cls(dict(omega), {domain: _strength_tensor(value) for domain, value in omega.items()})

    def over(self, base: "Setting") -> "Setting":
        return Setting({**base.omega, **self.omega}, {**base.strengths, **self.strengths})


def _strength_tensor(omega: float | Tensor) -> Tensor | None:
    strength = strength_of(omega)
    if isinstance(strength, Tensor):
        return strength
    return torch.tensor(strength, dtype=torch.float32, device="cpu") if omega else None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.override: Setting | None = None


class Dial:
    """Holds ω for every gate of one model. Copies and pickles keep the shared values only."""

    def __init__(self, domains: tuple[str, ...]) -> None:
        self.__setstate__({"omega": dict.fromkeys(domains, 0.0)})

    def __getstate__(self) -> dict[str, Any]:
        return {"omega": self.shared.omega}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.domains = tuple(state["omega"])
        self.shared = Setting.of(state["omega"])
        self._override: ContextVar[Setting | None] = ContextVar("omega", default=None)
        self._thread = _ThreadState()  # mirrors the override for compilers that cannot read a ContextVar
        self._traced: dict[str, Tensor] | None = None
        self._passes: deque[tuple[int, dict[str, Tensor]]] = deque(maxlen=_REMEMBERED_PASSES)
        self._lock = threading.Lock()

    def check(self, omega: Mapping[str, object], *, per_sample: bool) -> dict[str, float | Tensor]:
        checked = {}
        for domain, value in omega.items():
            check_known(domain, self.domains)
            if isinstance(value, Tensor) and value.ndim > int(per_sample):
                raise InputError(
                    f"ω for {domain!r} has shape {tuple(value.shape)}. set_omega takes one number; "
                    "use_omega also takes a one-dimensional tensor with one value a sample."
                )
            if isinstance(value, Tensor) and value.ndim == 0 and not (per_sample and value.requires_grad):
                value = value.item()
            checked[domain] = check_omega(value, f"ω for {domain!r}")
        return checked

    def set(self, omega: Mapping[str, float | Tensor]) -> None:
        with self._lock:
            self.shared = Setting.of(omega).over(self.shared)

    @contextmanager
    def use(self, omega: Mapping[str, float | Tensor]) -> Iterator[None]:
        """Override ω in this thread or task. The values are taken unchecked, since a check would wait for the GPU."""
        outer = self._override.get()
        setting = Setting.of(omega) if outer is None else Setting.of(omega).over(outer)
        token = self._override.set(setting)
        self._thread.override = setting
        try:
            yield
        finally:
            self._override.reset(token)
            self._thread.override = outer

    @contextmanager
    def traced(self, omega: Mapping[str, Tensor]) -> Iterator[None]:
        """Run the gates from these tensors while the model is exported."""
        self._traced = {domain: torch.log2(1 + value) for domain, value in omega.items()}
        try:
            yield
        finally:
            self._traced = None

    def current(self) -> Setting:
        mirrored = not _COMPILER_READS_CONTEXT and torch.compiler.is_compiling()
        override = self._thread.override if mirrored else self._override.get()
        return self.shared if override is None else override.over(self.shared)

    def strengths(self) -> dict[str, Tensor]:
        """The strength of every gate that is on, for the block that is running now."""
        if self._traced is not None:
            return self._traced
        strengths = {domain: value for domain, value in self.current().strengths.items() if value is not None}
        return strengths if torch.compiler.is_compiling() else self._as_in_forward_pass(strengths)

    def _as_in_forward_pass(self, strengths: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give a block that gradient checkpointing recomputes the ω that it first ran with.

        By then ω may have been changed, a `use_omega` block may have ended, and on a GPU the backward pass runs
        in another thread. Autograd numbers its nodes in order, which tells the forward pass that a node is from.
        """
        node = torch._C._current_autograd_node()
        if node is not None:
            passes = reversed(tuple(self._passes))
            return next((then for start, then in passes if start <= node._sequence_nr()), strengths)
        # A reentrant checkpoint makes its node first, and then runs the block with both kinds of gradient off.
        reentrant = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if torch.is_grad_enabled() or reentrant:
            last = self._passes[-1][1] if self._passes else None
            if last is None or last.keys() != strengths.keys() or any(last[d] is not strengths[d] for d in last):
                self._passes.append((torch.autograd._get_sequence_nr() - reentrant, strengths))
        return strengths
