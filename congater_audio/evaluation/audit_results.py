"""The result of an audit, with its advice, tables and page."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ..files import StrPath
from ..measures.intervals import suffixed
from ..tasks.base import Task
from ..tasks.scores import direction, metric_in_words
from .figures import Panel, Trace, axis_name, draw_panels
from .maps import EmbeddingMap
from .report import Report, Slider
from .tables import TextTable, table_of
from .ties import Tie
from .wording import capitalised, cell, is_share, percent, with_unit

# Leakage within ten points of the embedding's is no news about a block.
_NOTABLE_LEAKAGE = 0.1
# The best of many layers leads by a little through luck alone, and so little is not worth new gates.
_NOTABLE_CHANGE = 0.02

_TERMS = {
    "Layers": "The input is what enters the first block. The embedding is what the model's head reads.",
    "Seen, unseen": "Values of the domain, such as microphones, that a new head learnt from, and those left out.",
}


@dataclass(frozen=True)
class AuditResult:
    """What `audit` found. Figures are shares from 0 to 1, and names with `_low` and `_high` bound 95% intervals.

    Blocks count from 1 in the column `layer`, and the embedding has the number after the last block.
    """

    table: pd.DataFrame
    """Leakage, with the columns `layer`, `place`, `domain`, `leakage`, `chance` and `is_clear`."""
    scores: pd.DataFrame
    """The `score` of the model's own head on the `clips` of each `domain` and `value`, beside `score_constant`.

    It is empty without a head or without labels.
    """
    metric: str | None
    """What `score` is in `scores`."""
    ties: dict[str, Tie]
    """For each domain, how well the label alone predicts it."""
    notes: list[str]
    """How the figures were measured."""
    maps: dict[str, EmbeddingMap] = field(repr=False)
    by_depth: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The scores of a new linear head on each `layer`, from 0 for the first block's input. It is empty without labels.

    `score[seen]` is on the values of the `domain` that the head learnt from, and `score[unseen]` on
    those left out. Each has a `score_constant`. `score_change[from seen]` is the second less the first,
    and `score_change[from embedding]` is the layer's lead over the embedding on unseen values.
    """
    depth_metric: str | None = None
    """What `score` is in `by_depth`."""
    constant_name: str = field(default=Task.constant_name, repr=False)
    """What reports call the answer that ignores the audio."""
    learnt_nothing: str | None = None
    """If the model's own head is not clearly better than a constant answer, the sentences that say so."""

    @property
    def advice(self) -> list[str]:
        """For each domain, whether the task needs gates, and whether hiding the domain does."""
        paragraphs = []
        for domain in self._domains:
            lines = [self._advice_for_the_task(domain), self._advice_for_hiding(domain)]
            paragraphs.append("\n".join(filter(None, lines)))
        return paragraphs

    def show(self) -> None:
        """Print the advice, the tables and the notes."""
        self._report().show()

    def save(self, path: StrPath, *, inputs: Iterable[object] = ()) -> Path:
        """Write everything as one HTML page that needs no other file.

        It replaces an earlier page. Any other file is refused, and so is any of the paths in `inputs`.
        """
        return self._report().save_page(path, inputs)

    @property
    def _domains(self) -> list[str]:
        return list(self.table["domain"].unique())

    def _leakage_rows(self, domain: str) -> pd.DataFrame:
        return _with_layer_names(self.table[self.table["domain"] == domain])

    def _depth_rows(self, domain: str) -> pd.DataFrame:
        if self.by_depth.empty:
            return self.by_depth
        rows = self.by_depth[self.by_depth["domain"] == domain]
        return _with_metric(_with_layer_names(rows), str(self.depth_metric))

    def _constant(self, row: pd.Series) -> str:
        return f"{capitalised(self.constant_name)} gets {with_unit(row, f'{self.depth_metric}_constant[unseen]')}."

    def _advice_for_the_task(self, domain: str) -> str:
        rows = self._depth_rows(domain)
        if rows.empty:
            return ""
        metric = str(self.depth_metric)
        sign = direction(metric)
        seen = f"{metric}[seen]"
        unseen = f"{metric}[unseen]"
        embedding = rows.iloc[-1]
        constant = self._constant(embedding)
        if not any(_is_beyond(row, seen, row[suffixed(seen, "_constant")], sign) for _, row in rows.iterrows()):
            return f"A new head learns nothing from any layer, so the harm of {domain} cannot be judged. {constant}"

        notable = _NOTABLE_CHANGE
        if not is_share(metric):
            notable *= abs(embedding[seen])
        scores = (
            f"A new head on the embedding has {metric_in_words(metric)} {with_unit(embedding, seen)} on seen "
            f"values and {with_unit(embedding, unseen)} on unseen ones."
        )
        lead = f"{metric}_change[from embedding]"
        best = rows.loc[(sign * rows[lead]).idxmax()]
        if _is_beyond(best, lead, 0, sign) and abs(best[lead]) >= notable:
            return (
                f"Train gates for {domain}, since they can read a layer that carries over better. {scores} "
                f"A head on {_in_a_sentence(best)} has {with_unit(best, unseen)} on unseen ones. {constant}"
            )
        drop = f"{metric}_change[from seen]"
        if _is_beyond(embedding, drop, 0, -sign) and abs(embedding[drop]) >= notable:
            return (
                f"New values of {domain} harm the task, and no other layer is clearly better. {scores} {constant} "
                "Train on more values, or adapt to each new one with a few of its clips."
            )
        return f"These clips do not show that the task needs gates for {domain}. {scores} {constant}"

    def _advice_for_hiding(self, domain: str) -> str:
        rows = self._leakage_rows(domain)
        embedding = rows.iloc[-1]
        reading = f"{percent(embedding['leakage'])} against {percent(embedding['chance'])} by chance"
        leaking = rows[rows["is_clear"]]
        if leaking.empty:
            return f"No layer clearly leaks {domain} (a probe on the embedding reads {reading})."
        peak = leaking.loc[leaking["leakage"].idxmax()]
        on_frames = f"{peak['name']} reads {percent(peak['leakage'])}, so gate that layer if you take frames from it."
        if not embedding["is_clear"]:
            return f"The embedding does not clearly leak {domain} ({reading}), but {on_frames}"

        advice = f"The embedding leaks {domain} ({reading}). If you want to hide it, train gates for it."
        tie = self.ties.get(domain)
        if tie is not None and tie.is_clear:
            return (
                f"{advice} Name it in conditional: the label alone gives {percent(tie.predicted)}, "
                "so removing all of it would cost accuracy."
            )
        if peak["leakage"] > embedding["leakage"] + _NOTABLE_LEAKAGE:
            return f"{advice} A probe on {on_frames}"
        return advice

    def _report(self) -> Report:
        sliders = []
        for domain, embedding_map in self.maps.items():
            captions = []
            for _, row in self._leakage_rows(domain).iterrows():
                captions.append(
                    f"{row['name']}: leakage {with_unit(row, 'leakage')}, chance {with_unit(row, 'chance')}"
                )
            sliders.append(Slider(domain, embedding_map, "the layer", captions, start=len(captions) - 1))
        title = f"Audit of {', '.join(self._domains)}"
        figures = {"the task and the leakage by layer": self._figure}
        warnings = [self.learnt_nothing] if self.learnt_nothing else []
        return Report(title, self.advice, list(self._tables()), self.notes, figures, _TERMS, sliders, warnings)

    def _tables(self) -> Iterator[TextTable]:
        for domain in self._domains:
            if not self._depth_rows(domain).empty:
                yield self._depth_table(domain)
            headings = {"name": "layer", "leakage": "leakage (95% interval)", "chance": "chance"}
            yield table_of(f"Leakage of {domain}", self._leakage_rows(domain), headings, intervals=True)
            if not self.scores.empty:
                yield self._value_table(domain)
        if self.ties:
            yield self._tie_table()

    def _depth_table(self, domain: str) -> TextTable:
        rows = self._depth_rows(domain)
        metric = self.depth_metric
        headings = {"name": "layer", f"{metric}[seen]": "seen values", f"{metric}[unseen]": "unseen values"}
        caption = f"{capitalised(metric_in_words(metric))} of a new linear head on each layer, with 95% intervals. "
        caption += self._constant(rows.iloc[0])
        return table_of(f"The task on unseen values of {domain}", rows, headings, caption=caption, intervals=True)

    def _value_table(self, domain: str) -> TextTable:
        metric = str(self.metric)
        rows = _with_metric(self.scores[self.scores["domain"] == domain], metric)
        headings = {"value": domain, "clips": "clips", metric: f"{metric_in_words(metric)} (95% interval)"}
        caption = "This is the model's own head."
        if rows[f"{metric}_constant"].notna().any():
            headings[f"{metric}_constant"] = "constant"
            caption += f" The last column is what {self.constant_name} gets."
        title = f"{capitalised(metric_in_words(metric))} by {domain}"
        return table_of(title, rows, headings, caption=caption, intervals=True).shortened("the result's scores")

    def _tie_table(self) -> TextTable:
        rows = []
        for domain, tie in self.ties.items():
            verdict = "yes" if tie.is_clear else "no"
            rows.append([domain, cell("leakage", tie.predicted), cell("chance", tie.chance), verdict])
        caption = "How well the label alone predicts each domain. Hiding more than that must cost accuracy."
        return TextTable("Ties to the label", ["domain", "from the label alone", "chance", "tied"], rows, caption)

    def _figure(self) -> Figure:
        groups = []
        for domain in self._domains:
            panels = []
            rows = self._depth_rows(domain)
            if not rows.empty:
                metric = str(self.depth_metric)
                traces = [Trace(f"{kind} values", rows, "layer", f"{metric}[{kind}]") for kind in ("unseen", "seen")]
                title = f"The task by layer and {domain}"
                subtitle = self._constant(rows.iloc[0])
                panels.append(Panel(title, "block", axis_name(metric), traces, subtitle, _ticks(rows)))
            rows = self._leakage_rows(domain)
            traces = [Trace(domain, rows, "layer", "leakage")]
            subtitle = "How well a new probe reads it from each layer."
            panels.append(
                Panel(f"Leakage of {domain}", "block", "balanced accuracy, %", traces, subtitle, _ticks(rows))
            )
            groups.append(panels)
        return draw_panels(groups)


