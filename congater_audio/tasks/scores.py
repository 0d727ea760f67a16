"""A head's score beside what a constant answer gets, and how scores are put into words."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..measures.intervals import bootstrap_interval
from .base import Task

# A head that knows nothing beats all of 19 shuffles of its own answers once in 20 times.
_SHUFFLES = 19


def direction(metric: str | None) -> int:
    """Return 1 if a higher score is better, −1 if a lower one is, and 0 if the metric's name does not say."""
    name = metric or ""
    if name.endswith(("accuracy", "precision", "recall", "r_squared")):
        return 1
    if name.endswith(("error_rate", "error", "loss")):
        return -1
    return 0


def is_percentage(metric: str) -> bool:
    """Say whether a metric is a share, which reports show in percent."""
    return metric.endswith(("accuracy", "precision", "recall", "error_rate"))


def metric_in_words(metric: str | None) -> str:
    """Spell a metric's name as a sentence would."""
    return (metric or "").replace("r_squared", "R²").replace("_", " ")


def score_in_words(metric: str, score: float, *, unit: bool = True) -> str:
    """Write a score with the digits, and the unit, that suit its metric."""
    if not is_percentage(metric):
        return f"{score:z.3f}"
    if unit:
        return f"{score:z.1%}"
    return f"{100 * score:z.1f}"


@dataclass(frozen=True)
class Score:
    """A head's score on some clips. As a string, it is the score beside that of a constant answer."""

    metric: str
    value: float
    low: float
    high: float
    """With `low`, the 95% interval."""
    constant: float
    """What the best answer that ignores the audio scores. It is NaN if the task has none."""
    constant_name: str
    clips: int
    may_be_luck: bool
    """Whether a head that knows nothing could have scored this."""

    def __str__(self) -> str:
        low = score_in_words(self.metric, self.low, unit=False)
        high = score_in_words(self.metric, self.high, unit=False)
        text = f"{metric_in_words(self.metric)} {score_in_words(self.metric, self.value)} ({low} to {high})"
        if math.isnan(self.constant):
            return text
        return f"{text}, where {self.constant_name} gets {score_in_words(self.metric, self.constant)}"

    @property
    def learnt_nothing(self) -> str | None:
        """The sentences to print instead of any advice on ω, if the head has learnt nothing."""
        if not self.may_be_luck:
            return None
        return (
            f"The head has learnt nothing that these {self.clips:,} clips can tell from luck: it has {self}. "
            "Check the labels, or use more clips, before choosing ω."
        )


def score_head(task: Task, logits: Tensor, targets: Tensor, groups: Tensor | None = None, seed: int = 0) -> Score:
    """Score a head's logits, and find out whether they are any better than a constant answer.

    They are better if the score's whole interval lies beyond the constant answer's score, and if the
    score falls whenever the answers are shuffled among the clips. The second test matters for rare
    tags, on which random scores get a higher average precision than constant ones.

    Args:
        task: A task with a head.
        logits: The head's outputs, on the CPU.
        targets: The clips' targets, as `task.targets` gives them. Unlabelled clips are left out.
        groups: Each clip's source. The interval resamples whole groups.
        seed: For the resamples and the shuffles.
    """
    if groups is None:
        groups = torch.arange(len(targets))
    scorer = task.scorer(logits, targets)
    value = scorer(torch.arange(len(targets)))
    low, high = bootstrap_interval(scorer, groups, seed)
    constant = task.constant_score(targets)
    labelled = task.labelled(targets)

    sign = direction(task.metric_name)
    may_be_luck = False
    if sign and math.isfinite(constant) and _differ(targets[labelled]):
        worst = low if sign > 0 else high
        beats_constant = sign * worst > sign * constant
        may_be_luck = not (beats_constant and _beats_shuffles(task, logits[labelled], targets[labelled], seed))
    return Score(task.metric_name, value, low, high, constant, task.constant_name, int(labelled.sum()), may_be_luck)


def _differ(targets: Tensor) -> bool:
    """Clips that all have the same label cannot show what a head has learnt."""
    targets = targets.nan_to_num()
    return bool((targets != targets[:1]).any())


def _beats_shuffles(task: Task, logits: Tensor, targets: Tensor, seed: int) -> bool:
    sign = direction(task.metric_name)
    real_score = task.score(logits, targets)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(_SHUFFLES):
        shuffled = targets[torch.randperm(len(targets), generator=generator)]
        if sign * task.score(logits, shuffled) >= sign * real_score:
            return False
    return True
