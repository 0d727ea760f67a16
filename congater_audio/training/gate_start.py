"""Where the robust objective starts gates that were never trained."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..gating.controls import controller_of
from .job import Job

_HALF_OPEN = 0.0
_CLOSED = (-4.0, -3.0, -2.0, -1.0)
_LARGEST_CHANGE = 0.1


@torch.no_grad()
def start_gates(job: Job, domains: Sequence[str]) -> None:
    """Fill in what `wrap_transformer` was left to choose.

    The paper's bias of 5 saturates the sigmoid, where a gate can only learn to lower features, and slowly. At 0 it
    moves either way. The last gate starts nearly closed if a normalisation behind it undoes that: there the sigmoid
    is an exponential, which can raise a feature as far as it can lower another.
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

    def embeddings(last_bias: float) -> Tensor:
        for domain in starting:
            for gate in controller.gates(domain):
                gate.bias.fill_(_HALF_OPEN)
            controller.gates(domain)[-1].bias.fill_(last_bias)
        with controller.dial.use({name: float(name in domains) for name in controller.domains}):
            return job.call(job.example)[1]

    half_open = embeddings(_HALF_OPEN)
    for bias in (*_CLOSED, _HALF_OPEN):
        if (embeddings(bias) - half_open).norm() <= _LARGEST_CHANGE * half_open.norm():
            break
