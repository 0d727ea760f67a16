"""The head's figures in a sweep: its score on all clips, on each value of a domain, and on each label.

The sweep's table has a row for each setting of ω. Here a "column" is one of that table's, such as
`accuracy[device=phone]`, and `rows` are always positions of clips.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..measures.folds import is_known
from ..measures.intervals import Statistic, suffixed, with_interval
from ..runtime.collected import Collected
from ..tasks.base import LabelTask, Task
from ..tasks.classes import Classification, accuracy, balanced_accuracy
from ..tasks.scores import score_head
from .wording import Names, name_of

# With fewer, a single clip moves a pair's recall by 25 points or more.
_FEW_CLIPS = 5


class HeadFigures(NamedTuple):
    """The head's figures at one setting of ω."""

    cells: dict[str, float]
    """This setting's figures, by column."""
    worst_pairs: dict[str, str]
    """For each domain, the words for the pair behind the cell `worst_recall[domain]`."""
    learnt_nothing: str | None
    """A warning for the user if the score may be luck, and otherwise None."""


class _Pairs(NamedTuple):
    """The combinations of a class and a domain's value that occur."""

    rows: Tensor
    """The clips that have both."""
    pair_of_row: Tensor
    """For each of those clips, the position of its pair in `codes` and `counts`."""
    codes: Tensor
    """Each pair's class and value."""
    counts: Tensor


