"""An adapted dial that reads the depths, and recognises its own recorder's clips."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...gates.depth import RecorderGate
from ...runtime.collected import Collected
from ...runtime.hardware import solving_on_cpu
from ...runtime.runner import Runner
from ...solvers.readout import Readout
from ...solvers.recorder import fit_recorder
from ...tasks.base import LabelTask
from ...tasks.classes import Classification
from ...tasks.scores import metric_in_words, score_in_words
from ...tasks.tags import Tagging
from ..depths.examples import LabelledSample, label_rows
from ..depths.head import head_logits
from ..depths.statistics import Statistics

# The readout's scores were calibrated on known recorders, and are too sure of a new one's clips.
_GUESS_SOFTENING = 0.3

_GUESSES: dict[str, Callable[[Tensor], Tensor]] = {
    Classification.kind: lambda scores: (_GUESS_SOFTENING * scores).softmax(-1),
    Tagging.kind: torch.sigmoid,
}


@solving_on_cpu()
def fit_recorder_gate(runner: Runner, sample: Collected, statistics: Statistics) -> tuple[RecorderGate, str]:
    """Fit the gate for a sample of one recorder's clips. Return it with a sentence on what it gains.

    The sample's first setting is that of the statistics. Its last is the model as the user runs it.
    """
    task = runner.task
    depths = sample.depths[0]
    labels = torch.full((sample.count, len(statistics.head.offset)), torch.nan)
    if task.key in sample.columns:
        labels = label_rows(task, sample.columns[task.key])
    gate = _solve(statistics, depths, labels)
    if labels.isnan().all():
        return gate, f"What it gains on these {sample.count:,} clips could not be measured, since they have no labels."

    is_new = (labels == 1).any(0) & ~statistics.head.write.any(1)
    if isinstance(task, LabelTask) and is_new.any():
        warnings.warn(
            f"The gates were fitted without any clip of {int(is_new.sum())} of these clips' labels, so those "
            "cannot be adapted. Fit the gates again with clips of every label.",
            stacklevel=2,
        )
    labelled = LabelledSample.of(task, sample, [depths], held_out=[], tied=[])
    metric = metric_in_words(task.metric_name)
    before = score_in_words(task.metric_name, task.score(sample.logits[-1][labelled.rows], labelled.targets))
    if not labelled.is_held_out:
        return gate, (
            f"Without it, the {metric} on the {len(labelled.rows):,} labelled clips is {before}. "
            "What it gains could not be measured, since that takes two labelled clips a class."
        )
    logits = _held_out_logits(runner, sample, statistics, labels, labelled)
    after = score_in_words(task.metric_name, task.score(logits, labelled.targets))
    return gate, f"On {len(logits):,} clips that were held out in turn, it took the {metric} from {before} to {after}."


def _solve(statistics: Statistics, depths: Tensor, labels: Tensor) -> RecorderGate:
    guess = _GUESSES.get(statistics.task_kind, torch.clone)  # numbers are their own guess
    recorder = fit_recorder(statistics.training, depths, labels, guess)
    head = statistics.head
    readout = recorder.readout
    if not statistics.readout_matches_head:
        # The head is the better judge, so its logits stay, and only the recorder's difference is added.
        head = replace(head, read=torch.zeros_like(head.read), offset=torch.zeros_like(head.offset))
        readout = _difference(readout, statistics.training.readout())

    width, label_count = head.read.shape
    gate = RecorderGate(readout.depths, len(readout.mean), width, label_count, rank=len(recorder.route_bias) - 1)
    gate.load_state_dict(head.gate_state(readout) | {"route": recorder.route, "route_bias": recorder.route_bias})
    return gate


def _difference(readout: Readout, other: Readout) -> Readout:
    other_bias = other.bias + (readout.mean - other.mean) @ other.matrix
    return replace(readout, matrix=readout.matrix - other.matrix, bias=readout.bias - other_bias)


@torch.no_grad()
def _held_out_logits(
    runner: Runner, sample: Collected, statistics: Statistics, labels: Tensor, labelled: LabelledSample
) -> Tensor:
    """Return the head's logits for each labelled clip, behind a gate that was fitted without its fold."""
    depths = sample.depths[0]
    embeddings = sample.embeddings[0].clone()
    folds = labelled.examples.folds
    for fold in folds.unique():
        held_out = labelled.rows[folds == fold]
        is_learnt = torch.ones(sample.count, dtype=torch.bool).index_fill(0, held_out, False)
        gate = _solve(statistics, depths[is_learnt], labels[is_learnt])
        embeddings[held_out] = gate(embeddings[held_out], torch.ones(()), depths[held_out][:, list(gate.depths)])
    return head_logits(runner, embeddings[labelled.rows])
