"""Keeping what does not learn as it is: its weights, and its running statistics."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from ..hooks.discovery import find_head
from ..hooks.norms import frozen_norms
from ..hooks.weights import head_modules
from ..wrapper.controls import controller_of, is_wrapped


def let_learn(model_parameters: Iterable[nn.Parameter], learning: set[nn.Parameter]) -> None:
    """Spare autograd the gradients of all other weights, and all work below the first one that learns."""
    for weight in model_parameters:
        weight.requires_grad = weight in learning


@contextmanager
def learning_only(model: nn.Module, learning: set[nn.Parameter]) -> Iterator[None]:
    before = {weight for weight in model.parameters() if weight.requires_grad}
    controller = controller_of(model) if is_wrapped(model) else None
    core, head_path = (controller.model, controller.head_path) if controller else (model, find_head(model, None))
    head = nn.ModuleDict(head_modules(core, head_path))
    held = [norm for norm in frozen_norms(model, head, learning) if norm.training]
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
