"""How a clip's pooled depths move when it is cut short or goes on for longer.

Most models add an encoding of each frame's position, whose mean and deviation follow from the
clip's length. If all training clips are equally long, a readout would lean on those features as
constants, and fail on any other length. These moves join its covariance, so that it ignores them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...runtime.batches import Batch, Transform
from ...runtime.clips import Clips
from ...runtime.collected import Omega
from ...runtime.runner import Runner
from ...solvers.readout import Moments
from ...solvers.scatter import scatter

# Each move is to a length of its own, and about so many are needed to span them all.
_MOVES = 128
# The harmful moves are hundreds of times the features' deviation, so a small weight shuts them out.
_WEIGHT = 0.1
_LARGEST_FACTOR = 4  # lengths are drawn from a quarter to four times a clip's own
_LONGEST_SECONDS = 30  # no model needs more, and attention's cost grows with the square


def with_other_lengths(
    runner: Runner, clips: Clips, moments: Sequence[Moments], depths: Sequence[int], omega: Omega
) -> Sequence[Moments]:
    """Widen the moments of these depths by the moves, where the clips' length can be changed.

    It can for an `AudioClassifier`, which takes waveforms with their lengths.
    """
    if not hasattr(runner.model, "window_samples") or runner.main_input != "waveforms":
        return moments
    moves = _moves_by_length(runner, clips, omega).double()
    widened = []
    for depth_moments, depth in zip(moments, depths, strict=True):
        covariance = depth_moments.covariance + _WEIGHT * scatter(moves[:, depth])
        widened.append(replace(depth_moments, covariance=covariance))
    return widened


def _moves_by_length(runner: Runner, clips: Clips, omega: Omega) -> Tensor:
    """Return `[clips, depths, features]` for some of the clips."""
    classifier: Any = runner.model
    most_samples = classifier.max_samples or _LONGEST_SECONDS * classifier.sample_rate
    generator = torch.Generator().manual_seed(runner.hardware.rank)

    def resized(batch: Batch) -> Batch:
        if clips.transform is not None:
            batch = clips.transform(dict(batch))
        return _resized(batch, most_samples, generator)

    def depths_with(transform: Transform | None) -> Tensor:
        sample = runner.collect(
            clips.loader, [omega], ["depths"], logits=False, most=_MOVES, transform=transform, title="Other lengths"
        )
        return sample.depths[0]

    original = depths_with(clips.transform)
    rounds = max(1, round(_MOVES / len(original)))  # a few clips serve several times
    return torch.cat([depths_with(resized) - original for _ in range(rounds)])


def _resized(batch: Batch, most_samples: int, generator: torch.Generator) -> Batch:
    """A clip that grows goes on with its own repeats, at a level from silent to as loud."""
    waveforms = batch["waveforms"]
    lengths = batch["lengths"].tolist() if "lengths" in batch else [waveforms.shape[1]] * len(waveforms)
    resized = []
    for waveform, length in zip(waveforms, lengths, strict=True):
        length_draw, level_draw = torch.rand(2, generator=generator, device="cpu").tolist()
        factor = _LARGEST_FACTOR ** (2 * length_draw - 1)
        new_length = min(max(round(length * factor), 1), most_samples)
        clip = waveform[:length]
        repeats = level_draw**2 * clip.repeat(_LARGEST_FACTOR - 1)
        resized.append(torch.cat([clip, repeats])[:new_length])
    new_lengths = torch.tensor([len(clip) for clip in resized], device=waveforms.device)
    return {**batch, "waveforms": torch.nn.utils.rnn.pad_sequence(resized, batch_first=True), "lengths": new_lengths}
