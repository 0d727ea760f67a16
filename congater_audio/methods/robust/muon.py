"""The optimiser of the top gates' matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalised(matrix: Tensor) -> Tensor:
    """Roughly U Vᵀ for U S Vᵀ: the same directions, all at about the same size. A row of zeros stays one."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrix.dtype)


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised (Jordan et al., 2024), so that a step's singular values are about `lr`.

    A domain hides in directions of little variance, which AdamW is slow to reach. torch's own Muon is not used since
    it computes in bfloat16, which most CPUs emulate, and cannot skip a step on the device as fused optimisers do.
    """

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__([{"params": matrices, "peak_lr": lr}], {"lr": lr})
        self.found_inf = torch.zeros(())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:
                continue
            skipped = (self.found_inf > 0).to(weight.device)
            before = self.state[weight].get("momentum", torch.zeros_like(weight))
            momentum = weight.grad.add(before, alpha=_MOMENTUM)
            update = orthogonalised(weight.grad.add(momentum, alpha=_MOMENTUM))
            self.state[weight]["momentum"] = torch.where(skipped, before, momentum)
            weight.sub_(update.masked_fill(skipped, 0), alpha=group["lr"])
