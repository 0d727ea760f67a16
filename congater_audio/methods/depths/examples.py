"""Turning a sample of clips into the examples from which a readout is chosen and solved."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...labels import pair_weights
from ...runtime.clips import SAMPLED_CLIPS, Clips
from ...runtime.collected import Collected, Omega
from ...runtime.runner import Runner
from ...solvers.depth_choice import Examples
from ...solvers.readout import Moments, clip_sums
from ...tasks.base import LabelTask, Task
from ...tasks.classes import Classification
from ...tasks.numbers import Regression
from ...tasks.tags import Tagging

FOLDS = 5
# Fewer labelled clips cannot show whether reading the depths helps.
_FEWEST_CLIPS = 10
# With two values, each fold would learn from a single one, which says nothing of learning from both.
_FEWEST_VALUES_TO_HOLD_OUT = 3
# Folds are usable if this share of the clips finds its class in the other folds.
_LEARNABLE_SHARE = 0.9
# About the standard error of an accuracy near 90% on a few hundred clips.
_CLEAR_LEAD = 0.02


def has_label_rows(task: Task) -> bool:
    """Say whether a head predicts classes, tags or numbers, which a readout can learn."""
    return task.is_predicted and isinstance(task, Classification | Tagging | Regression)


def has_enough_labels(task: Task, targets: Tensor) -> bool:
    """Say whether a readout can be chosen on these clips. A sample may miss a large corpus's few labels."""
    return int(task.labelled(targets).sum()) >= _FEWEST_CLIPS


def label_rows(task: Task, targets: Tensor) -> Tensor:
    """Return `[clips, labels]`: indicators of classes or tags, or numbers. NaN marks the unknown."""
    if not isinstance(task, LabelTask):
        return targets
    indicators = task.indicators(targets, task.outputs or 0)
    is_unknown = (targets < 0).reshape(len(targets), -1)
    return indicators.masked_fill(is_unknown, torch.nan)


@dataclass(frozen=True)
class LabelledSample:
    """The labelled clips of a sample."""

    rows: Tensor
    """Where they lie in the sample."""
    targets: Tensor
    examples: Examples
    holds_out_values: bool
    """Whether each fold has values of a domain that the other folds lack."""
    evens_out_pairs: bool
    """Whether the clips' weights give every pair of label and tied domain the same total."""

    @classmethod
    def of(
        cls, task: Task, sample: Collected, views: Sequence[Tensor], held_out: Sequence[str], tied: Sequence[str]
    ) -> "LabelledSample":
        """Pick the labelled clips, and give them weights and folds.

        Args:
            task: One that `has_label_rows`.
            sample: It has the columns of the target and the domains.
            views: What is read of the sample's clips, and then of each set of their copies.
            held_out: Domains whose values the folds may hold out. The first that can be is taken.
            tied: Domains that give the label away, as `conditional` names them.
        """
        rows = task.labelled(sample.columns[task.key]).nonzero()[:, 0]
        targets = sample.columns[task.key][rows]
        if len(rows) < sample.count:
            views = [view[rows] for view in views]
        labels = label_rows(task, targets)
        labels = _filled(labels, labels.nanmean(0).nan_to_num())

        if tied:
            weights = pair_weights(targets, *(sample.columns[domain][rows] for domain in tied))
        else:
            weights = _class_weights(task, targets)
        values = [sample.columns[domain][rows] for domain in held_out]
        folds = _folds_of_values(task, labels, values)
        holds_out_values = folds is not None
        if folds is None:
            folds = _folds_of_sources(task, labels, sample.groups()[rows])
        losses = partial(_clip_losses, task, targets)
        examples = Examples(views, labels, weights / weights.mean(), folds, losses, isinstance(task, Regression))
        return cls(rows, targets, examples, holds_out_values, bool(tied))

    @property
    def is_held_out(self) -> bool:
        """Whether there are folds to hold out."""
        return len(self.examples.folds.unique()) > 1

    def merit(self, task: Task, logits: Tensor) -> float:
        """Return the task's score of `logits` `[views, clips, labels]`, negated if lower is better."""
        # A metric takes no weights, so each clip is repeated as often as its weight says.
        ends = self.examples.weights.double().cumsum(0)
        steps = torch.arange(len(ends), dtype=torch.float64) + 0.5
        rows = torch.searchsorted(ends, steps).clamp(max=len(ends) - 1)
        score = task.score(logits[:, rows].flatten(0, 1), torch.cat([self.targets[rows]] * len(logits)))
        return score if task.higher_is_better else -score

    def lacks_clips_of(self, task: Task, clips: Clips) -> bool:
        """Say whether there are more labelled clips to learn from.

        The weights of pairs are known for the sample only, so with those it has to do.
        """
        if self.evens_out_pairs or clips.targets is None:
            return False
        return int(task.labelled(task.targets(clips.targets)).sum()) > len(self.rows)


