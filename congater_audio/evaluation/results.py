"""The result of a sweep, with its tables and figures."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ..files import StrPath
from .figures import Line, Panel, axis_name, draw_grid, draw_panels
from .maps import EmbeddingMap
from .report import Report, Slider
from .tables import TextTable, cell, shortened, spanned, spelt, table_of
from .verdict import kept_columns, verdict_on, verdict_together

_MOST_SETTINGS_ACROSS = 6


@dataclass(frozen=True)
class SweepResult:
    """One row of `table` for each setting of ω. Scores are shares from 0 to 1.

    With `accuracy` standing for `metric`, the columns are `omega[d]` for each domain d; `accuracy`; its
    `accuracy_change` from ω = 0; `accuracy[d seen]`, `accuracy[d unseen]` and `accuracy[d=value]`; `worst_recall[d]`;
    `leakage[d]`, the highest of each probe's `leakage_PROBE[d]`; `chance[d]`; `removed[d]`; `kept`; `fidelity`; and
    `readable[k]` and `kept[k]` for each kept column k. Names with `_low` and `_high` bound 95% intervals. A sweep of
    frames adds `deviation_leakage[d]`.

    No name begins with a user's text, so a spreadsheet runs none as a formula.
    """

    table: pd.DataFrame
    domains: tuple[str, ...]
    """The domains whose ω was turned."""
    metric: str | None
    grid: bool
    notes: list[str] = field(default_factory=list)
    """How the figures were measured, where that differs from the usual."""
    warnings: list[str] = field(default_factory=list)
    maps: dict[str, EmbeddingMap] = field(default_factory=dict, repr=False)
    """What the page draws along each domain's line."""
    unmeasured: dict[str, str] = field(default_factory=dict)
    """For each domain whose removal could not be measured, a sentence that says why. `warnings` has it too."""
    worst_pairs: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """For each domain and row of `table`, the label and value behind `worst_recall[d]`."""

    def line(self, domain: str) -> pd.DataFrame:
        """The rows in which only this domain's ω is turned, in rising order."""
        others = [f"omega[{other}]" for other in self.domains if other != domain]
        return self.table[(self.table[others] == 0).all(axis=1)].sort_values(f"omega[{domain}]")

    def together(self) -> pd.DataFrame:
        """The rows in which all domains have the same ω, in rising order."""
        omegas = self.table[[f"omega[{domain}]" for domain in self.domains]]
        return self.table[omegas.nunique(axis=1) == 1].sort_values(omegas.columns[0])

    def removed(self, domain: str) -> float:
        """The share of the above-chance leakage that is gone at the domain's highest ω; NaN if it is `unmeasured`."""
        return float(self.line(domain).iloc[-1].get(f"removed[{domain}]", math.nan))

    @property
    def verdict(self) -> list[str]:
        """For each domain, which ω to use for hiding it, which for the task, and what that costs."""
        if len(self.table) == 1:
            return []
        each = [verdict_on(self.line(name), name, self.metric, self.unmeasured.get(name)) for name in self.domains]
        together = [verdict_together(self.together(), self.domains, self.metric)] if self.domains[1:] else []
        return [text for text in (*each, *together) if text]

    def show(self) -> None:
        """Print the verdict, the tables, the notes and the warnings."""
        self._report().show()

    def save(self, folder: StrPath) -> list[Path]:
        """Write `sweep.csv`, the page `sweep.html`, and as PNG and PDF the figures `sweep` and, for a grid, `grid`."""
        return self._report().save(folder, "sweep", self.table)

    def _report(self) -> Report:
        tables = [*(line_table(self, domain) for domain in self.domains), *self._other_tables()]
        figures = {"sweep": self._lines} | ({"grid": self._heat_maps} if self.grid else {})
        sliders = [Slider(domain, found, "ω", self._captions(domain)) for domain, found in self.maps.items()]
        title = f"Sweep of {', '.join(self.domains)}"
        return Report(title, self.verdict, tables, self.notes, figures, sliders, self.warnings)

    def _captions(self, domain: str) -> list[str]:
        names = {f"omega[{domain}]": "ω =", f"leakage[{domain}]": "leakage", f"chance[{domain}]": "chance"}
        _, header, rows = table_of("", self.line(domain), names | {self.metric or "": spelt(self.metric)})
        return [", ".join(map("{} {}".format, header, row)) for row in rows]

    def _other_tables(self) -> Iterator[TextTable]:
        if len(self.domains) > 1:
            headings = {f"omega[{self.domains[0]}]": "ω", self.metric or "": spelt(self.metric)}
            headings |= {f"leakage[{domain}]": f"leakage {domain}" for domain in self.domains}
            yield table_of("Turning all together", self.together(), headings | _kept_headings(self.table))
        for domain in self.domains:
            line = self.line(domain)
            line = line.iloc[sorted({*range(0, len(line), -(-len(line) // _MOST_SETTINGS_ACROSS)), len(line) - 1})]
            if domain in self.worst_pairs:
                headings = {f"omega[{domain}]": "ω", f"worst_recall[{domain}]": "recall", "pair": "pair"}
                named = line.assign(pair=[self.worst_pairs[domain][row] for row in line.index])
                yield table_of(f"The worst pair of label and {domain}", named, headings)
            # Values run down the page, so that thirty recorders fit as well as three.
            header = [f"ω {omega:g}" for omega in line[f"omega[{domain}]"]]
            for prefix, title, name in (
                (f"{self.metric}[{domain}=", f"{spelt(self.metric).capitalize()} by {domain}", domain),
                ("recall[", f"Recall by class, turning {domain}", "class"),
                ("average_precision[", f"Average precision by tag, turning {domain}", "tag"),
            ):
                columns = [column for column in line if column.startswith(prefix)]
                if rows := [[one[len(prefix) : -1], *(cell(one, value) for value in line[one])] for one in columns]:
                    yield shortened(TextTable(title, [name, *header], rows), "the CSV")

    def _lines(self) -> Figure:
        rows = [self._panels(self.line(domain), [domain], domain) for domain in self.domains]
        return draw_panels(rows + ([self._panels(self.together(), self.domains, "all")] if rows[1:] else []))

    def _panels(self, rows: pd.DataFrame, domains: Sequence[str], turned: str) -> list[Panel]:
        omega, score, across = f"omega[{domains[0]}]", self.metric or "kept", f"ω of {turned}"
        leakage = [Line(domain, rows, omega, f"leakage[{domain}]") for domain in domains]
        leakage += [Line(f"{name}, in deviations", rows, omega, f"deviation_leakage[{name}]") for name in domains]
        task = [Line("all clips", rows, omega, self.metric or "")]
        for domain in domains:
            if all(f"{score}[{domain} {part}]" in rows for part in ("seen", "unseen")):  # or one is all the clips
                task += [Line(f"{one} {domain}", rows, omega, f"{score}[{domain} {one}]") for one in ("seen", "unseen")]
        kept = [Line(name, rows, omega, f"kept[{name}]") for name in kept_columns(rows)]
        trade = [Line(domain, rows, f"leakage[{domain}]", score, omega) for domain in domains]
        return [
            Panel(f"Leakage, turning {turned}", across, "balanced accuracy, %", leakage),
            Panel("The task", across, axis_name(score), task),
            Panel("What is kept", across, "kept, %", [Line("variance", rows, omega, "kept"), *kept]),
            Panel("Score against leakage", "leakage, %", axis_name(score), trade),
        ]

    def _heat_maps(self) -> Figure:
        titles, score = {f"leakage[{name}]": f"Leakage of {name}, %" for name in self.domains}, self.metric or "kept"
        across, up = self.domains
        return draw_grid(self.table, across, up, titles | {score: axis_name(score).capitalize()})


def _kept_headings(table: pd.DataFrame) -> dict[str, str]:
    return {f"readable[{name}]": name for name in kept_columns(table)} | {"kept": "kept", "fidelity": "fidelity"}


def line_table(result: SweepResult, domain: str) -> TextTable:
    """Under its title, removal stands with its interval, what is kept, and what it costs."""
    metric, line = result.metric or "", result.line(domain)
    headings = {f"omega[{domain}]": "ω", metric: spelt(metric)}
    if f"{metric}[{domain} unseen]" in line:
        headings |= {f"{metric}[{domain} {part}]": part for part in ("seen", "unseen")}
    names = {"leakage": "leakage", "deviation_leakage": "in deviations", "chance": "chance", "removed": "removed"}
    headings |= {f"{figure}[{domain}]": name for figure, name in names.items()} | _kept_headings(line)
    last = line.iloc[-1]
    parts = {f"removed[{domain}]": "removed", "kept": "kept", f"{metric}_change": f"change in {spelt(metric)}"}
    figures = [f"{name} {spanned(last, column)}" for column, name in parts.items() if pd.notna(last.get(column))]
    if domain in result.unmeasured:
        figures.insert(0, "no clear leakage to remove" if f"leakage[{domain}]" in line else "removal not measured")
    title = f"Turning {domain}\nAt ω = {last[f'omega[{domain}]']:g}, with 95% intervals: {'; '.join(figures)}"
    return table_of(title, line, headings)
