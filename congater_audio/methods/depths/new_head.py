"""Solving a new task head in closed form, from one pass over the clips."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.depth_classifier import DepthClassifier
from ...runtime.clips import SAMPLED_CLIPS, Clips
from ...runtime.hardware import random_state_kept
from ...runtime.runner import Runner
from ...solvers.depth_choice import Choice, choose_depths
from ...solvers.readout import Moments, Readout
from ...tasks.base import Task
from ...tasks.scores import metric_in_words, score_in_words
from .examples import LabelledSample, moments_of_all_clips
from .gate import depths_in_words

# Far below any axis that the clips show, so that random rows fill only the axes that few clips leave open.
_FILLER_SIZE = 1e-3


def head_on_depths(
    backbone: nn.Module, runner: Runner, clips: Clips, tied: Sequence[str]
) -> tuple[DepthClassifier, str]:
    """Turn a backbone into a classifier that reads the depths which cross-validation picks.

    Its embedding holds the head's scores, and beside them the principal axes of those depths. So a
    dial can erase a domain from the axes without taking the task along.

    Args:
        backbone: From `load_backbone`, with a new head and no gates. It cannot be used afterwards.
        runner: Runs it, and knows the task.
        clips: The training clips.
        tied: Domains that give the label away.

    Returns:
        The classifier, and a sentence on what it reads and how well it did.
    """
    sample = clips.collect(runner, [{}], ["depths"], SAMPLED_CLIPS)
    labelled = LabelledSample.of(runner.task, sample, sample.depths, clips.domains, tied)
    choice = choose_depths(labelled.examples)
    depths = choice.recipe.depths
    if labelled.lacks_clips_of(runner.task, clips):
        moments = moments_of_all_clips(runner, clips, labelled.examples, depths, {})
    else:
        moments = [labelled.examples.moments(depth) for depth in depths]
    readout = choice.recipe.readout(moments)

    features = sample.depths[0][:, list(depths)].flatten(1) - readout.mean
    label_count = len(readout.bias)
    block_width = sample.depths[0].shape[2] // 2
    axes = _principal_axes(features, moments, count=max(block_width - label_count, block_width // 2))
    with random_state_kept():
        classifier = DepthClassifier.from_classifier(backbone, depths, label_count + axes.shape[1])
    _set_weights(classifier, readout, features, axes)
    return classifier, f"The head reads {depths_in_words(depths)}. {_outcome(runner.task, labelled, choice)}"


def head_on_top(head: nn.Sequential, runner: Runner, clips: Clips, tied: Sequence[str]) -> str:
    """Solve the last layer of a backbone's own head, which reads only the top block. Return a sentence on it."""
    sample = clips.collect(runner, [{}], ["embedding"], None)
    norm, linear = head
    assert isinstance(linear, nn.Linear)
    with torch.no_grad():
        normalised = norm(sample.embeddings[0].to(linear.weight)).float().cpu()
    labelled = LabelledSample.of(runner.task, sample, [normalised[:, None]], clips.domains, tied)
    choice = choose_depths(labelled.examples)
    readout = choice.recipe.readout([labelled.examples.moments(0)])
    linear.load_state_dict({"weight": readout.matrix.T, "bias": readout.bias - readout.mean @ readout.matrix})
    return f"The head reads the top block. {_outcome(runner.task, labelled, choice)}"


def _principal_axes(features: Tensor, moments: Sequence[Moments], count: int) -> Tensor:
    """Return `[features, count]`: the axes of the standardised features, the first with a deviation of 1."""
    deviations = torch.cat([depth_moments.variances() for depth_moments in moments]).sqrt()
    standardised = (features / deviations).float()
    with random_state_kept():
        torch.manual_seed(0)
        filler = _FILLER_SIZE * torch.randn(count, standardised.shape[1])
        _, sizes, axes = torch.svd_lowrank(torch.cat([standardised, filler]), q=count)
    first_deviation = sizes[0] / len(features) ** 0.5
    return axes / deviations[:, None] / first_deviation


def _set_weights(classifier: DepthClassifier, readout: Readout, features: Tensor, axes: Tensor) -> None:
    """The scores get the size of the first axis. The eraser shrinks what is small, and would lose them."""
    score_size = (features @ readout.matrix).square().mean().sqrt()
    score_size = score_size.where(score_size > 0, 1.0)
    to_embedding = torch.cat([readout.matrix / score_size, axes], dim=1)
    classifier.reduce.load_state_dict({"weight": to_embedding.T, "bias": -readout.mean @ to_embedding})
    reads_scores = F.pad(score_size * torch.eye(len(readout.bias)), (0, axes.shape[1]))
    classifier.head.load_state_dict({"weight": reads_scores, "bias": readout.bias})


def _outcome(task: Task, labelled: LabelledSample, choice: Choice) -> str:
    if len(labelled.examples.folds.unique()) < 2:
        return "With about one clip a class, none could be held out to check that."
    score = score_in_words(task.metric_name, task.score(choice.held_out_scores[0], labelled.targets))
    return f"On training clips that were held out in turn, its {metric_in_words(task.metric_name)} is {score}."
