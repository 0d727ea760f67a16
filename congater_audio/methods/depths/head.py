"""A wrapped model's task head, seen as a linear map that a gate can write for."""

from dataclasses import dataclass
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from ...runtime.runner import Runner, training_mode
from ...solvers.readout import Readout
from ...tasks.classes import Classification
from ...tasks.numbers import Regression
from ...wrapper.controls import controller_of

# A head's slope is averaged over this many clips. A linear head has the same on all of them.
_CLIPS_FOR_SLOPE = 128
# Directions that the head reads this much more weakly than its strongest would need huge writes.
_WEAKEST_READ = 1e-3
# Half precision rounds logits by about 1%. Beyond this share, the model does more than call its head.
_LOGIT_TOLERANCE = 0.05


def head_logits(runner: Runner, embeddings: Tensor) -> Tensor:
    """Call the head alone, with every dial off. Embeddings and logits are on the CPU."""
    controller = controller_of(runner.model)
    head = controller.model.get_submodule(controller.head_path or "")
    weights = chain(head.parameters(), controller.model.parameters())  # a head may have none
    weight = next((weight for weight in weights if weight.is_floating_point()), runner.example_outputs.embedding)
    with controller.dial.use(dict.fromkeys(controller.domains, 0.0)), training_mode(head, False):
        return head(embeddings.to(weight.dtype).to(weight.device)).cpu().float()


@torch.no_grad()
def head_reads_embedding(runner: Runner) -> bool:
    """Say whether the model's logits are what its head alone makes of the embedding."""
    with training_mode(runner.model, False):
        logits, embeddings = runner(runner.example, {})  # anew, since training may have changed the weights
    if logits is None or logits.ndim != 2 or controller_of(runner.model).head_path is None:
        return False
    try:
        alone = head_logits(runner, embeddings.cpu())
    except (RuntimeError, TypeError, IndexError):  # it pools frames itself, or takes further arguments
        return False
    logits = logits.cpu().float()
    return alone.shape == logits.shape and bool((alone - logits).norm() <= _LOGIT_TOLERANCE * logits.norm())


@dataclass(frozen=True)
class LinearHead:
    """The head's logits are about `x @ read + offset`. Adding `change @ write` to x adds `change` to them."""

    read: Tensor
    offset: Tensor
    write: Tensor

    @classmethod
    def of(cls, runner: Runner, embeddings: Tensor, labels: Tensor) -> Self:
        """Linearise the head about these embeddings. `labels` are their rows of labels."""
        some_embeddings = embeddings[:: max(1, len(embeddings) // _CLIPS_FOR_SLOPE)]

        def mean_logits(shift: Tensor) -> Tensor:
            return head_logits(runner, some_embeddings + shift).mean(0)

        no_shift = torch.zeros_like(embeddings[0])
        read = torch.autograd.functional.jacobian(mean_logits, no_shift).T.double()
        with torch.no_grad():
            offset = mean_logits(no_shift) - some_embeddings.mean(0).double() @ read
        changeable = _changeable_logits(labels, are_classes=isinstance(runner.task, Classification))
        inverse = _inverse(read, are_numbers=isinstance(runner.task, Regression))
        return cls(read, offset, changeable @ inverse)

    def gate_state(self, readout: Readout) -> dict[str, Tensor]:
        """Return the tensors of a `DepthGate` that makes this head give the readout's scores."""
        return {
            "mean": readout.mean,
            "matrix": readout.matrix,
            "bias": readout.bias - self.offset,
            "reach": readout.reach,
            "read": self.read,
            "write": self.write,
        }

    def written(self, embeddings: Tensor, scores: Tensor) -> Tensor:
        """Return the embeddings as that gate would leave them, if the readout gave these scores."""
        change = scores - embeddings.double() @ self.read - self.offset
        return (embeddings + change @ self.write).float()


def _inverse(read: Tensor, *, are_numbers: bool) -> Tensor:
    """Return the pseudo-inverse of `read`. Each number has a unit of its own, so a small one is not weakly read."""
    if not are_numbers:
        return torch.linalg.pinv(read, rtol=_WEAKEST_READ)
    sizes = read.norm(dim=0)
    sizes = sizes.where(sizes > 0, 1.0)
    return torch.linalg.pinv(read / sizes, rtol=_WEAKEST_READ) / sizes[:, None]


def _changeable_logits(labels: Tensor, *, are_classes: bool) -> Tensor:
    """Return the projection onto the changes of logits that the clips can justify.

    A label that never varies in them keeps the head's own logit. The classes that do occur keep
    their mean logit, so that together they stand as before against those that do not.
    """
    varies = (labels != labels[0]).any(0).double()
    projection = varies.diag()
    if are_classes:
        return projection - varies.outer(varies) / varies.sum().clamp(min=1)
    return projection
