"""Fitting a depth gate, and checking on held-out clips that it beats the model's own head."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...gates.depth import DepthGate
from ...runtime.clips import SAMPLED_CLIPS, Clips
from ...runtime.collected import Collected
from ...runtime.hardware import solving_on_cpu
from ...runtime.runner import Runner, training_mode
from ...solvers.depth_choice import Choice, choose_depths, label_scale
from ...solvers.recorder import TrainingModel
from ...tasks.base import Task
from ...tasks.scores import metric_in_words, score_in_words
from ...wrapper.controls import controller_of
from ..base import gates_reach_embedding
from .examples import (
    LabelledSample,
    has_enough_labels,
    has_label_rows,
    is_clearly_better,
    label_covariance_of_all_clips,
    moments_of_all_clips,
)
from .head import LinearHead, head_logits, head_reads_embedding
from .lengths import with_other_lengths
from .statistics import Statistics, have_copies

# The copies' covariance needs about as many of them as a depth has features. More gain nothing.
_COPIED_CLIPS = 1024
_MOST_COPIES = 8
_MOST_LABELS = 1024  # the gate's solver takes the cube of their number


def copies_of_each(clips: Clips) -> int:
    """Return how many augmented copies to make of each clip."""
    return min(math.ceil(_COPIED_CLIPS / clips.count), _MOST_COPIES)


def can_read_depths(runner: Runner, clips: Clips) -> bool:
    """Say whether the model has a head that a depth gate can write for, and the clips have its labels."""
    task = runner.task
    if not has_label_rows(task) or clips.targets is None or (task.outputs or 0) > _MOST_LABELS:
        return False
    if not has_enough_labels(task, task.targets(clips.targets)):
        return False
    if not all(runner.hardware.from_all(head_reads_embedding(runner))):  # all processes must take the same way
        return False
    with torch.no_grad(), training_mode(runner.model, False):
        _, depths = runner(runner.example, {}, tap="depths")
    return depths.numel() > 0


class Trial(NamedTuple):
    """A readout that was chosen on a sample, and the embeddings `[views, clips, width]` of its labelled clips."""

    labelled: LabelledSample
    choice: Choice
    embeddings: Tensor

    @classmethod
    @solving_on_cpu()
    def on(
        cls, task: Task, sample: Collected, settings: Sequence[int], held_out: Sequence[str], tied: Collection[str]
    ) -> "Trial":
        """Choose a readout on these settings of the sample: that of the clean clips, and then the copies'.

        `held_out` and `tied` are domains, as `LabelledSample.of` takes them.
        """
        views = [sample.depths[number] for number in settings]
        labelled = LabelledSample.of(task, sample, views, held_out, [name for name in tied if name in sample.columns])
        embeddings = torch.stack([sample.embeddings[number][labelled.rows] for number in settings])
        return cls(labelled, choose_depths(labelled.examples), embeddings)


class DepthFit(NamedTuple):
    """A depth gate, or None if it would not help, and why, as the rest of a sentence that begins with "The dial"."""

    gate: DepthGate | None
    statistics: Statistics
    finding: str


@solving_on_cpu()
def fit_depth_gate(
    runner: Runner, clips: Clips, trial: Trial, ungated: Tensor, dials_on: Sequence[str] = ()
) -> DepthFit:
    """Compare the trial's readout with the head, and solve its gate if it is better.

    Args:
        runner: Runs a model that `can_read_depths`.
        clips: All training clips.
        trial: The readout.
        ungated: The trial's embeddings as they are at ω = 0.
        dials_on: The dials that were at 1 while the trial's depths were read.
    """
    runner = _with_built_in_metric(runner, trial)
    statistics, verdict = _judge(runner, trial, ungated, dials_on)
    training = statistics.training
    finding = verdict.finding(runner.task, training.recipe.depths)
    if verdict.helps and trial.labelled.lacks_clips_of(runner.task, clips):
        examples = trial.labelled.examples
        moments = moments_of_all_clips(runner, clips, examples, training.recipe.depths, dict.fromkeys(dials_on, 1.0))
        label_covariance = label_covariance_of_all_clips(runner.task, clips, examples)
        training = replace(training, moments=moments, label_covariance=label_covariance)
    statistics = _for_any_length(runner, clips, replace(statistics, training=training))
    if not verdict.helps:
        return DepthFit(None, statistics, finding)

    readout = statistics.training.readout()
    gate = DepthGate(readout.depths, len(readout.mean), *statistics.head.read.shape)
    gate.load_state_dict(statistics.head.gate_state(readout))
    return DepthFit(gate, statistics, finding)


def _for_any_length(runner: Runner, clips: Clips, statistics: Statistics) -> Statistics:
    training = statistics.training
    omega = dict.fromkeys(statistics.dials_on, 1.0)
    moments = with_other_lengths(runner, clips, training.moments, training.recipe.depths, omega)
    return replace(statistics, training=replace(training, moments=moments))


@solving_on_cpu()
def keep_for_adapt(runner: Runner, statistics: Statistics) -> None:
    """Store the statistics with the gates, unless they lack copies and the stored ones have them."""
    controller = controller_of(runner.model)
    if statistics.has_copies or not have_copies(controller.statistics):
        controller.statistics = statistics.stored()


def measure_for_adapt(runner: Runner, clips: Clips) -> bool:
    """Store statistics from a pass of their own, and say whether that was possible.

    Gates below the embedding change the depths. Their dials are at 1 meanwhile, as a run stores them.
    """
    if not can_read_depths(runner, clips) or not gates_reach_embedding(runner):
        return False
    controller = controller_of(runner.model)
    lower_dials = {placed.domain for placed in controller.placed() if placed.place != "embedding"}
    dials_on = sorted(lower_dials - set(controller.dials("adapted")))
    sample = clips.collect(runner, [dict.fromkeys(dials_on, 1.0)], ["embedding", "depths"], SAMPLED_CLIPS)
    if not has_enough_labels(runner.task, sample.columns[runner.task.key]):
        return False
    trial = Trial.on(runner.task, sample, [0], clips.domains, tied=())
    controller.statistics = {}
    keep_for_adapt(runner, statistics_of(runner, clips, trial, dials_on))
    return True


@solving_on_cpu()
def statistics_of(runner: Runner, clips: Clips, trial: Trial, dials_on: Sequence[str] = ()) -> Statistics:
    """Return what `adapt` needs of a trial, where no depth gate is wanted."""
    statistics, _ = _judge(_with_built_in_metric(runner, trial), trial, trial.embeddings, dials_on)
    return _for_any_length(runner, clips, statistics)


def depths_in_words(depths: Sequence[int]) -> str:
    """Name depths as a sentence would: "the first block's input and blocks 1 and 2"."""
    parts = ["the first block's input"] if 0 in depths else []
    blocks = [str(depth) for depth in depths if depth]
    if len(blocks) == 1:
        parts.append(f"block {blocks[0]}")
    elif blocks:
        parts.append(f"blocks {', '.join(blocks[:-1])} and {blocks[-1]}")
    return " and ".join(parts)


@dataclass(frozen=True)
class _Verdict:
    helps: bool
    matches_head: bool
    before: float = 0.0
    after: float = 0.0
    evidence: str | None = None
    """On what the scores were measured, or None if no clip could be held out."""

    def finding(self, task: Task, depths: Sequence[int]) -> str:
        if self.evidence is None:
            return "has no depth gate, since one clip a class leaves none to check it on"
        metric = metric_in_words(task.metric_name)
        before = score_in_words(task.metric_name, self.before)
        after = score_in_words(task.metric_name, self.after)
        effect = f"took the {metric} from {before} to {after} {self.evidence}"
        if self.helps:
            return f"reads {depths_in_words(depths)}, which {effect}"
        return f"has no depth gate, since reading the lower depths that way did not clearly help: it {effect}"


def _with_built_in_metric(runner: Runner, trial: Trial) -> Runner:
    """Put the task's default in place of a user's own metric, which might be better when it is lower."""
    task = runner.task
    if task.metric in task.metrics.values():
        return runner
    return runner.for_task(task.for_targets(task.key, trial.labelled.targets, None))


def _judge(runner: Runner, trial: Trial, ungated: Tensor, dials_on: Sequence[str]) -> tuple[Statistics, _Verdict]:
    examples = trial.labelled.examples
    recipe = trial.choice.recipe
    head = LinearHead.of(runner, trial.embeddings[0], examples.labels[examples.weights > 0])
    verdict = _compare(runner, trial, head, ungated)
    head, verdict = runner.hardware.from_all((head, verdict))[0]  # training will copy the main process's weights
    moments = [examples.moments(depth) for depth in recipe.depths]
    centre, unit = label_scale(examples.labels.double(), examples.are_numbers)
    training = TrainingModel(recipe, moments, examples.label_covariance(), centre, unit)
    return Statistics(runner.task.kind, training, head, verdict.matches_head, tuple(dials_on)), verdict


@torch.no_grad()
def _compare(runner: Runner, trial: Trial, head: LinearHead, ungated: Tensor) -> _Verdict:
    """Score the real head with and without the gate, where the gate has not seen the clip.

    A head that has learnt these clips would beat any honest rival on them. It is then judged on
    their copies, or without copies by a head that is refitted with each fold held out.
    """
    labelled = trial.labelled
    if not labelled.is_held_out:
        return _Verdict(helps=False, matches_head=False)
    merit = partial(labelled.merit, runner.task)
    gated = _logits_of_views(runner, head.written(trial.embeddings, trial.choice.held_out_scores))
    plain = _logits_of_views(runner, ungated)
    refitted_held_out, refitted_learnt = _refitted_head(labelled, ungated[0])
    midway = (merit(refitted_held_out) + merit(refitted_learnt)) / 2
    has_learnt_clips = merit(plain[:1]) >= midway
    # A head that is far from linear, as one that ends in a softmax is, does not give the scores that were written.
    attainable = trial.choice.held_out_scores if has_learnt_clips else plain
    harms_clean_clips = is_clearly_better(merit(attainable[:1]), merit(gated[:1]))

    evidence = f"on {len(labelled.rows):,} training clips that were held out in turn"
    if len(ungated) > 1 and not harms_clean_clips:
        evidence += ", as simulated recorders would hear them"
        before = merit(plain[1:])
        after = merit(gated[1:])
        helps = after > before  # the head has learnt the copies' clips, so any gain counts
    else:
        if has_learnt_clips and not harms_clean_clips:
            evidence += ", beside a head that was refitted without them"
            plain = refitted_held_out
        before = merit(plain[:1])
        after = merit(gated[:1])
        helps = is_clearly_better(after, before)
    sign = 1 if runner.task.higher_is_better else -1
    return _Verdict(helps, not is_clearly_better(before, after), sign * before, sign * after, evidence)


def _logits_of_views(runner: Runner, embeddings: Tensor) -> Tensor:
    return torch.stack([head_logits(runner, view) for view in embeddings])


def _refitted_head(labelled: LabelledSample, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return a new linear head's scores `[1, clips, labels]` for clips held out, and for clips learnt."""
    examples = replace(labelled.examples, views=[embeddings[:, None]])
    without_holding_out = replace(examples, folds=torch.zeros_like(examples.folds))
    return choose_depths(examples).held_out_scores, choose_depths(without_holding_out).held_out_scores
