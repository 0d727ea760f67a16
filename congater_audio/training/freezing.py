"""Keeping what does not learn as it is: its weights, and its running statistics."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from ..hooks.discovery import find_head
from ..hooks.weights import head_modules
from ..wrapper.controls import controller_of, gate_parameters, is_wrapped


def let_learn(model_parameters: Iterable[nn.Parameter], learning: set[nn.Parameter]) -> None:
    """Spare autograd the gradients of all other weights, and all work below the first one that learns."""
    for weight in model_parameters:
        weight.requires_grad = weight in learning


@contextmanager
def learning_only(model: nn.Module, learning: set[nn.Parameter]) -> Iterator[None]:
    before = {weight for weight in model.parameters() if weight.requires_grad}
    held = [norm for norm in _frozen_norms(model, learning) if norm.training]
    model.zero_grad()
    let_learn(model.parameters(), learning)
    for norm in held:
        norm.eval()
    try:
        yield
    finally:
        for norm in held:
            norm.train()
        let_learn(model.parameters(), before)
        model.zero_grad()


def _frozen_norms(model: nn.Module, learning: set[nn.Parameter]) -> Iterator[nn.Module]:
    """Modules with running statistics whose weights do not learn. One without weights goes by the part around it."""
    core = controller_of(model).model if is_wrapped(model) else model
    head = nn.ModuleDict(
        head_modules(core, controller_of(model).head_path if is_wrapped(model) else find_head(core, None))
    )
    gates = set(gate_parameters(model)) if is_wrapped(model) else set()
    for path, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            apart = gates if module in head.modules() else gates | set(head.parameters())
            while not (weights := set(model.get_submodule(path).parameters()) - apart) and path:
                path = path.rpartition(".")[0]
            if weights.isdisjoint(learning):
                yield module
