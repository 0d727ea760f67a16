"""The result of a comparison, with its verdict, table and figure."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ..files import StrPath
from ..tasks.base import Task
from ..tasks.scores import metric_in_words
from .figures import Panel, Trace, axis_name, draw_panels
from .report import OMEGA_TERM, Report, report_files
from .tables import TextTable, table_of
from .wording import capitalised, keep_names, percent, with_bounds, with_unit

NO_GATE = "no gate"
DIAL = "dial"
COMPARISON_FILES = report_files("compare", "compare.md", "compare.tex")
"""What `Comparison.save` writes. Its `check` refuses a folder before the comparison has taken any time."""

_TERMS = {
    **OMEGA_TERM,
    "LEACE": "The least change to the embeddings after which all values of the domain have the same mean. "
    "With LDA, only the directions that separate the classes then remain.",
    "Principal axes": "Only the directions with the most variance remain, as many as the dial leaves open.",
    "Centring": "Each value's own mean is subtracted. Unlike the others, it must know each test clip's value.",
}
_VERIFICATION_TERM = {
    "Equal error rate": "How often a check of whether two clips share their value goes wrong. "
    "Higher hides more, and 50 is chance."
}


@dataclass(frozen=True)
class Comparison:
    """What `compare` measured. `table` has one row for each `method` and `omega`, which is NaN for a baseline.

    Below, d stands for a domain and k for a column of `keep`. Figures are shares from 0 to 1, and
    names with `_low` and `_high` bound 95% intervals.

    | Column | Meaning |
    | --- | --- |
    | `needs_domain` | Whether the method must know the test clips' domain |
    | `score` | The `metric` of a new linear head |
    | `score_constant` | What the best answer that ignores the audio scores |
    | `leakage[d]`, `chance[d]`, `removed[d]` | As in a sweep |
    | `equal_error_rate[d]` | Of speaker verification, if the folds left out the values of d |
    | `readable[k]` | How well a linear probe reads k |
    """

    table: pd.DataFrame
    domains: tuple[str, ...]
    metric: str
    notes: list[str]
    """How the figures were measured."""
    constant_name: str = Task.constant_name
    """What reports call the answer that ignores the audio."""

    @property
    def verdict(self) -> list[str]:
        """For each domain, the dial at its highest ω beside the baseline that removes most."""
        table = self._shown_table()
        paragraphs = [self._verdict_on(domain, table) for domain in self.domains]
        ungated = self.table.iloc[0]
        if not ungated["score_low"] > ungated["score_constant"]:
            paragraphs.append(
                "Without a gate, a linear head has learnt nothing that these clips can tell from luck. So the scores "
                "do not say what each method costs. Check the labels, or use more clips."
            )
        return paragraphs

    def show(self) -> None:
        """Print the verdict, the table and the notes."""
        self._report().show()

    def save(self, folder: StrPath, *, inputs: Iterable[object] = ()) -> list[Path]:
        """Write `compare.csv`, the table as `.md` and `.tex`, the figure as `.png` and `.pdf`, and the page.

        The files replace those of an earlier comparison all together. Any other file of such a name is
        refused, and so is any of the paths in `inputs`.
        """
        table = self._text_table()
        texts = {"compare.md": table.markdown(), "compare.tex": table.latex()}
        return self._report().save(folder, COMPARISON_FILES, self.table, texts, inputs)

    def _shown_table(self) -> pd.DataFrame:
        """Return the table with the score under its metric's name, which says how it is written."""
        suffixes = ("", "_low", "_high", "_constant")
        table = self.table.rename(columns={f"score{suffix}": self.metric + suffix for suffix in suffixes})
        remarks = table["needs_domain"].map({True: " (needs the test's domain)", False: ""})
        return table.assign(method=table["method"] + remarks)

    def _constant(self) -> str:
        score = with_unit(self._shown_table().iloc[0], f"{self.metric}_constant")
        return f"{capitalised(self.constant_name)} gets {score}."

    def _verdict_on(self, domain: str, table: pd.DataFrame) -> str:
        leakage = f"leakage[{domain}]"
        removed = f"removed[{domain}]"
        ungated = table.iloc[0]
        opening = (
            f"Without a gate, a probe reads {domain} at {percent(ungated[leakage])}, where chance is "
            f"{percent(ungated[f'chance[{domain}]'])}, and the task's {metric_in_words(self.metric)} is "
            f"{with_bounds(ungated, self.metric, unit=True)}. {self._constant()}"
        )
        if pd.isna(ungated[removed]):
            return f"{opening}\nThere is no clear leakage, so removal cannot be judged."

        def outcome(row: pd.Series) -> str:
            return f"removes {percent(row[removed])}, and scores {with_bounds(row, self.metric, unit=True)}"

        dial = table[table["omega"].notna()].iloc[-1]
        rivals = table[table["omega"].isna() & ~table["needs_domain"]]
        rival = rivals.loc[rivals[leakage].idxmin()]
        return (
            f"{opening}\nAt ω = {dial['omega']:g} the dial {outcome(dial)}. "
            f"The baseline that removes most is {rival['method']}: it {outcome(rival)}."
        )

    def _text_table(self) -> TextTable:
        headings = {"method": "method", "omega": "ω", self.metric: metric_in_words(self.metric)}
        headings |= {f"readable[{name}]": name for name in keep_names(self.table)}
        chances = []
        for domain in self.domains:
            headings[f"leakage[{domain}]"] = f"leakage of {domain}"
            headings[f"equal_error_rate[{domain}]"] = "equal error rate"
            chances.append(f"Chance for {domain} is {percent(self.table[f'chance[{domain}]'].iloc[0])}.")
        caption = " ".join([self._constant(), *chances])
        return table_of(
            "Each method, with 95% intervals", self._shown_table(), headings, caption=caption, intervals=True
        )

    def _report(self) -> Report:
        title = f"Removing {', '.join(self.domains)}: the dial and its baselines"
        terms = _TERMS
        if any(column.startswith("equal_error_rate") for column in self.table):
            terms = _TERMS | _VERIFICATION_TERM
        return Report(title, self.verdict, [self._text_table()], self.notes, {"compare": self._figure}, terms)

    def _figure(self) -> Figure:
        table = self._shown_table()
        dial = table[table["omega"].notna()]
        baselines = table[table["omega"].isna()]
        groups = []
        for domain in self.domains:
            leakage = f"leakage[{domain}]"
            leakage_axis = f"leakage of {domain}, %"
            methods = [Trace(DIAL, dial, leakage, self.metric)]
            for method, row in baselines.groupby("method", sort=False):
                methods.append(Trace(method, row, leakage, self.metric))
            hint = "Higher and further left is better."
            trade_off = Panel("The task against leakage", leakage_axis, axis_name(self.metric), methods, hint)
            along_the_dial = Panel("Leakage along the dial", "ω", leakage_axis, [Trace(DIAL, dial, "omega", leakage)])
            groups.append([trade_off, along_the_dial])
        return draw_panels(groups)
