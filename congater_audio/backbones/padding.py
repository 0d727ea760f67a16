"""Running clips of nearly equal length together, in a model that can mask padding."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_STEPS_AN_OCTAVE = 4


class FeatureGroup(NamedTuple):
    """Some rows of a batch, in ascending order, and the arguments of the backbone's one call for them."""

    rows: list[int]
    features: Tensor
    options: dict[str, Tensor]


def feature_groups(features: Sequence[Tensor], max_padded_frames: int) -> list[FeatureGroup]:
    """Each clip's features end in the axis of time, if `max_padded_frames` is not 0."""
    most = max_padded_frames if len({one.shape for one in features}) > 1 else 0
    rows_by_shape = defaultdict(list)
    for row, one in enumerate(features):
        rows_by_shape[*one.shape[:-1], _padded_size(one.shape[-1], most)].append(row)
    groups = []
    for (*_, size), rows in rows_by_shape.items():
        frames = torch.tensor([features[row].shape[-1] for row in rows])
        padded = torch.stack([F.pad(features[row], (0, size - features[row].shape[-1])) for row in rows])
        options = {"real_frames": frames.to(padded.device, non_blocking=padded.is_cuda)} if most else {}
        groups.append(FeatureGroup(rows, padded, options))
    return groups


def _padded_size(frames: int, most: int) -> int:
    """At most a quarter more. It follows from the clip alone, so a clip enters the blocks alike in every batch."""
    step = max(1, 2 ** (frames.bit_length() - 1) // _STEPS_AN_OCTAVE)
    return max(frames, min(-(-frames // step) * step, most))


def is_real(lengths: Tensor, size: int) -> Tensor:
    """`[batch, size]`"""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def attention_bias(real: Tensor, like: Tensor) -> Tensor:
    """`[batch, 1, 1, keys]`, to be added to the scores: the one form that eager and fused attention both take."""
    return like.new_zeros(real.shape).masked_fill(~real, -torch.inf)[:, None, None]
