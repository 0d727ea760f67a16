"""Where the robust objective starts gates that were never trained."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, repeat

import torch
from torch import Tensor

from ..gating.controls import controller_of
from .job import Job

_OPEN = 2.0
_TOP_GATES = (0.0, 0.0, -1.5)
_LAST_GATE = (-2.0, -1.0)
_LARGEST_CHANGE = 0.1


@torch.no_grad()
def start_gates(job: Job, domains: Sequence[str], *, keep_embedding: bool) -> None:
    """Fill in what `wrap_transformer` was left to choose.

    The paper's bias of 5 saturates the sigmoid, where a gate can only lower features, and learns slowly. Below 0 the
    sigmoid is close to an exponential, which can raise one feature as far as it lowers another. So the top gates
    start mostly closed, provided that a normalisation behind the last one restores the embedding's size.
    """
    controller = controller_of(job.model)
    fresh = [name for name in controller.domains if all(gate.is_untrained() for gate in controller.gates(name))]
    if controller.options.normalize is None and len(fresh) == len(controller.domains):
        controller.options = replace(controller.options, normalize=True)
        for block in controller.blocks:
            block.layer.normalize = True
    starting = [domain for domain in domains if domain in fresh]
    if controller.options.init_bias is not None or not starting:
        return

    def embeddings_from(top_biases: Sequence[float]) -> Tensor:
        for domain in starting:
            for gate, bias in zip(
                reversed(controller.gates(domain)), chain(reversed(top_biases), repeat(_OPEN)), strict=False
            ):
                gate.bias.fill_(bias)
        with controller.dial.use({name: float(name in domains) for name in controller.domains}):
            return job.call(job.example)[1]

    top = () if keep_embedding else _TOP_GATES  # only the last gate can close without changing the embedding
    half_open = embeddings_from([*top, 0.0])
    for last in _LAST_GATE:
        if (embeddings_from([*top, last]) - half_open).norm() <= _LARGEST_CHANGE * half_open.norm():
            return
    embeddings_from([])
