"""Gates at the embedding that read the model's lower depths, and tell the head what those say."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import GATES, Gate, exactly, side_by_side, widened

# In units of `reach`. New recorders stay well inside the first, so no ordinary clip is faded.
_FULL_TRUST = 1.5
_NO_TRUST = 2.5
_TINY = 1e-12


@GATES.register("depth")
class DepthGate(Gate):
    """y = x + ω (s − x R) R⁺, where s are the task's scores as the pooled depths give them.

    The head's logits are x R plus a constant, so at ω = 1 they become s. Directions that the head
    does not read stay as they are. R is `read`, and R⁺ is `write`.

    Scores far beyond the `reach` of training's come from a clip unlike any there, such as a much
    longer one. The gate lets such a clip pass, and the head answers alone.

    Args:
        depths: The depths that it reads.
        features: The number of their pooled features, all together.
        width: The width of the embedding.
        labels: The number of logits.
    """

    mean: Tensor
    matrix: Tensor
    bias: Tensor
    reach: Tensor
    read: Tensor
    write: Tensor

    def __init__(self, depths: Sequence[int], features: int, width: int, labels: int) -> None:
        super().__init__()
        self.depths = tuple(depths)
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("matrix", torch.zeros(features, labels))
        self.register_buffer("bias", torch.zeros(labels))
        self.register_buffer("reach", torch.ones(()))
        self.register_buffer("read", torch.zeros(width, labels))
        self.register_buffer("write", torch.zeros(labels, width))

    def options(self) -> dict[str, Any]:
        width, labels = self.read.shape
        return {"depths": list(self.depths), "features": len(self.mean), "width": width, "labels": labels}

    def forward(self, x: Tensor, omega: Tensor, depths: Tensor) -> Tensor:
        with exactly(x):
            return x + omega * self.correction(x, self.centred(depths))

    def centred(self, depths: Tensor) -> Tensor:
        """Return the depths' features in one row a clip, less their mean in training."""
        return depths.flatten(-2).to(self.mean.dtype) - self.mean

    def correction(self, x: Tensor, features: Tensor) -> Tensor:
        """Return what the gate adds to `x` at ω = 1."""
        evidence = features @ self.matrix
        distance = evidence.square().sum(-1, keepdim=True).add(_TINY).sqrt() / self.reach.clamp(min=_TINY)
        trust = ((_NO_TRUST - distance) / (_NO_TRUST - _FULL_TRUST)).clamp(0, 1)
        return trust * (evidence + self.bias - widened(x) @ self.read) @ self.write


@GATES.register("recorder")
class RecorderGate(DepthGate):
    """A depth gate for one recorder, which acts on a clip as far as the clip seems to be from it.

    Its log-odds against the training's recorders are a linear term, `route[:, 0]`, plus the squares
    of `rank` further terms. One softmax shares each clip among the training and all such gates.
    """

    route: Tensor
    route_bias: Tensor

    def __init__(self, depths: Sequence[int], features: int, width: int, labels: int, rank: int) -> None:
        super().__init__(depths, features, width, labels)
        self.register_buffer("route", torch.zeros(features, 1 + rank))
        self.register_buffer("route_bias", torch.zeros(1 + rank))

    def options(self) -> dict[str, Any]:
        return super().options() | {"rank": len(self.route_bias) - 1}

    def forward(self, x: Tensor, omega: Tensor, depths: Tensor) -> Tensor:
        return self.jointly([self], x, [omega], depths)

    def on_depths(self, depths: Sequence[int]) -> Self:
        """Return a gate that does the same, but is given these depths, which include its own."""
        features_per_depth = len(self.mean) // len(self.depths)
        positions = [depths.index(depth) for depth in self.depths]
        state = self.state_dict()
        for name in ("mean", "matrix", "route"):
            by_depth = state[name].unflatten(0, (-1, features_per_depth))
            with_zeros = by_depth.new_zeros(len(depths), *by_depth.shape[1:])
            with_zeros[positions] = by_depth
            state[name] = with_zeros.flatten(0, 1)
        width, labels = self.read.shape
        gate = type(self)(depths, len(state["mean"]), width, labels, rank=len(self.route_bias) - 1)
        gate.load_state_dict(state)
        return gate

    def log_odds(self, features: Tensor) -> Tensor:
        """Return how much likelier the clips are on this recorder than on the training's."""
        terms = features @ self.route + self.route_bias
        return terms[..., 0] + terms[..., 1:].square().sum(-1)

    @classmethod
    def jointly(
        cls, gates: Sequence[Any], x: Tensor, omegas: Sequence[Tensor | None], reading: Tensor | None
    ) -> Tensor:
        """Add each gate's correction to a clip, times its ω and its share of that clip.

        A recorder whose dial is off still claims its clips, so that the other dials let them pass.
        """
        with exactly(x):
            log_odds = []
            corrections = []
            for gate in gates:
                features = gate.centred(reading)
                log_odds.append(gate.log_odds(features))
                corrections.append(gate.correction(x, features))
            strengths = recorder_shares(log_odds)[..., 1:] * side_by_side(omegas, x)
            return x + (torch.stack(corrections, dim=-2) * strengths[..., None]).sum(-2)


def recorder_shares(log_odds: Sequence[Tensor]) -> Tensor:
    """Turn the gates' log-odds into probabilities along a last axis. The training's comes first."""
    return F.pad(torch.stack(list(log_odds), dim=-1), (1, 0)).softmax(-1)
