"""Solving a new task head in closed form, from one pass over the clips."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.depth_classifier import DepthClassifier
from ...runtime.clips import SAMPLED_CLIPS, Clips
from ...runtime.collected import Collected
from ...runtime.hardware import random_state_kept
from ...runtime.runner import Runner
from ...solvers.depth_choice import Choice, choose_depths
from ...solvers.readout import Moments, Readout
from ...tasks.base import Task
from ...tasks.scores import metric_in_words, score_in_words
from .examples import LabelledSample, has_enough_labels, is_clearly_better, moments_of_all_clips
from .gate import depths_in_words
from .lengths import with_other_lengths

# Far below any axis that the clips show, so that random rows fill only the axes that few clips leave open.
_FILLER_SIZE = 1e-3
# The two layers of the head that `load_backbone` makes.
_NORM_OF_HEAD = "head.0"
_LINEAR_OF_HEAD = "head.1"


def head_on_depths(backbone: nn.Module, runner: Runner, clips: Clips, tied: Sequence[str]) -> tuple[nn.Module, str]:
    """Give a backbone a head on the depths that cross-validation picks.

    If its top block does as well on values of a domain that were held out, the head stays there.
    The embedding is then still the backbone's own, in which block gates can remove more.

    Args:
        backbone: From `load_backbone`, with a new head and no gates. Only the result can be used afterwards.
        runner: Runs it, and knows the task.
        clips: The training clips.
        tied: Domains that give the label away.

    Returns:
        The model, and a sentence on what its head reads and how well it did.
    """
    task = runner.task
    sample = clips.collect(runner, [{}], ["embedding", "depths"], SAMPLED_CLIPS)
    if sample.count < clips.count and not has_enough_labels(task, sample.columns[task.key]):
        return backbone, head_on_top(backbone, runner, clips, tied)
    labelled = LabelledSample.of(task, sample, sample.depths, clips.domains, tied)
    choice = choose_depths(labelled.examples)
    if labelled.holds_out_values:
        _, top_choice = _choice_on_top(backbone, runner, sample, clips.domains, tied)
        merits = [labelled.merit(task, candidate.held_out_scores) for candidate in (choice, top_choice)]
        if not is_clearly_better(*merits):
            all_clips = None if labelled.lacks_clips_of(task, clips) else sample
            sentence = head_on_top(backbone, runner, clips, tied, all_clips)
            return backbone, f"Lower depths did not help. {sentence}"

    depths = choice.recipe.depths
    moments: Sequence[Moments]
    if labelled.lacks_clips_of(task, clips):
        moments = moments_of_all_clips(runner, clips, labelled.examples, depths, {})
    else:
        moments = [labelled.examples.moments(depth) for depth in depths]
    moments = with_other_lengths(runner, clips, moments, depths, {})
    classifier = _depth_classifier(backbone, choice.recipe.readout(moments), moments, sample.depths[0])
    return classifier, f"The head reads {depths_in_words(depths)}. {_outcome(task, labelled, choice)}"


def head_on_top(
    backbone: nn.Module, runner: Runner, clips: Clips, tied: Sequence[str], all_clips: Collected | None = None
) -> str:
    """Solve the backbone's own head, which reads only the top block. Return a sentence on it.

    `all_clips` has the embeddings of all clips, if they have been through the model already.
    """
    all_clips = all_clips or clips.collect(runner, [{}], ["embedding"], None)
    labelled, choice = _choice_on_top(backbone, runner, all_clips, clips.domains, tied)
    readout = choice.recipe.readout([labelled.examples.moments(0)])
    weights = {"weight": readout.matrix.T, "bias": readout.bias - readout.mean @ readout.matrix}
    backbone.get_submodule(_LINEAR_OF_HEAD).load_state_dict(weights)
    return f"The head reads the top block. {_outcome(runner.task, labelled, choice)}"


def _choice_on_top(
    backbone: nn.Module, runner: Runner, sample: Collected, domains: Sequence[str], tied: Sequence[str]
) -> tuple[LabelledSample, Choice]:
    """Treat the embedding, as it leaves the head's norm, as the only depth."""
    with torch.no_grad():
        normalised = backbone.get_submodule(_NORM_OF_HEAD)(sample.embeddings[0].to(runner.hardware.device)).cpu()
    labelled = LabelledSample.of(runner.task, sample, [normalised[:, None]], domains, tied)
    return labelled, choose_depths(labelled.examples)


def _depth_classifier(
    backbone: nn.Module, readout: Readout, moments: Sequence[Moments], pooled: Tensor
) -> DepthClassifier:
    """Its embedding holds the head's scores, and beside them the principal axes of the depths that it reads.

    So a dial can erase a domain from the axes without taking the task along. The embedding is as
    wide as a block, unless the scores would take more than half of that.
    """
    features = pooled[:, list(readout.depths)].flatten(1) - readout.mean
    label_count = len(readout.bias)
    block_width = pooled.shape[2] // 2
    axes = _principal_axes(features, moments, count=max(block_width - label_count, block_width // 2))
    with random_state_kept():
        classifier = DepthClassifier.from_classifier(backbone, readout.depths, label_count + axes.shape[1])
    _set_weights(classifier, readout, features, axes)
    return classifier


def _principal_axes(features: Tensor, moments: Sequence[Moments], count: int) -> Tensor:
    """Return `[features, count]`: the axes of the standardised features, the first with a deviation of 1.

    They are then mixed by a random rotation. Few clips hardly vary along the last axes while new
    clips do, so standardising each axis on the training clips would otherwise blow those up.
    """
    deviations = torch.cat([depth_moments.variances() for depth_moments in moments]).sqrt()
    standardised = (features / deviations).float()
    with random_state_kept():
        torch.manual_seed(0)
        filler = _FILLER_SIZE * torch.randn(count, standardised.shape[1])
        _, sizes, axes = torch.svd_lowrank(torch.cat([standardised, filler]), q=count)
        rotation = torch.linalg.qr(torch.randn(count, count)).Q
    first_deviation = sizes[0] / len(features) ** 0.5
    return axes @ rotation / deviations[:, None] / first_deviation


def _set_weights(classifier: DepthClassifier, readout: Readout, features: Tensor, axes: Tensor) -> None:
    """The scores get the size of the first axis. The eraser shrinks what is small, and would lose them."""
    score_size = (features @ readout.matrix).square().mean().sqrt()
    score_size = score_size.where(score_size > 0, 1.0)
    to_embedding = torch.cat([readout.matrix / score_size, axes], dim=1)
    classifier.reduce.load_state_dict({"weight": to_embedding.T, "bias": -readout.mean @ to_embedding})
    reads_scores = F.pad(score_size * torch.eye(len(readout.bias)), (0, axes.shape[1]))
    classifier.head.load_state_dict({"weight": reads_scores, "bias": readout.bias})


def _outcome(task: Task, labelled: LabelledSample, choice: Choice) -> str:
    if not labelled.is_held_out:
        return "With about one clip a class, none could be held out to check that."
    score = score_in_words(task.metric_name, task.score(choice.held_out_scores[0], labelled.targets))
    return f"On training clips that were held out in turn, its {metric_in_words(task.metric_name)} is {score}."
