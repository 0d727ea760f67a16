"""The result of a comparison, with its verdict, tables and figure."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ..files import StrPath
from .figures import Line, Panel, axis_name, draw_panels
from .report import Report
from .tables import percent, spanned, spelt, table_of
from .verdict import kept_columns

NO_GATE, DIAL = "no gate", "dial"


@dataclass(frozen=True)
class Comparison:
    """One row of `table` for each `method` and `omega`, which is NaN for a baseline.

    The other columns are `needs_domain`; `score`, which is the `metric`; for each domain d `leakage[d]`, `chance[d]`
    and `removed[d]`; `equal_error_rate[d]` if folds left out its values; and `readable[k]` for each kept column k. They
    are shares from 0 to 1, and names with `_low` and `_high` bound 95% intervals.
    """

    table: pd.DataFrame
    domains: tuple[str, ...]
    metric: str
    notes: list[str]

    @property
    def verdict(self) -> list[str]:
        """For each domain, the dial at its highest ω beside the baseline that removes most without its values."""
        table, metric, found = self._named(), self.metric, []
        plain, dial = table.iloc[0], table[table["omega"].notna()].iloc[-1]
        for domain in self.domains:
            leakage, chance, removed = (f"{name}[{domain}]" for name in ("leakage", "chance", "removed"))
            rival = table.loc[table[table["omega"].isna() & ~table["needs_domain"]][leakage].idxmin()]
            ours, theirs = (f"{percent(row[removed])}, and scores {spanned(row, metric)}" for row in (dial, rival))
            rest = f"At ω = {dial['omega']:g} the dial removes {ours}. The baseline that removes most is "
            rest += f"{rival['method']}: it removes {theirs}."
            found.append(
                f"Without a gate, {spelt(metric)} is {spanned(plain, metric)}, and a probe reads {domain} at "
                f"{percent(plain[leakage])}, where chance is {percent(plain[chance])}. "
                + (rest if pd.notna(plain[removed]) else "That is no clear leakage, so removal cannot be judged.")
            )
        return found

    def show(self) -> None:
        """Print the verdict, the table and the notes."""
        self._report().show()

    def save(self, folder: StrPath) -> list[Path]:
        """Write `compare` as `.csv`, the table as `.md` and `.tex`, the figure as `.png` and `.pdf`, and `.html`."""
        (table,) = (report := self._report()).tables
        return report.save(folder, "compare", self.table, {"md": table.markdown(), "tex": table.latex()})

    def _named(self) -> pd.DataFrame:
        """With the score under its metric's name, which says how it is shown."""
        marks = self.table["needs_domain"].map({True: " (needs the test's domain)", False: ""})
        table = self.table.rename(columns={f"score{end}": self.metric + end for end in ("", "_low", "_high")})
        return table.assign(method=table["method"] + marks)

    def _report(self) -> Report:
        headings = {"method": "method", "omega": "ω", self.metric: spelt(self.metric)}
        headings |= {f"readable[{name}]": name for name in kept_columns(self.table)}
        for domain in self.domains:
            headings |= {
                f"leakage[{domain}]": f"leakage of {domain}",
                f"equal_error_rate[{domain}]": "equal error rate",
            }
        table = table_of("With 95% intervals", self._named(), headings, intervals=True)
        title = f"Removing {', '.join(self.domains)}: the dial and its baselines"
        return Report(title, self.verdict, [table], self.notes, {"compare": self._figure})

    def _figure(self) -> Figure:
        table, rows = self._named(), []
        dial, others = table[table["omega"].notna()], table[table["omega"].isna()].groupby("method", sort=False)
        for domain in self.domains:
            leakage, name = f"leakage[{domain}]", f"leakage of {domain}, %"
            trade = [Line(DIAL, dial, leakage, self.metric, "omega")]
            trade += [Line(method, row, leakage, self.metric) for method, row in others]
            rows.append(
                [
                    Panel("The dial", "ω", name, [Line(DIAL, dial, "omega", leakage)]),
                    Panel("Score against leakage", name, axis_name(self.metric), trade),
                ]
            )
        return draw_panels(rows, width=5)