class HeadScorer:
    """Scores the head's logits at each setting of ω, beside those at ω = 0 and beside a constant answer.

    Args:
        task: A task with a head.
        clips: The clips' targets and domain codes, and their logits at ω = 0 as the first setting.
        groups: Each clip's group, such as its source recording. Intervals resample whole groups.
        domains: The domains by whose values the clips are scored.
        seen: The codes that the training had, by domain. A domain is missing if they are not known.
        names: The names behind the codes.
        per_class: Whether each label is scored too.
        seed: For the intervals.
    """

    def __init__(
        self,
        task: Task,
        clips: Collected,
        groups: Tensor,
        domains: Sequence[str],
        seen: Mapping[str, Collection[int]],
        names: Names,
        per_class: bool,
        seed: int,
    ) -> None:
        self.task = task
        self.groups = groups
        self.names = names
        self.per_class = per_class
        self.seed = seed
        self.targets = clips.columns[task.key]
        self.score_at_zero = task.scorer(clips.logits[0], self.targets)

        # Both map a column of the table to the rows that it scores.
        self.seen_and_unseen: dict[str, Tensor] = {}
        self.single_values: dict[str, Tensor] = {}
        self.pairs: dict[str, _Pairs] = {}
        for domain in domains:
            codes = clips.columns[domain]
            if domain in seen:
                self.seen_and_unseen |= self._seen_and_unseen(domain, codes, seen[domain])
            for code in codes[is_known(codes)].unique().tolist():
                column = f"{task.metric_name}[{domain}={name_of(names, domain, code)}]"
                self.single_values[column] = (codes == code).nonzero()[:, 0]
            if isinstance(task, Classification) and (is_known(codes) & is_known(self.targets)).any():
                self.pairs[domain] = _pairs_of(self.targets, codes)
        self.constants = self._constant_scores()

    def figures(self, logits: Tensor) -> HeadFigures:
        """Score the logits of one setting."""
        metric = self.task.metric_name
        score = score_head(self.task, logits, self.targets, self.groups, self.seed)
        scorer = self.task.scorer(logits, self.targets)
        cells = {metric: score.value, f"{metric}_low": score.low, f"{metric}_high": score.high}
        cells |= self._change(metric, scorer, torch.arange(len(logits)))
        if self.task.metric is balanced_accuracy:  # the plain figure is the one that other papers report
            labelled = self.task.labelled(self.targets)
            cells["accuracy"] = accuracy(logits[labelled], self.targets[labelled])
        for column, rows in self.seen_and_unseen.items():
            cells |= self._with_interval(column, scorer, rows)
            cells |= self._change(column, scorer, rows)
        cells |= {column: scorer(rows) for column, rows in self.single_values.items()}

        worst_pairs = {}
        for domain in self.pairs:
            cells[f"worst_recall[{domain}]"], worst_pairs[domain] = self._worst_pair(domain, logits)
        if self.per_class:
            cells |= self._per_label(logits)
        return HeadFigures(cells | self.constants, worst_pairs, score.learnt_nothing)

    def notes(self) -> Iterator[str]:
        """Yield what a reader must know to judge these figures."""
        if self.task.metric is balanced_accuracy and self.task.labelled(self.targets).any():
            counts = torch.bincount(self.targets[is_known(self.targets)])
            yield (
                f"The commonest class has {counts.max() / counts.sum():.0%} of the clips. "
                "The score is balanced accuracy, which counts every class equally."
            )
        for domain, pairs in self.pairs.items():
            small_pairs = int((pairs.counts < _FEW_CLIPS).sum())
            if small_pairs:
                yield (
                    f"Of the {len(pairs.counts):,} pairs of label and {domain}, {small_pairs:,} have under "
                    f"{_FEW_CLIPS} clips. Those count too, so a single clip can decide the worst pair."
                )

    def _seen_and_unseen(self, domain: str, codes: Tensor, seen: Collection[int]) -> dict[str, Tensor]:
        is_seen = torch.isin(codes, torch.tensor(list(seen), dtype=torch.long))
        rows_by_column = {}
        for name, mask in (("seen", is_seen), ("unseen", is_known(codes) & ~is_seen)):
            if mask.any():
                rows_by_column[f"{self.task.metric_name}[{domain} {name}]"] = mask.nonzero()[:, 0]
        return rows_by_column

    def _constant_scores(self) -> dict[str, float]:
        """Score the answer that ignores the audio and is best for each column's own clips."""
        if self.task.constant_logits(self.targets) is None:
            return {}
        all_clips = {self.task.metric_name: torch.arange(len(self.targets))}
        scores = {}
        for column, rows in (all_clips | self.seen_and_unseen | self.single_values).items():
            scores[suffixed(column, "_constant")] = self.task.constant_score(self.targets[rows])
        return scores

    def _with_interval(self, column: str, statistic: Statistic, rows: Tensor) -> dict[str, float]:
        """Return the statistic of the clips `rows`, with the bounds from resampling only those."""
        return with_interval(column, lambda positions: statistic(rows[positions]), self.groups[rows], self.seed)

    def _change(self, column: str, scorer: Statistic, rows: Tensor) -> dict[str, float]:
        """Return the score less that at ω = 0. Each resample scores the same clips at both settings."""

        def change(drawn_rows: Tensor) -> float:
            return scorer(drawn_rows) - self.score_at_zero(drawn_rows)

        return self._with_interval(suffixed(column, "_change"), change, rows)

    def _worst_pair(self, domain: str, logits: Tensor) -> tuple[float, str]:
        """Return the lowest recall of any pair, and that pair in words. Among equals, the largest is named.

        A head that takes a shortcut through the domain fails on the rare pairs, and the mean hardly shows that.
        """
        pairs = self.pairs[domain]
        is_right = logits.argmax(1)[pairs.rows] == self.targets[pairs.rows]
        recalls = torch.bincount(pairs.pair_of_row, is_right.double()) / pairs.counts
        is_lowest = recalls == recalls.min()
        worst = pairs.counts.where(is_lowest, 0).argmax()
        label_code, value_code = pairs.codes[worst].tolist()
        label = name_of(self.names, self.task.key, label_code)
        value = name_of(self.names, domain, value_code)
        count = int(pairs.counts[worst])
        noun = "clip" if count == 1 else "clips"
        return recalls[worst].item(), f"{label} on {value}, {count:,} {noun}"

    def _per_label(self, logits: Tensor) -> dict[str, float]:
        if not isinstance(self.task, LabelTask):
            return {}
        labelled = self.task.labelled(self.targets)
        cells = {}
        for code, score in self.task.per_label(logits[labelled], self.targets[labelled]).items():
            cells[f"{self.task.per_label_name}[{name_of(self.names, self.task.key, code)}]"] = score
        return cells


def _pairs_of(classes: Tensor, codes: Tensor) -> _Pairs:
    rows = (is_known(classes) & is_known(codes)).nonzero()[:, 0]
    by_clip = torch.stack([classes[rows], codes[rows]], 1)
    pairs, pair_of_row, counts = by_clip.unique(dim=0, return_inverse=True, return_counts=True)
    return _Pairs(rows, pair_of_row, pairs, counts)
