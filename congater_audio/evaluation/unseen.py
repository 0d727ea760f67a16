"""How well each layer serves the task on values of a domain that a head has not seen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..labels import balancing_weights
from ..measures.folds import (
    Sources,
    count_values,
    cross_validation,
    fold_numbers,
    is_known,
    random_rows,
    unknown_unless,
)
from ..measures.intervals import percentile_interval, resamples, suffixed
from ..progress import counted
from ..solvers.readout import Moments, clip_sums
from ..tasks.base import LabelTask, Task
from ..tasks.classes import balanced_accuracy
from ..tasks.numbers import Regression
from ..tasks.scores import direction

# The order of the layers shows on a few hundred clips. This bounds the time on a large corpus.
_MOST_CLIPS = 4096
# Few candidates, since the scores on seen values choose among them and are also reported.
_RIDGES = (0.03, 0.3, 3.0)


class _Trial(NamedTuple):
    """The rows that one head learns from, and the two kinds of rows that it is scored on."""

    learnt: Tensor
    seen: Tensor
    """Other groups' clips, with the values that the head learnt from."""
    unseen: Tensor
    """Other groups' clips, with values that were left out."""

    @property
    def scored(self) -> Tensor:
        return torch.cat([self.seen, self.unseen])


def task_for_new_heads(task: Task, targets: Tensor | None) -> Task | None:
    """Return the task as a new linear head has it, or None unless the targets are classes, tags or numbers."""
    if targets is None or not isinstance(task, LabelTask | Regression):
        return None
    if not direction(task.metric_name):  # layers cannot be ranked by a user's metric that may point either way
        task = task.for_targets(task.key, targets, None)
    if task.outputs is not None:
        return task
    if targets.ndim == 1:
        return replace(task, outputs=int(targets.max()) + 1)
    return replace(task, outputs=targets.shape[1])


def scores_by_depth(
    task: Task, layers: Sequence[Tensor], targets: Tensor, codes: Tensor, sources: Sources, seed: int
) -> list[dict[str, float]]:
    """Fit a linear head on each layer without some of a domain's values, and score it with and without them.

    Args:
        task: As `task_for_new_heads` gives it.
        layers: What each layer holds of the clips, `[clips, width]`. The last is the embedding.
        targets: The clips' targets.
        codes: The clips' values of the domain.
        sources: The clips' groups, files and copies.
        seed: For the folds and the intervals.

    Returns:
        For each layer, the cells of its row in `AuditResult.by_depth`. The list is empty if there are too few clips.
    """
    trials = _trials(task, targets, codes, sources, seed)
    if not trials:
        return []
    scored = torch.cat([trial.scored for trial in trials])
    is_unseen = torch.cat([torch.isin(trial.scored, trial.unseen) for trial in trials])
    seen_rows = (~is_unseen).nonzero()[:, 0]
    if not len(seen_rows):
        return []

    # The first sample is all the clips. All layers share the others, so their differences are paired.
    samples = [torch.arange(len(scored)), *resamples(sources.groups[scored], seed)]
    on_seen = []
    on_unseen = []
    for layer in counted(layers, "New heads", len(layers)):
        by_ridge = torch.cat([_new_heads_outputs(task, layer, targets, trial) for trial in trials], dim=1)
        candidates = [task.scorer(outputs, targets[scored]) for outputs in by_ridge]
        # The unseen values have no say in the ridge, as they would have none in a real training.
        scorer = max(candidates, key=lambda candidate: direction(task.metric_name) * candidate(seen_rows))
        on_seen.append(np.array([scorer(rows[~is_unseen[rows]]) for rows in samples]))
        on_unseen.append(np.array([scorer(rows[is_unseen[rows]]) for rows in samples]))

    constants = {
        "score_constant[seen]": task.constant_score(targets[scored[~is_unseen]]),
        "score_constant[unseen]": task.constant_score(targets[scored[is_unseen]]),
    }
    table = []
    for seen, unseen in zip(on_seen, on_unseen, strict=True):
        cells = _cells("score[seen]", seen)
        cells |= _cells("score[unseen]", unseen)
        cells |= _cells("score_change[from seen]", unseen - seen)
        cells |= _cells("score_change[from embedding]", unseen - on_unseen[-1])
        table.append(cells | constants)
    return table


def _cells(column: str, by_sample: np.ndarray) -> dict[str, float]:
    """Return a figure on all the clips, and the bounds that its bootstrap samples give."""
    value, *resampled = by_sample.tolist()
    low, high = percentile_interval(resampled)
    return {column: value, suffixed(column, "_low"): low, suffixed(column, "_high"): high}


def _trials(task: Task, targets: Tensor, codes: Tensor, sources: Sources, seed: int) -> list[_Trial]:
    """Leave out some groups and some values together, so that one head is scored both on seen and on unseen values."""
    usable = task.labelled(targets) & is_known(codes) & ~sources.is_copy
    rows = random_rows(usable.nonzero()[:, 0], _MOST_CLIPS, seed)
    codes = unknown_unless(codes, torch.isin(torch.arange(len(codes)), rows))
    folds = cross_validation(codes, sources, seed)
    if folds is None:
        return []
    value_fold_count = min(count_values(codes), len(folds.splits))
    value_folds = fold_numbers(codes[rows], value_fold_count, seed)

    trials = []
    for number, (learnt, scored) in enumerate(folds.splits):
        left_out = rows[value_folds == number % value_fold_count]
        learnt = learnt[~torch.isin(learnt, left_out)]
        seen = scored[torch.isin(codes[scored], codes[learnt])]
        # One sound on several microphones is one group. A head that knows the sound has not met a new clip.
        unseen = left_out[~torch.isin(sources.groups[left_out], sources.groups[learnt])]
        if len(unseen) and count_values(targets[learnt].nan_to_num()) > 1:
            trials.append(_Trial(learnt, seen, unseen))
    return trials


def _new_heads_outputs(task: Task, layer: Tensor, targets: Tensor, trial: _Trial) -> Tensor:
    """Regress the labels on a layer, as a new head does, and return its outputs `[ridges, scored clips, labels]`."""
    labels = targets[trial.learnt]
    weights = torch.ones(len(labels), dtype=torch.float64)
    if task.metric is balanced_accuracy:
        weights *= balancing_weights(torch.bincount(labels))[labels]
    if isinstance(task, LabelTask):
        labels = task.indicators(labels, task.outputs or 0)
    labels = torch.where(labels.isnan(), labels.nanmean(0), labels).nan_to_num()

    width = layer.shape[1]
    no_copies = torch.zeros(width, width, dtype=torch.float64)
    moments = Moments.of(clip_sums(layer[trial.learnt].double(), labels, weights), no_copies)
    centred = layer[trial.scored] - moments.mean
    outputs = [centred @ moments.regression(ridge) + moments.label_mean for ridge in _RIDGES]
    return torch.stack(outputs).float()
