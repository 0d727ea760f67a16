"""The ω values of one model: shared ones, those of a thread or task, and those of a pending backward pass."""

import asyncio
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
from .base import widened
from .checks import check_known, check_omega

_COMPILER_READS_CONTEXT = torch.__version__ >= "2.14"
_REMEMBERED_PASSES = 1024


@dataclass
class _Knob:
    """One domain's ω as it was given, and as a tensor, which is None for gates that are off.

    Compiled code specialises on None against tensor and reads the tensor's value at run time, so moving between
    non-zero values never recompiles. The tensor is replaced, never changed, so a pending backward pass is safe.
    """

    omega: float | Tensor
    tensor: Tensor | None

    @classmethod
    def at(cls, omega: float | Tensor) -> "_Knob":
        with torch.inference_mode(False):  # an inference tensor could not take part in later training
            if isinstance(omega, Tensor):
                return cls(omega, widened(omega).clone())
            return cls(omega, torch.tensor(omega, dtype=torch.float32, device="cpu") if omega else None)


@dataclass(frozen=True)
class Setting:
    """A knob for every domain. An override keeps the shared knobs of the domains that it does not name.

    Shared values and overrides thus look alike to the compiler, and one graph serves both.
    """

    knobs: dict[str, _Knob]

    @property
    def omega(self) -> dict[str, float | Tensor]:
        return {domain: knob.omega for domain, knob in self.knobs.items()}

    def turned(self, omega: Mapping[str, float | Tensor]) -> "Setting":
        return Setting(self.knobs | {domain: _Knob.at(value) for domain, value in omega.items()})


class _ThreadState(threading.local):
    def __init__(self, shared: Setting) -> None:
        self.setting = shared  # mirrors the ContextVar for compilers that cannot read one
        self.passes: deque[tuple[int, dict[str, Tensor]]] = deque(maxlen=_REMEMBERED_PASSES)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Dial:
    """Holds ω for every gate of one model. Copies and pickles keep the shared values only."""

    def __init__(self, domains: tuple[str, ...]) -> None:
        self.__setstate__({"omega": dict.fromkeys(domains, 0.0)})

    def __getstate__(self) -> dict[str, Any]:
        return {"omega": self.shared.omega}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.shared = Setting({}).turned(state["omega"])
        self._setting = ContextVar("omega", default=self.shared)
        self._thread = _ThreadState(self.shared)
        self._overrides_in_tasks = 0
        self._mirror_serves = not _COMPILER_READS_CONTEXT
        self._latest_passes = self._thread.passes
        self._traced: dict[str, Tensor] | None = None
        self._lock = threading.Lock()

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(self.shared.knobs)

    def add(self, domain: str) -> None:
        self.shared.knobs.setdefault(domain, _Knob.at(0.0))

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
            for domain, value in omega.items():
                vars(self.shared.knobs[domain]).update(vars(_Knob.at(value)))

    @contextmanager
    def use(self, omega: Mapping[str, float | Tensor]) -> Iterator[None]:
        """Override ω in this thread or task. The values are taken unchecked, since a check would wait for the GPU."""
        setting = self._setting.get().turned(omega)
        token = self._setting.set(setting)
        try:
            with self._mirror_suspended() if _in_event_loop() else self._mirrored(setting):
                yield
        finally:
            self._setting.reset(token)

    @contextmanager
    def _mirrored(self, setting: Setting) -> Iterator[None]:
        outer, self._thread.setting = self._thread.setting, setting
        try:
            yield
        finally:
            self._thread.setting = outer

    @contextmanager
    def _mirror_suspended(self) -> Iterator[None]:
        """Tasks share a thread, so an older compiler has to break its graph rather than read another task's ω."""

        def count(change: int) -> None:
            with self._lock:
                self._overrides_in_tasks += change
                self._mirror_serves = not (_COMPILER_READS_CONTEXT or self._overrides_in_tasks)

        count(1)
        try:
            yield
        finally:
            count(-1)

    @contextmanager
    def traced(self, omega: Mapping[str, Tensor]) -> Iterator[None]:
        """Run the gates from these tensors while the model is exported."""
        self._traced = dict(omega)
        try:
            yield
        finally:
            self._traced = None

    def current(self) -> Setting:
        return self._thread.setting if torch.compiler.is_compiling() and self._mirror_serves else self._setting.get()

    def turned_on(self) -> dict[str, Tensor]:
        """The ω of every domain that is on, for the module that is running now."""
        if self._traced is not None:
            return self._traced
        every = {domain: knob.tensor for domain, knob in self.current().knobs.items()}
        on = {domain: tensor for domain, tensor in every.items() if tensor is not None}
        return on if torch.compiler.is_compiling() else self._as_in_forward_pass(on)

    def fixed(self) -> dict[str, Tensor]:
        """`turned_on`, for merging it into weights or a file."""
        if any(value.ndim for value in self.turned_on().values()):
            raise InputError("Merging takes one ω for all clips. Set it with set_omega.")
        return self.turned_on()

    def _as_in_forward_pass(self, on: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give a block that gradient checkpointing recomputes the ω that it first ran with.

        By then ω may have been changed, a `use_omega` block may have ended, and on a GPU the backward pass runs
        in another thread. Autograd numbers each thread's nodes in order, which tells the pass that a node is from.
        """
        node, passes = torch._C._current_autograd_node(), self._thread.passes
        if node is not None:
            newest_first = reversed(tuple(passes or self._latest_passes))
            return next((then for start, then in newest_first if start <= node._sequence_nr()), on)
        # A reentrant checkpoint makes its node first, and then runs the block with both kinds of gradient off.
        reentrant = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if torch.is_grad_enabled() or reentrant:
            self._latest_passes = passes
            last = passes[-1][1] if passes else None
            if last is None or last.keys() != on.keys() or any(last[d] is not on[d] for d in last):
                passes.append((torch.autograd._get_sequence_nr() - reentrant, on))
        return on
