"""The result of a sweep, with its tables and figures."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ..files import StrPath
from ..measures.intervals import suffixed
from ..tasks.base import Task
from ..tasks.scores import metric_in_words
from .figures import Panel, Trace, axis_name, draw_grid, draw_panels
from .maps import EmbeddingMap
from .report import OMEGA_TERM, Report, Slider, report_files
from .tables import TextTable, print_report, table_of
from .verdict import Turning
from .wording import capitalised, cell, keep_names, with_bounds, with_unit

SWEEP_FILES = report_files("sweep", "grid.png", "grid.pdf")
"""What `SweepResult.save` writes. Its `check` refuses a folder before the sweep has taken any time."""

# A table with a column for each ω still fits a terminal of 80 characters.
_MOST_OMEGAS_ACROSS = 6

_TERMS = {
    **OMEGA_TERM,
    "Seen, unseen": "Values of the domain, such as microphones, that the training had, and those that it did not have.",
    "Removed": "The share of the leakage above chance that is gone, compared with ω = 0.",
    "Variance left": "How much of the embedding's other content, apart from the domain, is still there.",
}


@dataclass(frozen=True)
class SweepResult:
    """What `sweep` measured. `table` has one row for each setting of ω, and its scores are shares from 0 to 1.

    Below, `accuracy` stands for `metric`, d for a domain, and k for a column of `keep`.

    | Column | Meaning |
    | --- | --- |
    | `omega[d]` | The dial's position |
    | `accuracy`, `accuracy_change` | The task's score, and its change from ω = 0 |
    | `accuracy[d seen]`, `accuracy[d unseen]`, `accuracy[d=value]` | The score on some of the clips |
    | `accuracy_constant`, also with those brackets | What the best answer that ignores the audio scores there |
    | `worst_recall[d]` | The lowest recall of any pair of a label and a value |
    | `leakage[d]`, `chance[d]` | The highest of each probe's `leakage_PROBE[d]`, and what guessing gives |
    | `removed[d]` | The share of the leakage above chance that is gone |
    | `deviation_leakage[d]` | In a sweep of frames, the leakage of their standard deviations |
    | `kept` | The share of the embedding's other variance that is left. Reports call it "variance left" |
    | `fidelity` | The mean cosine between a clip's embedding and that at ω = 0 |
    | `readable[k]`, `kept[k]` | How well a probe reads k, and the share of that which is left from ω = 0 |

    Names with `_low` and `_high` bound 95% intervals. No name begins with a user's text, so a
    spreadsheet runs none as a formula.
    """

    table: pd.DataFrame
    domains: tuple[str, ...]
    """The domains whose ω was turned."""
    metric: str | None
    """The name of the task's score, or None if there is none."""
    grid: bool
    notes: list[str] = field(default_factory=list)
    """How the figures were measured. A model card publishes these and `warnings`, so neither names a value."""
    warnings: list[str] = field(default_factory=list)
    maps: dict[str, EmbeddingMap] = field(default_factory=dict, repr=False)
    """What the page draws along each domain's line."""
    unmeasured: dict[str, str] = field(default_factory=dict)
    """For each domain whose removal could not be measured, a sentence that says why. `warnings` has it too."""
    worst_pairs: dict[str, list[str]] = field(default_factory=dict, repr=False)
    """For each domain and row of `table`, the label, the value and the clips behind `worst_recall[d]`."""
    learnt_nothing: str | None = None
    """If at no ω the head is clearly better than a constant answer, the sentences that say so."""
    constant_name: str = field(default=Task.constant_name, repr=False)
    """What reports call the answer that ignores the audio."""
    compensating: tuple[str, ...] = ()
    """Those of `domains` whose dials make up for a recorder, and hide nothing."""

    def line(self, domain: str) -> pd.DataFrame:
        """Return the rows in which only this domain's ω is turned, in rising order."""
        other_dials = [f"omega[{other}]" for other in self.domains if other != domain]
        others_are_off = (self.table[other_dials] == 0).all(axis=1)
        return self.table[others_are_off].sort_values(f"omega[{domain}]")

    def together(self) -> pd.DataFrame:
        """Return the rows in which all domains have the same ω, in rising order."""
        dials = [f"omega[{domain}]" for domain in self.domains]
        all_agree = self.table[dials].nunique(axis=1) == 1
        return self.table[all_agree].sort_values(dials[0])

    def removed(self, domain: str) -> float:
        """Return the share of the leakage above chance that is gone at the highest ω, or NaN if it is `unmeasured`."""
        return float(self.line(domain).iloc[-1].get(f"removed[{domain}]", math.nan))

    @property
    def verdict(self) -> list[str]:
        """For each domain, which ω hides it, which is best for the task, and what that costs.

        A head that has learnt nothing gets no advice, but only `learnt_nothing`.
        """
        if self.learnt_nothing:
            return [self.learnt_nothing]
        if len(self.table) == 1:
            return []
        paragraphs = [self._turning(domain).verdict(self.unmeasured.get(domain)) for domain in self.domains]
        if len(self.domains) > 1:
            paragraphs.append(self._turning_together().verdict_together(self.domains))
        return list(filter(None, paragraphs))

    @property
    def headlines(self) -> list[str]:
        """For each domain, what its highest ω does to the task's score; or else `learnt_nothing`."""
        if self.learnt_nothing:
            return [self.learnt_nothing]
        turnings = [self._turning(domain) for domain in self.domains]
        return [turning.headline() for turning in turnings if turning.is_scored]

    def doubts(self) -> list[str]:
        """List what speaks against each dial's highest ω. They are among the `warnings`."""
        doubts = []
        for domain in self.domains:
            turning = self._turning(domain)
            if self.learnt_nothing:  # a change in such a head's score is no reason for any ω
                turning = replace(turning, metric="")
            doubts += turning.doubts()
        return doubts

    def show(self, *, brief: bool = False) -> None:
        """Print the verdict, the tables, the notes and the warnings.

        Args:
            brief: Print only one table for each domain, the first note and the warnings. It goes with `headlines`.
        """
        if not brief:
            self._report().show()
            return
        tables = [self._line_table(domain) for domain in self.domains]
        warnings = [f"Warning: {warning}" for warning in self._further_warnings()]
        print_report(tables, [*self.notes[:1], *warnings])

    def save(self, folder: StrPath, *, inputs: Iterable[object] = ()) -> list[Path]:
        """Write `sweep.csv`, the page `sweep.html`, and the figure as `sweep.png` and `sweep.pdf`.

        A grid adds `grid.png` and `grid.pdf`. The files replace those of an earlier sweep all together.
        Any other file of such a name is refused, and so is any of the paths in `inputs`.
        """
        return self._report().save(folder, SWEEP_FILES, self.table, {}, inputs)

    def _further_warnings(self) -> list[str]:
        """Leave out the warning that a report already opens with."""
        return [warning for warning in self.warnings if warning != self.learnt_nothing]

    def _turning(self, domain: str) -> Turning:
        erases = domain not in self.compensating
        return Turning(self.line(domain), domain, self.metric or "", self.constant_name, erases)

    def _turning_together(self) -> Turning:
        return Turning(self.together(), self.domains[0], self.metric or "", self.constant_name, erases=True)

    def _report(self) -> Report:
        tables = [self._line_table(domain) for domain in self.domains]
        if len(self.domains) > 1:
            tables.append(self._together_table())
        for domain in self.domains:
            tables += self._detail_tables(domain)
        figures = {"sweep": self._curves}
        if self.grid:
            figures["grid"] = self._heat_maps
        sliders = [Slider(domain, self.maps[domain], "ω", self._captions(domain)) for domain in self.maps]
        title = f"Sweep of {', '.join(self.domains)}"
        return Report(title, self.verdict, tables, self.notes, figures, _TERMS, sliders, self._further_warnings())

    def _captions(self, domain: str) -> list[str]:
        """Write the text under the map's slider for each ω."""
        turning = self._turning(domain)
        names = {
            turning.column("leakage"): "leakage",
            turning.column("chance"): "chance",
            turning.metric: metric_in_words(self.metric),
        }
        captions = []
        for _, row in turning.rows.iterrows():
            figures = [f"{name} {with_unit(row, column)}" for column, name in names.items() if column in row]
            captions.append(", ".join([f"ω = {row[turning.column('omega')]:g}", *figures]))
        return captions

    def _line_table(self, domain: str) -> TextTable:
        turning = self._turning(domain)
        headings = {turning.column("omega"): "ω", turning.metric: metric_in_words(self.metric)}
        if turning.has_both_kinds_of_value:
            headings[turning.score_on("seen")] = "seen"
            headings[turning.score_on("unseen")] = "unseen"
        headings[turning.column("leakage")] = "leakage"
        headings[turning.column("deviation_leakage")] = "in deviations"
        headings[turning.column("chance")] = "chance"
        if turning.erases:
            headings[turning.column("removed")] = "removed"
        headings |= self._survivor_headings()
        caption = self._at_highest_omega(turning)
        if len(self.table) == 1:  # otherwise the verdict says it
            caption = f"{caption} {turning.constant()}".strip()
        return table_of(f"Turning {domain}", turning.rows, headings, caption=caption)

    def _at_highest_omega(self, turning: Turning) -> str:
        """Give the main figures of a line's last row with their intervals."""
        figures = []
        if turning.erases and turning.domain in self.unmeasured:
            was_probed = turning.column("leakage") in turning.rows
            figures.append("no clear leakage to remove" if was_probed else "removal not measured")
        names = {
            turning.column("removed"): "removed",
            "kept": "variance left",
            f"{self.metric}_change": f"change in {metric_in_words(self.metric)}",
        }
        if not turning.erases:
            del names[turning.column("removed")]
        for column, name in names.items():
            if pd.notna(turning.last.get(column)):
                figures.append(f"{name} {with_bounds(turning.last, column)}")
        return f"At ω = {turning.last[turning.column('omega')]:g}, with 95% intervals: {'; '.join(figures)}."

    def _survivor_headings(self) -> dict[str, str]:
        """Name the columns that show what else the embedding still holds."""
        headings = {f"readable[{name}]": name for name in keep_names(self.table)}
        return headings | {"kept": "variance left"}

    def _together_table(self) -> TextTable:
        turning = self._turning_together()
        headings = {turning.column("omega"): "ω", turning.metric: metric_in_words(self.metric)}
        headings |= {f"leakage[{domain}]": f"leakage of {domain}" for domain in self.domains}
        headings |= self._survivor_headings()
        return table_of("Turning all together", turning.rows, headings, caption=turning.constant())

    def _detail_tables(self, domain: str) -> Iterator[TextTable]:
        """Yield the tables of the worst pair, of each value and of each label, at a few values of ω."""
        line = self.line(domain)
        stride = math.ceil(len(line) / _MOST_OMEGAS_ACROSS)
        positions = {*range(0, len(line), stride), len(line) - 1}
        rows = line.iloc[sorted(positions)]
        omega = f"omega[{domain}]"
        if domain in self.worst_pairs:
            pairs = [self.worst_pairs[domain][row] for row in rows.index]
            headings = {omega: "ω", f"worst_recall[{domain}]": "recall", "pair": "pair"}
            caption = "Recall is the share of the pair's clips that the head gets right."
            yield table_of(f"The worst pair of label and {domain}", rows.assign(pair=pairs), headings, caption=caption)

        score_title = f"{capitalised(metric_in_words(self.metric))} by {domain}"
        for title, heading, prefix in (
            (score_title, domain, f"{self.metric}[{domain}="),
            (f"Recall by class, turning {domain}", "class", "recall["),
            (f"Average precision by tag, turning {domain}", "tag", "average_precision["),
        ):
            if any(column.startswith(prefix) for column in rows):
                yield self._transposed(title, heading, prefix, rows.set_index(omega))

    def _transposed(self, title: str, heading: str, prefix: str, by_omega: pd.DataFrame) -> TextTable:
        """Make a row of each column that starts with `prefix`, so that thirty recorders fit as well as three."""
        columns = [column for column in by_omega if column.startswith(prefix)]
        header = [heading, *(f"ω {omega:g}" for omega in by_omega.index)]
        lines = []
        for column in columns:
            name = column.removeprefix(prefix).removesuffix("]")
            lines.append([name, *(cell(column, value) for value in by_omega[column])])
        caption = ""
        constants = [suffixed(column, "_constant") for column in columns]
        if constants[0] in by_omega:
            header.append("constant")
            caption = f"The last column is what {self.constant_name} gets."
            for line, column in zip(lines, constants, strict=True):
                line.append(cell(column, by_omega[column].iloc[0]))
        return TextTable(title, header, lines, caption).shortened("the CSV")

    def _curves(self) -> Figure:
        groups = [self._panels(self._turning(domain), [domain], domain) for domain in self.domains]
        if len(self.domains) > 1:
            groups.append(self._panels(self._turning_together(), self.domains, "all dials"))
        return draw_panels(groups)

    def _panels(self, turning: Turning, domains: Sequence[str], dial_name: str) -> list[Panel]:
        """Show the task beside the leakage. What else survives is shown if `keep` asks, or if there is no task."""
        omega = turning.column("omega")
        xlabel = f"ω of {dial_name}"

        def trace(label: str, column: str) -> Trace:
            return Trace(label, turning.rows, omega, column)

        title = "The task"
        scores = [trace("all clips", turning.metric)]
        if len(domains) == 1 and turning.score_on("unseen") in turning.rows:
            scores = [trace(f"{kind} {turning.domain}", turning.score_on(kind)) for kind in ("unseen", "seen")]
            title += " on unseen and seen values" if turning.has_both_kinds_of_value else " on unseen values"
        task = Panel(title, xlabel, axis_name(turning.metric), scores, turning.constant())

        leaks = [trace(domain, f"leakage[{domain}]") for domain in domains]
        leaks += [trace(f"{domain}, in deviations", f"deviation_leakage[{domain}]") for domain in domains]
        subtitle = "How well a new probe reads it from the embeddings."
        leakage = Panel(f"Leakage of {' and '.join(domains)}", xlabel, "balanced accuracy, %", leaks, subtitle)

        survivors = [trace(name, f"kept[{name}]") for name in keep_names(self.table)]
        if turning.is_scored and not survivors:
            return [task, leakage]
        survivors.append(trace("other variance", "kept"))
        return [task, leakage, Panel("What else is left", xlabel, "share of that at ω = 0, %", survivors)]

    def _heat_maps(self) -> Figure:
        titles = {f"leakage[{domain}]": f"Leakage of {domain}, %" for domain in self.domains}
        if self.metric:
            titles[self.metric] = capitalised(axis_name(self.metric))
        else:
            titles["kept"] = "Variance left, %"
        across, up = self.domains
        return draw_grid(self.table, across, up, titles)
