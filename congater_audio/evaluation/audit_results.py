"""The result of an audit, with its advice, tables and page."""

from dataclasses import dataclass, field
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from ..files import StrPath
from .diagnosis import Tie
from .figures import STYLE
from .maps import EmbeddingMap
from .page import Slider, png_of, write_page
from .tables import TextTable, cell, print_report

_NOTABLE_GAP = 0.1
_MOST_VALUES_SHOWN = 50


@dataclass(frozen=True)
class AuditResult:
    """What `audit` found. Leakage, chance and scores are shares from 0 to 1; `_low` and `_high` bound 95% intervals."""

    table: pd.DataFrame
    """`layer`, `place`, `domain`, `leakage` and `chance`. Blocks count from 1, and the embedding follows the last."""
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
        """Print the tables, the notes and the advice."""
        print_report(self._tables(), [*self.notes, *self.advice])

    def save(self, path: StrPath) -> Path:
        """Write everything as one self-contained HTML page."""
        layers = self._by_domain()
        with matplotlib.rc_context(STYLE):
            figure = png_of(_leakage_by_layer(layers))
        sliders = [
            Slider(
                domain, found, "Layer", [_caption(row) for _, row in layers[domain].iterrows()], len(found.points) - 1
            )
            for domain, found in self.maps.items()
        ]
        return write_page(
            path,
            f"Audit of {', '.join(layers)}",
            summary=self.advice,
            figures={"Leakage by layer": figure},
            sliders=sliders,
            tables=self._tables(),
            notes=self.notes,
        )

    def _by_domain(self) -> dict[str, pd.DataFrame]:
        return dict(list(self.table.groupby("domain", sort=False)))

    def _advice(self, domain: str, rows: pd.DataFrame) -> str:
        last, peak = rows.iloc[-1], rows.loc[rows["leakage"].idxmax()]
        reads = f"{last['leakage']:.0%} against {last['chance']:.0%} by chance"
        if not peak["leakage_low"] > peak["chance"]:
            return f"No layer clearly leaks {domain} (the embedding reads {reads}), so audit more clips or skip it."
        inside = f"block {peak['layer']} reads {peak['leakage']:.0%}, so use --layer if you take frames from there"
        if not last["leakage_low"] > last["chance"]:
            return f"The embedding does not clearly leak {domain} ({reads}), but {inside}."
        if (tie := self.ties.get(domain)) is not None and tie.is_clear:
            return (
                f"The embedding leaks {domain} ({reads}), but the label alone gives {tie.predicted:.0%}, so train "
                "gates with this domain as --conditional, or removal will cost accuracy."
            )
        deeper = f"; {inside}" if peak["leakage"] > last["leakage"] + _NOTABLE_GAP else ""
        return f"The embedding leaks {domain} ({reads}), so train gates for it{deeper}."

    def _tables(self) -> list[TextTable]:
        tables = []
        for domain, rows in self._by_domain().items():
            cells = [
                [_place(row), *_with_interval(row, "leakage", "leakage"), cell("chance", row["chance"])]
                for _, row in rows.iterrows()
            ]
            tables.append(TextTable(f"Leakage of {domain}", ["layer", "leakage", "95% interval", "chance"], cells))
        for domain, rows in self.scores.groupby("domain", sort=False) if len(self.scores) else ():
            metric = self.metric or ""
            cells = [
                [row["value"], str(row["clips"]), *_with_interval(row, "score", metric)]
                for _, row in rows.head(_MOST_VALUES_SHOWN).iterrows()
            ]
            cells += [[f"({len(rows) - len(cells):,} more)"]] if len(rows) > len(cells) else []
            name = metric.replace("_", " ")
            tables.append(TextTable(f"{name.capitalize()} by {domain}", [domain, "clips", name, "95% interval"], cells))
        if self.ties:
            cells = [
                [domain, cell("leakage", tie.predicted), cell("chance", tie.chance), "yes" if tie.is_clear else "no"]
                for domain, tie in self.ties.items()
            ]
            tables.append(TextTable("Ties to the label", ["domain", "from the label alone", "chance", "tied"], cells))
        return tables


def _place(row: pd.Series) -> str:
    return f"block {row['layer']}" if row["place"] == "block" else "embedding"


def _caption(row: pd.Series) -> str:
    return f"{_place(row)}: leakage {cell('leakage', row['leakage'])}, chance {cell('chance', row['chance'])}"


def _with_interval(row: pd.Series, column: str, kind: str) -> list[str]:
    value, low, high = (cell(kind, row[column + end]) for end in ("", "_low", "_high"))
    return [value, f"{low} to {high}"]


def _leakage_by_layer(layers: dict[str, pd.DataFrame]) -> Figure:
    figure = Figure(figsize=(8, 3 * len(layers)), layout="constrained")
    for (domain, rows), (axes,) in zip(layers.items(), figure.subplots(len(layers), squeeze=False), strict=True):
        layer = rows["layer"]
        axes.plot(layer, 100 * rows["leakage"], "o-", markersize=4, label="best probe")
        axes.fill_between(
            layer, 100 * rows["leakage_low"], 100 * rows["leakage_high"], alpha=0.15, label="95% interval"
        )
        axes.axhline(100 * rows["chance"].iloc[0], color="grey", linestyle="--", label="chance")
        axes.set_xticks(layer, [*map(str, layer.iloc[:-1]), "emb."])
        axes.set(title=f"Leakage of {domain}", xlabel="block", ylabel="balanced accuracy, %", ylim=(0, 102))
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
    return figure
