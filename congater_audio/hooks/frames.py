"""Telling a clip's real frames from its padding, and averaging over them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..gates.base import widened

AST = "audio-spectrogram-transformer"

# For each usual name of a mask: whether True marks a real frame, as opposed to padding.
_MARKS_REAL_FRAMES = {
    "attention_mask": True,
    "src_key_padding_mask": False,
    "key_padding_mask": False,
    "padding_mask": False,
}
# The square root has no finite gradient at 0, which is the variance of a single frame.
_LEAST_VARIANCE = 1e-12


@dataclass(frozen=True)
class Frames:
    """A batch of hidden states, and which of them are not padding."""

    states: Tensor
    """`[batch, frames, width]`"""
    real: Tensor | None = None
    """`[batch, frames]`, False for padding. None means that all frames are real."""

    @classmethod
    def of_nested(cls, states: Tensor) -> "Frames":
        """Unpack the nested tensor that nn.TransformerEncoder makes of a padded batch."""
        real = torch.ones_like(states).to_padded_tensor(0.0)[..., 0] > 0
        return cls(states.to_padded_tensor(0.0), real)

    def mean(self) -> Tensor:
        """Return each clip's mean over its real frames, `[batch, width]`."""
        if self.real is None:
            return self.states.mean(1)
        total = self.states.masked_fill(~self.real[..., None], 0).sum(1)
        return total / self.real.sum(1, keepdim=True).clamp(min=1)

    def mean_and_deviation(self) -> Tensor:
        """Return each clip's mean and standard deviation, `[batch, 2, width]`, in at least float32."""
        states = widened(self.states)
        mean = Frames(states, self.real).mean()
        squares = (states - mean[:, None]).square()
        variance = Frames(squares, self.real).mean()
        deviation = variance.clamp(min=_LEAST_VARIANCE).sqrt()
        return torch.stack([mean, deviation], dim=1)

    def deviations(self) -> Tensor:
        """Return each clip's standard deviation over its real frames, `[batch, width]`."""
        return self.mean_and_deviation()[:, 1]

    def centred(self) -> Tensor:
        """Return the real frames of all clips, `[frames, width]`, each less its clip's mean."""
        centred = self.states - self.mean()[:, None]
        if self.real is None:
            return centred.flatten(0, 1)
        return centred[self.real]


def argument_names(module: nn.Module) -> list[str]:
    """Return the names in the signature of the module's `forward`, without `self`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def mask_among(arguments: Mapping[str, Any]) -> Tensor | None:
    """Return the mask among a call's arguments, with True for real input, or None without one."""
    for name, marks_real_frames in _MARKS_REAL_FRAMES.items():
        mask = arguments.get(name)
        if mask is not None:
            return (mask != 0) == marks_real_frames
    return None


def real_input(module: nn.Module, arguments: Mapping[str, Any]) -> Tensor | None:
    """Return which steps of a call's input are real, `[batch, steps]`, or None if all are.

    Whisper and AST take no mask. Their extractors pad every clip to one fixed length, so the
    padding is recognised in the features.
    """
    config: Any = getattr(module, "config", None)
    model_type = getattr(config, "model_type", None)
    if model_type == "whisper" and "input_features" in arguments:
        features = arguments["input_features"]
        return is_real(_unpadded_lengths(features.transpose(1, 2)), features.shape[2])
    if model_type == AST and "input_values" in arguments:
        features = arguments["input_values"]
        rows = patch_count(features.shape[2], config.patch_size, config.frequency_stride)
        lengths = _unpadded_lengths(features)
        columns = real_patches(lengths, features.shape[1], config.patch_size, config.time_stride)
        return columns.repeat(1, rows)
    mask = mask_among(arguments)
    if mask is None or mask.ndim != 2:  # a mask over pairs of frames need not be about padding
        return None
    return mask


def _unpadded_lengths(features: Tensor) -> Tensor:
    """Count the frames of `[batch, frames, bands]` before a closing run of identical frames."""
    frames = features.shape[1]
    differs_from_last = (features != features[:, -1:]).any(dim=2)
    positions = torch.arange(1, frames + 1, device=features.device)
    lengths = (differs_from_last * positions).amax(dim=1)
    has_no_run = lengths == frames - 1
    return (lengths + has_no_run).clamp(min=1)


def is_real(lengths: Tensor, size: int) -> Tensor:
    """Return the mask `[batch, size]` that keeps the first `lengths` steps of each clip."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


def patch_count(size: Any, patch: int, stride: int) -> Any:
    """Return how many overlapping patches fit along an axis of `size` steps."""
    return (size - patch) // stride + 1


def real_patches(lengths: Tensor, frames: int, patch: int, stride: int) -> Tensor:
    """Return which columns of patches hold no padding, `[batch, columns]`. The first always counts."""
    real_columns = patch_count(lengths.clamp(min=patch), patch, stride)
    return is_real(real_columns, patch_count(frames, patch, stride))


def mask_for_frames(mask: Tensor, frames: int, encoder: Any, *, in_blocks: bool = False) -> Tensor:
    """Carry a mask over the input's steps on to the `frames` frames that `encoder` makes of them.

    An adapter behind the blocks shortens wav2vec 2.0's frames once more. `in_blocks` leaves it out.
    """
    if mask.shape[1] == frames:
        return mask
    lengths = mask.sum(1)
    if not hasattr(encoder, "_get_feat_extract_output_lengths"):
        lengths = torch.ceil(lengths * frames / mask.shape[1])
    elif in_blocks and getattr(encoder.config, "add_adapter", False):
        lengths = encoder._get_feat_extract_output_lengths(lengths, add_adapter=False)
    else:
        lengths = encoder._get_feat_extract_output_lengths(lengths)
    return is_real(lengths, frames)
