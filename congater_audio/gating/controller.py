"""The plain object behind a wrapped model's methods. Being no module, it adds nothing to the state dict."""

import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..files import StrPath
from .attachment import DenseForBackward, GatedBlock, HeadTap, Reads
from .dial import Dial
from .discovery import Site
from .layer import Gate
from .weights import head_state

CONTROLLER_ATTRIBUTE = "_congater"


@dataclass(frozen=True)
class GateOptions:
    rank: int | None
    init_bias: float | None
    normalize: bool | None
    reads: Reads


class Controller:
    def __init__(
        self, model: nn.Module, dial: Dial, blocks: dict[Site, GatedBlock], head_path: str | None, options: GateOptions
    ) -> None:
        self.model, self.dial, self.head_path, self.options = model, dial, head_path, options
        self.sites, self.blocks = list(blocks), list(blocks.values())
        self.tap = None if head_path is None else HeadTap(model.get_submodule(head_path))
        self.head_when_wrapped = {name: value.clone() for name, value in head_state(model, head_path).items()}
        self.needs_no_warning: set[str] = set()
        self.encoder_hooks: list[DenseForBackward] = []

    @property
    def domains(self) -> tuple[str, ...]:
        return self.dial.domains

    def gates(self, domain: str) -> list[Gate]:
        return [block.layer.gate(domain) for block in self.blocks]

    def set_omega(self, omega: Mapping[str, float] | None = None, /, **named: float) -> None:
        self.dial.set(self._checked(omega, named, per_sample=False))

    def get_omega(self) -> dict[str, Any]:
        return dict(self.dial.current().omega)

    def use_omega(
        self, omega: Mapping[str, float | Tensor] | None = None, /, **named: float | Tensor
    ) -> AbstractContextManager[None]:
        return self.dial.use(self._checked(omega, named, per_sample=True))

    def gate_parameters(self, domain: str | None = None) -> list[nn.Parameter]:
        domains = self.domains if domain is None else [domain]
        return [parameter for name in domains for gate in self.gates(name) for parameter in gate.parameters()]

    def save_gates(self, folder: StrPath, *, head: bool | None = None) -> None:
        from .storage import save_gates  # storage wraps models, so it sits above this module

        save_gates(self.model, folder, head=head)

    def save_pretrained(self, save_directory: StrPath, *args: Any, **kwargs: Any) -> Any:
        # Trainer resumes by name, so it would pass over tensors stored under their older names, as AST's are.
        model_class: Any = type(self.model)
        if "save_original_format" in inspect.signature(model_class.save_pretrained).parameters:
            kwargs.setdefault("save_original_format", False)
        return self.save_beside(self.model, save_directory, *args, **kwargs)

    def save_beside(self, owner: Any, save_directory: StrPath, *args: Any, **kwargs: Any) -> Any:
        """`owner`'s own `save_pretrained`, and the gates in files of their own, since `from_pretrained` drops them."""
        if kwargs.get("push_to_hub"):  # it uploads only the files that it wrote itself
            raise InputError(
                "save_pretrained(push_to_hub=True) would upload the model without its gates. "
                "Call model.push_to_hub(repo_id), or save to a folder and upload that."
            )
        result = type(owner).save_pretrained(owner, save_directory, *args, **kwargs)
        first_process = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        if kwargs.get("is_main_process", first_process):
            self.save_gates(save_directory)
        warnings.warn(
            "from_pretrained will restore this model without its gates. They were saved in the same folder: "
            "restore them with load_gates(model, folder).",
            stacklevel=3,
        )
        return result

    def head_was_trained(self) -> bool:
        then, now = self.head_when_wrapped, head_state(self.model, self.head_path)
        return then.keys() != now.keys() or any(not torch.equal(then[name].to(now[name]), now[name]) for name in now)

    def _checked(self, omega: object, named: Mapping[str, object], *, per_sample: bool) -> dict[str, float | Tensor]:
        if omega is not None and not isinstance(omega, Mapping):
            raise InputError(f"Name the domain, as in {self.domains[0]}=0.9, or pass one mapping; got {omega!r}.")
        checked = self.dial.check({**(omega or {}), **named}, per_sample=per_sample)
        if not self.model.training:
            for domain in self._first_turned_up(checked):
                if all(gate.is_untrained() for gate in self.gates(domain)):
                    warnings.warn(
                        f"The gates for {domain!r} were never trained or loaded, so ω removes nothing. "
                        "Call fit or load_gates first.",
                        stacklevel=3,
                    )
        return checked

    def _first_turned_up(self, omega: Mapping[str, float | Tensor]) -> Iterator[str]:
        for domain, value in omega.items():
            if domain not in self.needs_no_warning and bool(torch.as_tensor(value).any()):
                self.needs_no_warning.add(domain)
                yield domain
