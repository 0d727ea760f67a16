"""Where the robust objective starts gates that were never trained."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, repeat

import torch
from torch import Tensor

from ...runtime.batches import Batch
from ...runtime.clips import Clips
from ...runtime.runner import Runner
from ...tasks.base import Task
from ...wrapper.controls import controller_of
from .narrowing import SHUT, narrow_last_gates, usual_open_channels

_OPEN = 2.0
_LAST_BUT_ONE = -1.5
_LAST_GATE = (-2.0, -1.0)
_LARGEST_CHANGE = 0.1


@torch.no_grad()
def start_gates(runner: Runner, task: Task, clips: Clips, batches: Iterable[Batch], open_channels: int | None) -> None:
    """Fill in what `wrap_transformer` was left to choose."""
    controller = controller_of(runner.model)
    fresh = [name for name in controller.domains if all(gate.is_untrained() for gate in controller.gates(name))]
    if controller.options.normalize is None and len(fresh) == len(controller.domains):
        controller.options = replace(controller.options, normalize=True)
        for block in controller.blocks:
            block.layer.normalize = True
    if not (starting := [domain for domain in clips.domains if domain in fresh]):
        return
    if controller.options.init_bias is None:
        can_narrow = _set_biases(runner, task.is_predicted, starting, clips.domains)
        if can_narrow and open_channels is None:
            open_channels = usual_open_channels(runner, task, clips)
    if open_channels is not None:
        narrow_last_gates(runner, task, clips, starting, batches, open_channels)


def _set_biases(runner: Runner, has_task: bool, starting: Sequence[str], on: Sequence[str]) -> bool:
    """Say whether the output can do without most of what passes the last gate.

    The paper's bias of 5 saturates the sigmoid, where a gate can only lower features, and learns slowly. Below 0 the
    sigmoid is close to an exponential, which can raise one feature as far as it lowers another. So the top gates
    start mostly closed, provided that a normalisation behind the last one restores the output's size.
    """
    controller = controller_of(runner.model)

    def outputs_from(top_biases: Sequence[float]) -> Tensor:
        for domain in starting:
            for gate, bias in zip(
                reversed(controller.scaling_gates(domain)), chain(reversed(top_biases), repeat(_OPEN)), strict=False
            ):
                gate.bias.fill_(bias)
        logits, embeddings = runner(runner.example, dict.fromkeys(on, 1.0))
        return logits if has_task and logits is not None else embeddings

    top = [_LAST_BUT_ONE] if has_task else []  # only the last gate can close without changing the embedding
    half_open, shut = outputs_from([*top, 0.0]), outputs_from([*top, SHUT])
    for last in _LAST_GATE:
        if (outputs_from([*top, last]) - half_open).norm() < _LARGEST_CHANGE * (half_open - shut).norm():
            return True
    outputs_from([])
    # Nothing reads a bare embedding's size, so there it is enough that the last gate sets it alone.
    return not has_task and bool(shut.norm() < _LARGEST_CHANGE * half_open.norm())