def is_clearly_better(merit: float, other_merit: float) -> bool:
    """Say whether a merit is ahead of another by more than a few clips' luck."""
    return merit > other_merit + _CLEAR_LEAD * abs(other_merit)


def moments_of_all_clips(
    runner: Runner, clips: Clips, examples: Examples, depths: Sequence[int], omega: Omega
) -> list[Moments]:
    """Return the moments of these depths from one more pass. The copies' noise stays that of `examples`.

    Only sums are kept, so memory does not grow with the clips.
    """
    task = runner.task
    label_mean = examples.labels.mean(0)
    sums: dict[int, Tensor] = {}
    batches = runner.stream(
        clips.loader, [omega], ["depths"], [task.key], logits=False, transform=clips.transform, title="Depths"
    )
    for batch in batches:
        targets = batch.columns[task.key]
        labels = _filled(label_rows(task, targets), label_mean)
        weights = _class_weights(task, targets)
        for depth in depths:
            sums[depth] = sums.get(depth, 0) + clip_sums(batch.depths[0][:, depth].double(), labels, weights)
    sums = runner.hardware.summed(sums)
    return [Moments.of(sums[depth], examples.moments(depth).noise) for depth in depths]


def label_covariance_of_all_clips(task: Task, clips: Clips, examples: Examples) -> Tensor:
    """Return the covariance of the labels that goes with `moments_of_all_clips`."""
    assert clips.targets is not None
    label_mean = examples.labels.mean(0)
    sums = torch.zeros(())
    for targets in task.targets(clips.targets).split(SAMPLED_CLIPS):
        labels = _filled(label_rows(task, targets), label_mean)
        sums = sums + clip_sums(labels.double(), labels[:, :0], _class_weights(task, targets))
    return Moments.of(sums, torch.zeros(())).covariance


def folds_of_groups(groups: Tensor, labels: Tensor | None = None) -> Tensor:
    """Deal whole groups out to the folds, class by class, so that each class lies in several."""
    group_of_clip = _in_order_of_appearance(groups)
    class_of_group = torch.zeros_like(group_of_clip.unique())
    if labels is not None:
        class_of_group.scatter_reduce_(0, group_of_clip, labels.argmax(1), "amax")
    turn_of_group = class_of_group.argsort(stable=True).argsort()
    return (turn_of_group % FOLDS)[group_of_clip]


def _in_order_of_appearance(groups: Tensor) -> Tensor:
    """Number the groups anew, so that the folds do not depend on what they are called."""
    names, positions = groups.unique(return_inverse=True)
    first_rows = torch.full_like(names, len(groups)).scatter_reduce(0, positions, torch.arange(len(groups)), "amin")
    return first_rows.argsort().argsort()[positions]


def _folds_of_values(task: Task, labels: Tensor, domain_values: Sequence[Tensor]) -> Tensor | None:
    """Hold out the values of the first domain that allows it, since the user will meet new ones."""
    for values in domain_values:
        folds = folds_of_groups(values, labels)
        known_values = values[values >= 0].unique()
        if len(known_values) >= _FEWEST_VALUES_TO_HOLD_OUT and _are_usable(task, folds, labels):
            return folds
    return None


def _folds_of_sources(task: Task, labels: Tensor, groups: Tensor) -> Tensor:
    """Hold out groups, or else single clips. With one clip a class, nothing can be held out."""
    for units in (groups, torch.arange(len(labels))):
        folds = folds_of_groups(units, labels)
        if _are_usable(task, folds, labels):
            return folds
    return torch.zeros_like(groups)


def _are_usable(task: Task, folds: Tensor, labels: Tensor) -> bool:
    if len(folds.unique()) < 2:
        return False
    if not isinstance(task, Classification):
        return True
    counts = labels.new_zeros(FOLDS, labels.shape[1]).index_add_(0, folds, labels)
    is_in_other_folds = counts < counts.sum(0)
    return bool((counts * is_in_other_folds).sum() >= _LEARNABLE_SHARE * counts.sum())


def _filled(labels: Tensor, label_mean: Tensor) -> Tensor:
    """An unknown tag or number takes its mean, which pulls the regression in no direction."""
    return torch.where(labels.isnan(), label_mean, labels)


def _class_weights(task: Task, targets: Tensor) -> Tensor:
    """Return each clip's weight, which is 0 if it has no label."""
    weights = task.labelled(targets).float()
    if isinstance(task, Classification) and task.class_weights is not None:
        return weights * task.class_weights.cpu()[targets.clamp(min=0)]
    return weights


def _clip_losses(task: Task, targets: Tensor, scores: Tensor) -> Tensor:
    if isinstance(task, Tagging) and task.class_weights is not None:
        return task.clip_losses(scores, targets, task.class_weights.cpu())
    return task.clip_losses(scores, targets)
