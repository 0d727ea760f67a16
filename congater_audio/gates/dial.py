"""The ω values of one model.

There are three sources of ω: the values that all threads share, the overrides of one thread or
asyncio task, and the values of a forward pass whose backward pass is still to come.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .base import widened
from .checks import check_known, check_omega

_COMPILER_READS_CONTEXT = torch.__version__ >= "2.14"
# Changes of ω that one thread remembers. That is far more than precede any one backward pass.
_REMEMBERED_PASSES = 1024


@dataclass
class _Knob:
    """One domain's ω, both as it was given and as a tensor. The tensor is None when the dial is off.

    Compiled code only tells None from a tensor, and reads the tensor's value as it runs. So moving
    between values above 0 never recompiles. The tensor is replaced and never changed in place,
    which keeps a pending backward pass safe.
    """

    omega: float | Tensor
    tensor: Tensor | None

    @classmethod
    def at(cls, omega: float | Tensor) -> "_Knob":
        with torch.inference_mode(False):  # an inference tensor could not take part in later training
            if isinstance(omega, Tensor):
                return cls(omega, widened(omega).clone())
            if omega == 0:
                return cls(omega, None)
            return cls(omega, torch.tensor(omega, dtype=torch.float32, device="cpu"))


@dataclass(frozen=True)
class Knobs:
    """A knob for every domain.

    An override keeps the shared knobs of the domains that it does not name. Shared values and
    overrides thus look alike to the compiler, and one graph serves both.
    """

    by_domain: dict[str, _Knob]

    @property
    def omega(self) -> dict[str, float | Tensor]:
        """Each domain's ω, as it was given."""
        return {domain: knob.omega for domain, knob in self.by_domain.items()}

    def turned(self, omega: Mapping[str, float | Tensor]) -> "Knobs":
        """Return these knobs with new ones for the domains in `omega`."""
        new_knobs = {domain: _Knob.at(value) for domain, value in omega.items()}
        return Knobs(self.by_domain | new_knobs)


class _ForwardPass(NamedTuple):
    """The ω under which a thread made its autograd nodes, from the node `first_node` on."""

    first_node: int
    omega: dict[str, Tensor]


class _ThreadState(threading.local):
    def __init__(self, shared: Knobs) -> None:
        self.knobs = shared  # mirrors the ContextVar, for compilers that cannot read one
        self.passes: deque[_ForwardPass] = deque(maxlen=_REMEMBERED_PASSES)


