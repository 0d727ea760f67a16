"""Matches: the clips most like a given clip among the *other* values of a domain.

What a clip shares with its matches is content, and what sets it apart from them is the domain, or noise. So they
stand in for recordings of the same sound on other devices, or of the same word by other speakers, and need no labels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...labels import UNKNOWN
from .sample import TASK

_MOST_MATCHES, _CLIPS_A_MATCH = 20, 64
# Beside a cosine, the same label outweighs any likeness. The same value of another domain only breaks near ties,
# since one speaker's clips seldom hold the same content.
_SAME_LABEL, _SAME_OTHER_VALUE = 2.0, 0.5
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class Matcher:
    """Finds matches among a sample's `points`, which are its embeddings after `(x - mean) @ space`."""

    domain: str
    mean: Tensor
    space: Tensor
    points: Tensor
    facts: Mapping[str, Tensor]
    conditional: bool
    """Whether having the same label comes before having another value."""

    def to(self, device: torch.device) -> "Matcher":
        moved = {name: getattr(self, name).to(device) for name in ("mean", "space", "points")}
        return replace(self, facts={name: fact.to(device) for name, fact in self.facts.items()}, **moved)

    def __call__(self, embeddings: Tensor, facts: Mapping[str, Tensor]) -> Tensor:
        """`[clips, matches]` rows of the sample."""
        points = F.normalize((embeddings.float() - self.mean) @ self.space, dim=1)
        parts = torch.arange(len(points), device=points.device).split(_ROWS_AT_ONCE)
        return torch.cat([self._nearest(points[rows], {k: v[rows] for k, v in facts.items()}) for rows in parts])

    def _nearest(self, points: Tensor, facts: Mapping[str, Tensor]) -> Tensor:
        decisive = 2 * _SAME_LABEL * len(facts)
        weights = dict.fromkeys(facts, _SAME_OTHER_VALUE) | {TASK: _SAME_LABEL, self.domain: -decisive}
        if self.conditional:
            weights[TASK] = 2 * decisive
        likeness = points @ self.points.T
        for name, fact in facts.items():
            likeness += weights[name] * _agreement(fact, self.facts[name])
        return likeness.topk(min(_MOST_MATCHES, 1 + len(self.points) // _CLIPS_A_MATCH)).indices


def _agreement(ours: Tensor, theirs: Tensor) -> Tensor:
    if ours.ndim == 1:
        return (ours[:, None] == theirs) & (theirs != UNKNOWN)
    centre = theirs.float().mean(0)
    return F.normalize(ours - centre, dim=1) @ F.normalize(theirs - centre, dim=1).T
