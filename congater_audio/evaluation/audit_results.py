"""The result of an audit, with its advice, tables and page."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from ..files import StrPath
from .figures import Line, Panel, draw_panels
from .maps import EmbeddingMap
from .report import Report, Slider
from .tables import TextTable, cell, percent, shortened, spelt, table_of
from .ties import Tie

_NOTABLE_GAP = 0.1


@dataclass(frozen=True)
class AuditResult:
    """What `audit` found. Leakage, chance and scores are shares from 0 to 1; `_low` and `_high` bound 95% intervals."""

    table: pd.DataFrame
    """`layer`, `place`, `domain`, `leakage`, `chance` and `is_clear`. Blocks count from 1; the embedding comes last."""
    scores: pd.DataFrame
    """The task's `score` on the `clips` of each `domain` and `value`. Empty without a head or without labels."""
    metric: str | None
    """What `score` is."""
    ties: dict[str, Tie]
    """By domain: how well the label alone has `predicted` it, `chance`, and whether the difference `is_clear`."""
    notes: list[str]
    maps: dict[str, EmbeddingMap] = field(repr=False)

    @property
    def advice(self) -> list[str]:
        """One sentence for each domain."""
        return [self._advice(domain, rows) for domain, rows in self._by_domain().items()]

    def show(self) -> None:
        """Print the advice, the tables and the notes."""
        self._report().show()

    def save(self, path: StrPath) -> Path:
        """Write everything as one self-contained HTML page."""
        return self._report().save_page(path)

    def _report(self) -> Report:
        layers, sliders = self._by_domain(), []
        for domain, found in self.maps.items():
            rows = table_of("", layers[domain], {"name": "", "leakage": "", "chance": ""}).rows
            captions = ["{}: leakage {}, chance {}".format(*row) for row in rows]
            sliders.append(Slider(domain, found, "Layer", captions, len(captions) - 1))
        figures = {"leakage by layer": self._figure}
        return Report(f"Audit of {', '.join(layers)}", self.advice, [*self._tables()], self.notes, figures, sliders)

    def _by_domain(self) -> dict[str, pd.DataFrame]:
        names = ("block " + self.table["layer"].astype(str)).where(self.table["place"] == "block", "embedding")
        return dict(list(self.table.assign(name=names).groupby("domain", sort=False)))

    def _advice(self, domain: str, rows: pd.DataFrame) -> str:
        last, clear = rows.iloc[-1], rows[rows["is_clear"]]
        reads = f"{percent(last['leakage'])} against {percent(last['chance'])} by chance"
        if not len(clear):
            return f"No layer clearly leaks {domain} (the embedding reads {reads}), so audit more clips or skip it."
        peak = clear.loc[clear["leakage"].idxmax()]
        inside = f"{peak['name']} reads {percent(peak['leakage'])}, so use --layer if you take frames from there"
        if not last["is_clear"]:
            return f"The embedding does not clearly leak {domain} ({reads}), but {inside}."
        if (tie := self.ties.get(domain)) is not None and tie.is_clear:
            return (
                f"The embedding leaks {domain} ({reads}), but the label alone gives {percent(tie.predicted)}, so train "
                "gates with this domain as --conditional, or removal will cost accuracy."
            )
        deeper = f"; {inside}" if peak["leakage"] > last["leakage"] + _NOTABLE_GAP else ""
        return f"The embedding leaks {domain} ({reads}), so train gates for it{deeper}."

    def _tables(self) -> Iterator[TextTable]:
        for domain, rows in self._by_domain().items():
            headings = {"name": "layer", "leakage": "leakage (95% interval)", "chance": "chance"}
            yield table_of(f"Leakage of {domain}", rows, headings, intervals=True)
        for domain, rows in self.scores.groupby("domain", sort=False) if len(self.scores) else ():
            metric = self.metric or "score"
            headings = {"value": domain, "clips": "clips", metric: f"{spelt(metric)} (95% interval)"}
            named = rows.rename(columns=lambda column, metric=metric: column.replace("score", metric))
            title = f"{spelt(metric).capitalize()} by {domain}"
            yield shortened(table_of(title, named, headings, intervals=True), "the result's scores")
        if self.ties:
            cells = [
                [domain, cell("leakage", tie.predicted), cell("chance", tie.chance), "yes" if tie.is_clear else "no"]
                for domain, tie in self.ties.items()
            ]
            yield TextTable("Ties to the label", ["domain", "from the label alone", "chance", "tied"], cells)

    def _figure(self) -> Figure:
        panels = []
        for domain, rows in self._by_domain().items():
            ticks = {layer: str(layer) for layer in rows["layer"]} | {rows["layer"].max(): "emb."}
            line = Line("best probe", rows, "layer", "leakage")
            panels.append([Panel(f"Leakage of {domain}", "block", "balanced accuracy, %", [line], ticks)])
        return draw_panels(panels, width=8)
