"""What one pass over a loader gives: outputs at each setting, beside the clips' columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .batches import GROUP

Omega: TypeAlias = dict[str, float]
Augmentation: TypeAlias = Callable[[Tensor], Tensor]
Tap: TypeAlias = Literal[
    "embedding", "frames", "deviations", "blocks", "spectrum", "embedding_scatter", "frame_scatter"
]
"""
| Tap               | Reads                                                                                |
| embedding         | What enters the head                                                                 |
| frames            | The time average of the frames that leave the last gated block                       |
| deviations        | Their standard deviations over time                                                  |
| blocks            | Every block's time average, as "block 1" and so on                                   |
| spectrum          | The mean log spectrum of the wrapped model's input; NaN for a silent clip            |
| frame_scatter     | `[dim, dim]`, of the last gated block's frames about their clip's mean               |
| embedding_scatter | The same for the frames behind the embedding; absent if the head reads no frames     |
"""
LOGITS = "logits"
SCATTERS = ("embedding_scatter", "frame_scatter")


class Setting(NamedTuple):
    """Domains that `omega` does not name are off. `augment` changes the model's main input."""

    omega: Mapping[str, float]
    augment: Augmentation | None = None


@dataclass(frozen=True)
class Collected:
    """On the CPU, with the clips in one order. Each tap, and `logits`, has a tensor for each setting."""

    count: int
    taps: dict[str, list[Tensor]]
    columns: dict[str, Tensor]
    logits: list[Tensor] = field(default_factory=list)
    frequency_axis: int | None = None
    """Of the bands in the model's input, if the spectrum was tapped; None for waveforms."""

    @property
    def embeddings(self) -> list[Tensor]:
        return self.taps["embedding"]

    def blocks(self, setting: int = 0) -> Sequence[Tensor]:
        return [tensors[setting] for tap, tensors in self.taps.items() if tap.startswith("block ")]

    def groups(self) -> Tensor:
        """Without groups, and for a clip whose group is unknown, each clip stands alone."""
        given = self.columns.get(GROUP, torch.full((self.count,), -1))
        return torch.where(given >= 0, given, -1 - torch.arange(self.count))