def _with_layer_names(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the column `name`, with "input", "block 1" and so on, and "embedding"."""
    block_names = "block " + rows["layer"].astype(str)
    return rows.assign(name=block_names.where(rows["place"] == "block", rows["place"]))


def _with_metric(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Put the metric's name in place of `score`, since a column's name says how it is written."""
    return rows.rename(columns=lambda column: column.replace("score", metric, 1))


def _is_beyond(row: pd.Series, column: str, mark: float, sign: int) -> bool:
    """Say whether a figure's whole interval lies above `mark`, or below it if `sign` is −1."""
    if sign > 0:
        return row[suffixed(column, "_low")] > mark
    return row[suffixed(column, "_high")] < mark


def _in_a_sentence(row: pd.Series) -> str:
    if row["place"] == "input":
        return "the first block's input"
    return str(row["name"])


def _ticks(rows: pd.DataFrame) -> dict[int, str]:
    """Label both ends of the axis, and at most six blocks between them, so that the labels do not touch."""
    last = rows["layer"].max()
    stride = 1 + (last - 2) // 6
    ticks = {layer: str(layer) for layer in range(stride, last - stride + 1, stride)}
    if rows["layer"].min() == 0:
        ticks[0] = "input"
    ticks[last] = "embedding"
    return ticks