class Dial:
    """Holds ω for every gate of one model. Copies and pickles keep only the shared values."""

    def __init__(self, domains: tuple[str, ...]) -> None:
        self.__setstate__({"omega": dict.fromkeys(domains, 0.0)})

    def __getstate__(self) -> dict[str, Any]:
        return {"omega": self.shared.omega}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.shared = Knobs({}).turned(state["omega"])
        self._in_context = ContextVar("omega", default=self.shared)
        self._thread = _ThreadState(self.shared)
        self._overrides_in_tasks = 0
        self._compiler_uses_mirror = not _COMPILER_READS_CONTEXT
        self._latest_passes = self._thread.passes
        self._traced: dict[str, Tensor] | None = None
        self._lock = threading.Lock()

    @property
    def domains(self) -> tuple[str, ...]:
        """The domains' names, in the order of their adding."""
        return tuple(self.shared.by_domain)

    def add(self, domain: str) -> None:
        """Add a domain at ω = 0, unless it is there already."""
        self.shared.by_domain.setdefault(domain, _Knob.at(0.0))

    def check(self, omega: Mapping[str, object], *, per_sample: bool) -> dict[str, float | Tensor]:
        """Return `omega` ready for `set`, or for `use` if `per_sample`. Refuse a bad value."""
        most_axes = 1 if per_sample else 0
        checked = {}
        for domain, value in omega.items():
            check_known(domain, self.domains)
            if isinstance(value, Tensor):
                if value.ndim > most_axes:
                    raise InputError(
                        f"ω for {domain!r} has shape {tuple(value.shape)}. set_omega takes one number; "
                        "use_omega also takes a one-dimensional tensor with one value a sample."
                    )
                needs_gradient = per_sample and value.requires_grad
                if value.ndim == 0 and not needs_gradient:
                    value = value.item()
            checked[domain] = check_omega(value, f"ω for {domain!r}")
        return checked

    def set(self, omega: Mapping[str, float | Tensor]) -> None:
        """Change the shared values."""
        with self._lock:
            for domain, value in omega.items():
                # Open overrides hold the shared knob itself, so it is updated and not replaced.
                knob = self.shared.by_domain[domain]
                vars(knob).update(vars(_Knob.at(value)))

    @contextmanager
    def use(self, omega: Mapping[str, float | Tensor]) -> Iterator[None]:
        """Override ω in this thread or task.

        The values are not checked here, since a check would wait for the GPU.
        """
        knobs = self._in_context.get().turned(omega)
        token = self._in_context.set(knobs)
        mirroring = self._mirror_suspended() if _in_event_loop() else self._mirrored(knobs)
        try:
            with mirroring:
                yield
        finally:
            self._in_context.reset(token)

    @contextmanager
    def _mirrored(self, knobs: Knobs) -> Iterator[None]:
        outer_knobs = self._thread.knobs
        self._thread.knobs = knobs
        try:
            yield
        finally:
            self._thread.knobs = outer_knobs

    @contextmanager
    def _mirror_suspended(self) -> Iterator[None]:
        """Make an older compiler break its graph, since the mirror could show another task's ω."""
        self._count_override_in_task(1)
        try:
            yield
        finally:
            self._count_override_in_task(-1)

    def _count_override_in_task(self, step: int) -> None:
        with self._lock:
            self._overrides_in_tasks += step
            self._compiler_uses_mirror = not _COMPILER_READS_CONTEXT and not self._overrides_in_tasks

    @contextmanager
    def traced(self, omega: Mapping[str, Tensor]) -> Iterator[None]:
        """Run the gates from these tensors while the model is exported."""
        self._traced = dict(omega)
        try:
            yield
        finally:
            self._traced = None

    def current(self) -> Knobs:
        """Return the knobs that apply in this thread or task."""
        if torch.compiler.is_compiling() and self._compiler_uses_mirror:
            return self._thread.knobs
        return self._in_context.get()

    def turned_on(self) -> dict[str, Tensor]:
        """Return the ω of every domain that is on, for the module that is running now."""
        if self._traced is not None:
            return self._traced
        omega = {}
        for domain, knob in self.current().by_domain.items():
            tensor = knob.tensor  # read once, since another thread may turn the knob off
            if tensor is not None:
                omega[domain] = tensor
        if torch.compiler.is_compiling():
            return omega
        node = torch._C._current_autograd_node()
        if node is not None:
            return self._omega_of_forward_pass(node._sequence_nr(), omega)
        self._remember_forward_pass(omega)
        return omega

    def fixed(self) -> dict[str, Tensor]:
        """Return `turned_on` for merging into weights or a file, which takes one ω for all clips."""
        omega = self.turned_on()
        if any(value.ndim for value in omega.values()):
            raise InputError("Merging takes one ω for all clips. Set it with set_omega.")
        return omega

    def _remember_forward_pass(self, omega: dict[str, Tensor]) -> None:
        """Note from which autograd node on this ω applies, if a backward pass may follow."""
        # A reentrant checkpoint makes its node first, and then runs the block with both
        # kinds of gradient off.
        in_reentrant_checkpoint = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if not torch.is_grad_enabled() and not in_reentrant_checkpoint:
            return
        passes = self._thread.passes
        self._latest_passes = passes
        if passes and _same_tensors(passes[-1].omega, omega):
            return
        first_node = torch.autograd._get_sequence_nr()
        if in_reentrant_checkpoint:
            first_node -= 1
        passes.append(_ForwardPass(first_node, omega))

    def _omega_of_forward_pass(self, node: int, present: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the ω with which a block first ran, when gradient checkpointing runs it again.

        By then ω may have changed, or a `use_omega` block may have ended. Autograd numbers each
        thread's nodes in order, which tells the pass that a node is from. On a GPU the backward
        pass has a thread of its own, which uses the passes of the latest thread to train.
        """
        passes = tuple(self._thread.passes or self._latest_passes)
        for forward_pass in reversed(passes):
            if forward_pass.first_node <= node:
                return forward_pass.omega
        return present


def _same_tensors(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[domain] is second[domain] for domain in first)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
