"""Keeping what does not learn as it is: its weights, and its running statistics."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from ..hooks.discovery import find_head
from ..hooks.weights import frozen_norms, head_modules
from ..wrapper.controls import controller_of, is_wrapped


def let_learn(model_parameters: Iterable[nn.Parameter], learning: set[nn.Parameter]) -> None:
    """Ask for gradients of the weights in `learning` alone. Autograd then skips all work below the first of them."""
    for weight in model_parameters:
        weight.requires_grad = weight in learning


@contextmanager
def learning_only(model: nn.Module, learning: set[nn.Parameter]) -> Iterator[None]:
    """Inside the block, freeze all weights but those in `learning`, and the statistics of frozen BatchNorms."""
    trainable_before = {weight for weight in model.parameters() if weight.requires_grad}
    paused_norms = [norm for norm in frozen_norms(model, head_of(model), learning) if norm.training]
    model.zero_grad()
    let_learn(model.parameters(), learning)
    for norm in paused_norms:
        norm.eval()
    try:
        yield
    finally:
        for norm in paused_norms:
            norm.train()
        let_learn(model.parameters(), trainable_before)
        model.zero_grad()


def head_of(model: nn.Module) -> nn.Module:
    """Return the parts of a model's task head as one module, which is empty if there is no head."""
    if is_wrapped(model):
        controller = controller_of(model)
        return nn.ModuleDict(head_modules(controller.model, controller.head_path))
    return nn.ModuleDict(head_modules(model, find_head(model, None)))
