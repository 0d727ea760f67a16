"""Running clips of nearly equal length together, in a model that can mask padding."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Padded lengths between one power of two and the next. With four, padding adds at most a quarter.
_SIZES_AN_OCTAVE = 4


class FeatureGroup(NamedTuple):
    """Some rows of a batch, in ascending order, and the backbone's arguments for them."""

    rows: list[int]
    features: Tensor
    options: dict[str, Tensor]


def feature_groups(features: Sequence[Tensor], max_padded_frames: int) -> list[FeatureGroup]:
    """Group the clips' features by their shape after padding.

    If `max_padded_frames` is 0, nothing is padded. Otherwise the features' last axis is time.
    """
    shapes = {clip.shape for clip in features}
    if len(shapes) == 1:
        max_padded_frames = 0

    rows_by_shape = defaultdict(list)
    for row, clip in enumerate(features):
        size = _padded_size(clip.shape[-1], max_padded_frames)
        rows_by_shape[*clip.shape[:-1], size].append(row)

    groups = []
    for (*_, size), rows in rows_by_shape.items():
        clips = [features[row] for row in rows]
        padded = torch.stack([F.pad(clip, (0, size - clip.shape[-1])) for clip in clips])
        options = {}
        if max_padded_frames:
            lengths = torch.tensor([clip.shape[-1] for clip in clips])
            options["real_frames"] = lengths.to(padded.device, non_blocking=padded.is_cuda)
        groups.append(FeatureGroup(rows, padded, options))
    return groups


def _padded_size(frames: int, max_padded_frames: int) -> int:
    """The size follows from the clip alone, so that a clip enters the blocks alike in every batch."""
    power_of_two = 2 ** (frames.bit_length() - 1)
    step = max(1, power_of_two // _SIZES_AN_OCTAVE)
    rounded_up = math.ceil(frames / step) * step
    return max(frames, min(rounded_up, max_padded_frames))


def attention_bias(real: Tensor, like: Tensor) -> Tensor:
    """Turn a mask of real tokens into a bias for the attention scores, `[batch, 1, 1, keys]`.

    This is the one form of mask that eager and fused attention both take.
    """
    bias = like.new_zeros(real.shape).masked_fill(~real, -torch.inf)
    return bias[:, None, None]
