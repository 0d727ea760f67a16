"""A sweep in plain words: which ω to use, what that costs, and what is doubtful."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from ..measures.intervals import suffixed
from ..tasks.scores import direction, metric_in_words
from .wording import capitalised, cell, is_share, keep_names, percent, with_bounds, with_unit

# A dial that leaves over three quarters of the leakage protects nobody.
_LEAST_REMOVAL = 0.25
# On a large corpus even tiny differences are clear. Those below these sizes are not worth a warning.
_NOTABLE_COST = 0.01
_NOTABLE_LEAKAGE = 0.05


@dataclass(frozen=True)
class Turning:
    """The rows of a sweep along which one dial is turned up from 0, and what can be said of them."""

    rows: pd.DataFrame
    domain: str
    metric: str
    """The column of the task's score. It is empty if there is none."""
    constant_name: str
    erases: bool
    """False for a dial that makes up for a recorder, and so is not meant to hide anything."""

    @property
    def first(self) -> pd.Series:
        """The row of ω = 0."""
        return self.rows.iloc[0]

    @property
    def last(self) -> pd.Series:
        """The row of the highest ω."""
        return self.rows.iloc[-1]

    @property
    def is_scored(self) -> bool:
        """Whether the task has a score."""
        return bool(self.metric) and pd.notna(self.first[self.metric])

    @property
    def has_both_kinds_of_value(self) -> bool:
        """Whether the task was scored both on values that the training had and on unseen ones."""
        return self.score_on("seen") in self.rows and self.score_on("unseen") in self.rows

    def column(self, figure: str) -> str:
        """Name this domain's column of a figure, such as `leakage[device]`."""
        return f"{figure}[{self.domain}]"

    def score_on(self, values: str) -> str:
        """Name the column of the score on the "seen" or the "unseen" values of the domain."""
        return f"{self.metric}[{self.domain} {values}]"

    def verdict(self, unmeasured: str | None) -> str:
        """Say which ω hides the domain and which is best for the task. `unmeasured` says why the first is unknown."""
        lines = [unmeasured or self._how_to_hide(), self._best_for_the_task(), self.constant()]
        return "\n".join(filter(None, lines))

    def verdict_together(self, domains: Sequence[str]) -> str:
        """Say what is removed, and at what cost, if the rows are those in which all `domains` turn together."""
        shares = []
        for domain in domains:
            removed = self.last.get(f"removed[{domain}]")
            if pd.notna(removed):
                shares.append(f"{percent(removed)} of {domain}")
        removal = "no removal was measured"
        if shares:
            removal = f"this much of the leakage is gone: {' and '.join(shares)}"
        return f"With all dials at {self._omega(self.last)}, {removal}. {self._side_effects()}"

    def headline(self) -> str:
        """Say what the highest ω does to the task's score."""
        movement = self._movement(self.last, self.metric)
        effect = f"With {self.domain} at ω = {self._omega(self.last)}, {metric_in_words(self.metric)} {movement}."
        return f"{effect} {self.constant()}".strip()

    def constant(self) -> str:
        """Say what a head would score that ignored the audio. The text is empty if that is not known."""
        column = suffixed(self.metric, "_constant")
        if pd.isna(self.first.get(column)):
            return ""
        score = with_unit(self.first, column)
        sentence = f"{capitalised(self.constant_name)} gets {score}"
        if self.has_both_kinds_of_value:
            on_unseen = with_unit(self.first, suffixed(self.score_on("unseen"), "_constant"))
            if on_unseen != score:
                sentence += f", and {on_unseen} on unseen values"
        return sentence + "."

    def doubts(self) -> list[str]:
        """List what the verdict would leave unsaid about the highest ω."""
        if len(self.rows) == 1:
            return []
        doubts = [self._cost_in_score()]
        if self.erases and pd.notna(self.last.get(self.column("removed"))):
            doubts += [self._weak_removal(), self._mere_shrinking()]
        return list(filter(None, doubts))

    def _omega(self, row: pd.Series) -> str:
        return f"{row[self.column('omega')]:g}"

    def _percent(self, row: pd.Series, figure: str) -> str:
        return percent(row[self.column(figure)])

    def _movement(self, row: pd.Series, score: str) -> str:
        before = with_unit(self.first, score)
        after = with_unit(row, score)
        return f"goes from {before} to {after}, a change of {with_bounds(row, suffixed(score, '_change'))}"

    def _how_to_hide(self) -> str:
        """Advise the highest ω. A lower one closes only some of its directions, so it never really hides more."""
        if not self.erases or self.column("leakage") not in self.rows:
            return ""
        omega = self._omega(self.last)
        after = self._percent(self.last, "leakage")
        if not self.last[self.column("removed_low")] > 0:
            return f"Even ω = {omega} does not clearly hide {self.domain}: a probe reads {after}."
        return (
            f"To hide {self.domain}, use ω = {omega}. A probe then reads {after} instead of "
            f"{self._percent(self.first, 'leakage')}, where chance is {self._percent(self.first, 'chance')}, so "
            f"{self._percent(self.last, 'removed')} of the leakage is gone. {self._side_effects()}"
        )

    def _side_effects(self) -> str:
        effects = []
        if self.is_scored:
            effects.append(f"{metric_in_words(self.metric)} {self._movement(self.last, self.metric)}")
        for name in keep_names(self.rows):
            before = percent(self.first[f"readable[{name}]"])
            after = percent(self.last[f"readable[{name}]"])
            effects.append(f"a probe reads {name} at {after} instead of {before}")
        effects.append(f"{percent(self.last['kept'])} of the embedding's other variance is left")
        return f"At that ω, {'; '.join(effects)}."

    def _best_for_the_task(self) -> str:
        """Judge on the unseen values if there are some, since those are what the dial is to help with."""
        sign = direction(self.metric)
        if not sign or not self.is_scored:
            return ""
        score = self.metric
        goal = metric_in_words(self.metric)
        if self.has_both_kinds_of_value:
            score = self.score_on("unseen")
            goal += f" on unseen values of {self.domain}"
        gains = sign * self.rows[suffixed(score, "_change")]
        least_gains = sign * self.rows[suffixed(score, "_change_low" if sign > 0 else "_change_high")]
        clear_gains = gains[least_gains > 0]
        if clear_gains.empty and not self.erases:  # such a dial is meant for recorders that these clips may lack
            return (
                f"On these clips, no ω is clearly better than 0 for {goal}. "
                f"At ω = {self._omega(self.last)}, it {self._movement(self.last, score)}."
            )
        if clear_gains.empty:
            return f"If only {goal} matters, leave {self.domain} at ω = 0: no other ω is clearly better."
        best = self.rows.loc[clear_gains.idxmax()]
        return (
            f"For {goal}, turn {self.domain} to ω = {self._omega(best)}: it {self._movement(best, score)}. "
            "These clips chose that ω, so confirm it on others."
        )

    def _cost_in_score(self) -> str:
        sign = direction(self.metric)
        if not sign:
            return ""
        cost = -sign * self.last[f"{self.metric}_change"]
        least_cost = -sign * self.last[self.metric + ("_change_high" if sign > 0 else "_change_low")]
        amount = cell(self.metric, cost)
        notable = _NOTABLE_COST
        if is_share(self.metric):
            amount += " points"
        else:
            notable *= abs(self.first[self.metric])
        if not (cost > notable and least_cost > 0):
            return ""
        return (
            f"Turning {self.domain} to {self._omega(self.last)} costs {amount} of {metric_in_words(self.metric)}: "
            f"it {self._movement(self.last, self.metric)}. Use a lower ω, or fit with more open_channels."
        )

    def _weak_removal(self) -> str:
        leakage = self.last[self.column("leakage")]
        chance = self.first[self.column("chance")]
        readings = (
            f"a probe reads {percent(leakage)} at ω = {self._omega(self.last)}, "
            f"{self._percent(self.first, 'leakage')} at ω = 0 and {percent(chance)} by chance"
        )
        still_leaks = self.last[self.column("omega")] == 1 and leakage - chance >= _NOTABLE_LEAKAGE
        if still_leaks and self.last[self.column("removed")] < _LEAST_REMOVAL:
            return f"Removal of {self.domain} has failed: {readings}. Fit with fewer open_channels, or on more clips."
        if not self.last[self.column("removed_low")] > 0:
            return f"Removal of {self.domain} is within noise: {readings}. Sweep more clips to tell."
        if leakage < chance / 2 and self.last[self.column("leakage_high")] < chance:
            return (
                f"Leakage of {self.domain} is far below chance: {readings}. That happens when a value has each "
                "sound only once, and it can cover real leakage. Sweep more clips."
            )
        return ""

    def _mere_shrinking(self) -> str:
        """Whitened probes that read clearly more than plain ones show that the domain was only made small."""
        plain_columns = [self.column("leakage_linear"), self.column("leakage_two_layer")]
        if not all(column in self.rows for column in plain_columns):
            return ""
        plain = self.last[plain_columns].max()
        if not self.last[self.column("leakage_low")] > plain + _NOTABLE_LEAKAGE:
            return ""
        return (
            f"The gates partly hide {self.domain} instead of removing it: probes read {percent(plain)}, but "
            f"{self._percent(self.last, 'leakage')} after whitening. The default objective erases directions."
        )
