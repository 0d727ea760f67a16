"""The optimiser of the gates' matrices."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


def orthogonalised(matrices: Tensor) -> Tensor:
    """Roughly U Vᵀ for each U S Vᵀ in a stack: the same directions, all at about the same size."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(-2, -1), keepdim=True) + 1e-12)
    x = x.bfloat16() if x.is_cuda else x
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised (Jordan et al., 2024), at the size of an AdamW step of the same rate.

    A domain hides in directions of little variance, which AdamW is slow to reach. torch's own Muon is not used since
    it computes in bfloat16, which most CPUs emulate, and cannot skip a step on the device as fused optimisers do.
    """

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__([{"params": matrices, "peak_lr": lr}], {"lr": lr})
        self.found_inf = torch.zeros(())

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        skipped = self.found_inf > 0
        for shape in dict.fromkeys(weight.shape for weight in group["params"]):
            weights = [weight for weight in group["params"] if weight.shape == shape and weight.grad is not None]
            if not weights:
                continue
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["momentum"] = torch.zeros_like(weight)
            momenta = [self.state[weight]["momentum"] for weight in weights]
            gradients = torch.stack([weight.grad for weight in weights]).masked_fill_(skipped, 0)
            momentum = gradients.add(torch.stack(momenta), alpha=_MOMENTUM)
            update = orthogonalised(gradients.add(momentum, alpha=_MOMENTUM)).masked_fill_(skipped, 0)
            torch._foreach_copy_(momenta, momentum.unbind())
            torch._foreach_add_(weights, update.unbind(), alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)
