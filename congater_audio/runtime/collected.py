"""What one pass over a loader gives: the outputs at each setting, beside the clips' columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .batches import GROUP

Omega: TypeAlias = dict[str, float]
Augmentation: TypeAlias = Callable[[Tensor], Tensor]
Tap: TypeAlias = Literal[
    "embedding", "depths", "frames", "deviations", "spectrum", "embedding_scatter", "frame_scatter"
]
"""
| Tap               | Reads                                                                          |
| embedding         | What enters the head                                                           |
| depths            | Every depth's mean and deviation over time; see `Collected.depths`             |
| frames            | The mean over time of the frames that leave the last gated block               |
| deviations        | Their standard deviations over time                                            |
| spectrum          | The mean log spectrum of the wrapped model's input; NaN for a silent clip      |
| frame_scatter     | `[dim, dim]`, of the last gated block's frames about their clip's mean         |
| embedding_scatter | The same for the frames behind the embedding; absent if the head reads none    |
"""
SCATTERS = ("embedding_scatter", "frame_scatter")
"""The taps that give one matrix for all clips. The others give a row for each clip."""


class Setting(NamedTuple):
    """One way to run the clips: at an ω, and perhaps as augmented copies."""

    omega: Mapping[str, float]
    """Domains that it does not name are off."""
    augment: Augmentation | None = None
    """It changes the model's main input."""


@dataclass(frozen=True)
class Collected:
    """What was read of `count` clips, on the CPU and in one order.

    Each tap has a tensor for each setting. So has `logits`, unless it is empty.
    """

    count: int
    taps: dict[str, list[Tensor]]
    columns: dict[str, Tensor]
    logits: list[Tensor] = field(default_factory=list)
    frequency_axis: int | None = None
    """The axis of the bands in the model's input, if the spectrum was tapped. None for waveforms."""

    @property
    def embeddings(self) -> list[Tensor]:
        """For each setting, what enters the head: `[clips, dim]`."""
        return self.taps["embedding"]

    @property
    def depths(self) -> list[Tensor]:
        """For each setting, `[clips, blocks + 1, 2 * width]`: each depth's means, then its deviations.

        Depth 0 is the first block's input, and depth i is the output of block i. Where blocks
        differ in width, zeros fill each half up to the widest. A model has no depths, and gives
        `[clips, 0, 0]`, unless its blocks run with one row a clip.
        """
        return self.taps["depths"]

    def groups(self) -> Tensor:
        """Return each clip's group. A clip whose group is unknown gets a negative one of its own."""
        alone = -1 - torch.arange(self.count, device="cpu")
        given = self.columns.get(GROUP, alone)
        return torch.where(given >= 0, given, alone)
