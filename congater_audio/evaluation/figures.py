"""Figures of a result's table: panels of lines with their intervals, and heat maps for a grid."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..measures.intervals import bounded
from .tables import is_share, printable, spelt

COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#222222", "#b8b000", "#7b3fb0", "#8c8c8c"]
# Lines that coincide all stay visible: each has its own dashes and an open marker of its own shape.
_MARKERS, _DASHES = "osD^vPX", ("-", (0, (4, 2)), (0, (6, 2, 1, 2)), (0, (2, 2)))
_MOST_NUMBERED_CELLS = 11


class Line(NamedTuple):
    """The column `y` of `rows` against `x`. `marks` names the column whose values label its first, middle and last."""

    label: str
    rows: pd.DataFrame
    x: str
    y: str
    marks: str = ""


class Panel(NamedTuple):
    """Lines whose columns are missing are left out, and so is a panel without any."""

    title: str
    xlabel: str
    ylabel: str
    lines: Sequence[Line]
    ticks: Mapping[int, str] | None = None


def axis_name(column: str) -> str:
    return spelt(column.partition("[")[0]) + (", %" if is_share(column) else "")


def draw_panels(rows: Sequence[Sequence[Panel]], width: float = 4.0) -> Figure:
    def drawn(panel: Panel) -> list[Line]:
        return [line for line in panel.lines if line.x in line.rows and line.y in line.rows]

    rows = [[panel for panel in row if drawn(panel)] for row in rows]
    across = max(map(len, rows))
    figure = Figure(figsize=(width * across, 3.9 * len(rows)), layout="constrained")
    for down, row in enumerate(rows):
        for position, panel in enumerate(row, 1):
            axes = figure.add_subplot(len(rows), across, down * across + position)
            handles = [_draw(axes, line, number) for number, line in enumerate(drawn(panel))]
            labels = [printable(line.label) for line in drawn(panel)]
            if len(labels) > 1:  # below the axes, where it covers nothing
                place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17), "ncols": 3}
                axes.legend(handles, labels, frameon=False, fontsize="small", columnspacing=1, **place)
            axes.set(title=printable(panel.title), xlabel=printable(panel.xlabel), ylabel=printable(panel.ylabel))
            axes.grid(alpha=0.25)
            axes.margins(0.08)
            if panel.ticks:
                axes.set_xticks(list(panel.ticks), list(panel.ticks.values()))
    return figure


def _scaled(rows: pd.DataFrame, column: str) -> pd.Series:
    return rows[column] * (100 if is_share(column) else 1)


def _draw(axes: Axes, line: Line, number: int) -> Line2D:
    _, rows, x, y, marks = line
    colour, across, up = COLOURS[number % len(COLOURS)], _scaled(rows, x), _scaled(rows, y)
    dashes = _DASHES[number % len(_DASHES)] if len(rows) > 1 else ""
    marker, size = _MARKERS[number % len(_MARKERS)], 4 + min(number, 4)
    (handle,) = axes.plot(across, up, color=colour, linestyle=dashes, marker=marker, markersize=size, fillstyle="none")
    if bounded(y)[1] in rows:
        low, high = (_scaled(rows, bound) for bound in bounded(y)[1:])
        if bounded(x)[1] in rows:
            axes.vlines(across, low, high, color=colour, alpha=0.3)
            axes.hlines(up, *(_scaled(rows, bound) for bound in bounded(x)[1:]), color=colour, alpha=0.3)
        else:
            axes.fill_between(across, low, high, color=colour, alpha=0.12, linewidth=0)
    for name, values, mark in ((x, across, axes.axvline), (y, up, axes.axhline)):
        if name.partition("[")[0] == "leakage" and values.notna().any():
            mark(100 * rows[name.replace("leakage", "chance", 1)].max(), color=colour, linestyle=":", linewidth=1)
    for row in {0, len(rows) // 2, len(rows) - 1} if marks and not number else ():
        place = across.iloc[row], up.iloc[row]
        text = f"ω = {rows[marks].iloc[row]:g}"
        axes.annotate(text, place, xytext=(4, -11), textcoords="offset points", fontsize=8, color=colour)
    return handle


def draw_grid(table: pd.DataFrame, across: str, up: str, titles: Mapping[str, str]) -> Figure:
    """A heat map of each of the columns in `titles` that the table has, over the ω of two domains."""
    titles = {column: title for column, title in titles.items() if column in table}
    figure = Figure(figsize=(5.4 * len(titles), 4.6), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, len(titles), squeeze=False)[0], titles.items(), strict=True):
        cells = table.assign(value=_scaled(table, column))
        cells = cells.pivot(index=f"omega[{up}]", columns=f"omega[{across}]", values="value")
        image = axes.imshow(cells, origin="lower", aspect="auto", cmap="magma" if "[" in column else "viridis")
        figure.colorbar(image, ax=axes)
        ticks = range(0, len(cells), -(-len(cells) // _MOST_NUMBERED_CELLS))
        axes.set_xticks(ticks, [f"{cells.columns[tick]:g}" for tick in ticks])
        axes.set_yticks(ticks, [f"{cells.index[tick]:g}" for tick in ticks])
        axes.set(title=title, xlabel=f"ω {across}", ylabel=f"ω {up}")
        for y, x in itertools.product(ticks if len(cells) <= _MOST_NUMBERED_CELLS else (), repeat=2):
            value = cells.iat[y, x]
            text, colour = f"{value:.{1 if is_share(column) else 2}f}", "k" if image.norm(value) > 0.6 else "w"
            axes.text(x, y, text, ha="center", va="center", fontsize=7, color=colour)
    return figure
