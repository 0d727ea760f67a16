"""Where block gates start if they were never trained."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat

import torch
from torch import Tensor

from ...runtime.runner import Runner
from ...wrapper.controls import controller_of

_OPEN, _SHUT = 2.0, -200.0
_LAST_BUT_ONE = -1.5
_LAST_GATE = (-2.0, -1.0)
_LARGEST_CHANGE = 0.1


@torch.no_grad()
def start_gates(runner: Runner, domains: Sequence[str]) -> None:
    """Fill in what `wrap_transformer` was left to choose."""
    controller = controller_of(runner.model)
    fresh = [name for name in controller.domains if all(one.is_untrained() for one in controller.scaling_gates(name))]
    if controller.options.normalize is None and len(fresh) == len(controller.domains):
        controller.options = replace(controller.options, normalize=True)
        for block in controller.blocks:
            block.layer.normalize = True
    if controller.options.init_bias is None and (starting := [domain for domain in domains if domain in fresh]):
        _set_biases(runner, starting, domains)


def _set_biases(runner: Runner, starting: Sequence[str], on: Sequence[str]) -> None:
    """The top gates start mostly closed, provided that a normalisation behind them restores the embedding's size.

    The paper's bias of 5 saturates the sigmoid, where a gate can only lower features, and learns slowly. Below 0 the
    sigmoid is close to an exponential, which can raise one feature as far as it lowers another.
    """

    def embeddings_from(*top_biases: float) -> Tensor:
        for domain in starting:
            gates = controller_of(runner.model).scaling_gates(domain)
            for gate, bias in zip(reversed(gates), chain(reversed(top_biases), repeat(_OPEN)), strict=False):
                gate.bias.fill_(bias)
        return runner(runner.example, dict.fromkeys(on, 1.0)).embedding

    half_open, shut = embeddings_from(_LAST_BUT_ONE, 0.0), embeddings_from(_LAST_BUT_ONE, _SHUT)
    for last in _LAST_GATE:
        if (embeddings_from(_LAST_BUT_ONE, last) - half_open).norm() < _LARGEST_CHANGE * (half_open - shut).norm():
            return
    embeddings_from()
