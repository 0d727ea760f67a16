"""Drawing a result's table: panels of curves with their intervals, and heat maps for a grid."""

import itertools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..measures.intervals import suffixed
from ..tasks.scores import metric_in_words
from .tables import printable
from .wording import cell, is_share, stem_of

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#222222", "#b8b000", "#7b3fb0", "#8c8c8c"]
"""The first seven are Okabe and Ito's, which colour-blind readers can tell apart."""
_GREY = "#666666"
# Curves that coincide all stay visible, since each has its own dashes and marker.
_MARKERS = "osD^vPX"
_DASHES = ("solid", "dashed", "dashdot", "dotted")

# A page shows the figure about 1,000 pixels wide. With more panels across, their text would be too small.
_PANELS_ACROSS = 2
_PANEL_WIDTH = 5.5
_PANEL_HEIGHT = 4.4
_TITLE_LETTERS = 50
# As a share of a panel's height, this is one line of text.
_LINE_HEIGHT = 0.065
# A grid in steps of 0.1 has 11 cells across. Smaller cells have no room for a number.
_MOST_NUMBERED_CELLS = 11


class Trace(NamedTuple):
    """The column `y` of `rows`, drawn against the column `x`."""

    label: str
    rows: pd.DataFrame
    x: str
    y: str

    @property
    def exists(self) -> bool:
        """Whether the table has anything to draw."""
        return self.x in self.rows and self.y in self.rows and self.rows[self.y].notna().any()


class Panel(NamedTuple):
    """One pair of axes. Traces without figures are left out, and so is a panel without traces."""

    title: str
    xlabel: str
    ylabel: str
    traces: Sequence[Trace]
    subtitle: str = ""
    ticks: Mapping[int, str] | None = None


def axis_name(column: str) -> str:
    """Return the label for an axis that shows `column`."""
    name = metric_in_words(stem_of(column))
    if is_share(column):
        return f"{name}, %"
    return name


def draw_panels(groups: Sequence[Sequence[Panel]]) -> Figure:
    """Draw the panels two abreast. Each group starts a new row, and a panel that is left over fills its row."""
    rows = []
    for group in groups:
        panels = [panel for panel in group if any(trace.exists for trace in panel.traces)]
        for start in range(0, len(panels), _PANELS_ACROSS):
            rows.append(panels[start : start + _PANELS_ACROSS])
    figure = Figure(figsize=(_PANELS_ACROSS * _PANEL_WIDTH, len(rows) * _PANEL_HEIGHT), layout="constrained")
    grid = figure.add_gridspec(len(rows), _PANELS_ACROSS, wspace=0.06, hspace=0.06)
    for down, row in enumerate(rows):
        for across, panel in enumerate(row):
            place = grid[down, across] if len(row) > 1 else grid[down, :]
            _draw_panel(figure.add_subplot(place), panel)
    return figure


def _draw_panel(axes: Axes, panel: Panel) -> None:
    traces = [trace for trace in panel.traces if trace.exists]
    handles = [_draw_trace(axes, trace, number) for number, trace in enumerate(traces)]
    labels = [printable(trace.label) for trace in traces]
    chances = [_draw_chance(axes, trace, _colour(number)) for number, trace in enumerate(traces)]
    if any(chances):
        handles.append(Line2D([], [], color=_GREY, linestyle="dotted"))
        labels.append("chance")
    if len(labels) > 1:
        # Below the axes, the legend covers nothing.
        axes.legend(handles, labels, loc="upper center", bbox_to_anchor=(0.5, -0.19), ncols=2, frameon=False)

    title = textwrap.fill(printable(panel.title), _TITLE_LETTERS)
    axes.set_title(title, loc="left", fontweight="bold", pad=22)
    axes.text(0, 1.025, printable(panel.subtitle), transform=axes.transAxes, color=_GREY, fontsize="small")
    axes.set(xlabel=printable(panel.xlabel), ylabel=printable(panel.ylabel))
    axes.grid(alpha=0.25)
    axes.margins(x=0.15, y=0.08)
    if panel.ticks:
        axes.set_xticks(list(panel.ticks), list(panel.ticks.values()))

    if stem_of(traces[0].x) == "leakage":
        _name_the_ends(axes, traces[0])
    else:
        _write_values(axes, traces, row=0)
        _write_values(axes, traces, row=-1)


def _colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def _plotted(rows: pd.DataFrame, column: str) -> pd.Series:
    """Return a column in the unit of its axis."""
    if is_share(column):
        return 100 * rows[column]
    return rows[column]


def _bounds(rows: pd.DataFrame, column: str) -> tuple[pd.Series, pd.Series] | None:
    if suffixed(column, "_low") not in rows:
        return None
    return _plotted(rows, suffixed(column, "_low")), _plotted(rows, suffixed(column, "_high"))


def _draw_trace(axes: Axes, trace: Trace, number: int) -> Line2D:
    """Draw a curve with its intervals: as a band, or as crosses where both axes have them."""
    x = _plotted(trace.rows, trace.x)
    y = _plotted(trace.rows, trace.y)
    colour = _colour(number)
    is_point = len(trace.rows) == 1
    (handle,) = axes.plot(
        x,
        y,
        color=colour,
        linestyle="none" if is_point else _DASHES[number % len(_DASHES)],
        linewidth=2,
        marker=_MARKERS[number % len(_MARKERS)],
        markersize=8 if is_point else 5,
        fillstyle="none" if number else "full",
    )
    x_bounds = _bounds(trace.rows, trace.x)
    y_bounds = _bounds(trace.rows, trace.y)
    if x_bounds:
        axes.hlines(y, *x_bounds, color=colour, alpha=0.3)
    if y_bounds and (x_bounds or is_point):
        axes.vlines(x, *y_bounds, color=colour, alpha=0.3)
    elif y_bounds:
        axes.fill_between(x, *y_bounds, color=colour, alpha=0.1, linewidth=0)
    return handle


def _draw_chance(axes: Axes, trace: Trace, colour: str) -> bool:
    """Mark chance on the axis that shows leakage. Returns whether there is such an axis."""

    def chance_of(column: str) -> float:
        return _plotted(trace.rows, column.replace("leakage", "chance", 1)).max()

    if stem_of(trace.y) == "leakage":
        axes.axhline(chance_of(trace.y), color=colour, linestyle="dotted")
        return True
    if stem_of(trace.x) == "leakage":  # the traces are methods, which share one chance
        axes.axvline(chance_of(trace.x), color=_GREY, linestyle="dotted")
        return True
    return False


def _write_values(axes: Axes, traces: Sequence[Trace], row: int) -> None:
    """Write each curve's first value to its left, or its last to its right. Numbers that would overlap move down."""
    bottom, top = axes.get_ylim()
    ends = [(_plotted(trace.rows, trace.y).iloc[row], number) for number, trace in enumerate(traces)]
    finite_ends = [(value, number) for value, number in ends if math.isfinite(value)]
    highest_free = math.inf
    for value, number in sorted(finite_ends, reverse=True):
        trace = traces[number]
        if row == 0 and len(trace.rows) == 1:
            continue
        height = min(value, highest_free)
        highest_free = height - _LINE_HEIGHT * (top - bottom)
        axes.annotate(
            cell(trace.y, trace.rows[trace.y].iloc[row]),
            (trace.rows[trace.x].iloc[row], height),
            xytext=(-6 if row == 0 else 6, 0),
            textcoords="offset points",
            ha="right" if row == 0 else "left",
            va="center",
            color=_colour(number),
            fontsize="small",
            annotation_clip=False,
        )


def _name_the_ends(axes: Axes, trace: Trace) -> None:
    """Write ω at both ends of a curve that has it on neither axis. One goes above and one below, in case they meet."""
    omega = trace.rows.filter(regex="^omega").max(axis=1)
    pointer = {"arrowstyle": "-", "color": _colour(0), "linewidth": 0.7}
    for row, offset in ((0, (14, 26)), (-1, (14, -36))):
        point = (_plotted(trace.rows, trace.x).iloc[row], _plotted(trace.rows, trace.y).iloc[row])
        text = f"ω = {omega.iloc[row]:g}"
        axes.annotate(text, point, xytext=offset, textcoords="offset points", color=_colour(0), arrowprops=pointer)


def draw_grid(table: pd.DataFrame, across: str, up: str, titles: Mapping[str, str]) -> Figure:
    """Draw a heat map over the ω of two domains, for each column in `titles` that the table has."""
    columns = [column for column in titles if column in table]
    row_count = math.ceil(len(columns) / _PANELS_ACROSS)
    figure = Figure(figsize=(_PANELS_ACROSS * _PANEL_WIDTH, row_count * _PANEL_HEIGHT), layout="constrained")
    for position, column in enumerate(columns, 1):
        axes = figure.add_subplot(row_count, _PANELS_ACROSS, position)
        values = table.assign(value=_plotted(table, column))
        cells = values.pivot(index=f"omega[{up}]", columns=f"omega[{across}]", values="value")
        _draw_heat_map(axes, cells, column)
        axes.set_title(textwrap.fill(printable(titles[column]), _TITLE_LETTERS), loc="left", fontweight="bold")
        axes.set(xlabel=printable(f"ω of {across}"), ylabel=printable(f"ω of {up}"))
    return figure


def _draw_heat_map(axes: Axes, cells: pd.DataFrame, column: str) -> None:
    colours = "magma" if stem_of(column) == "leakage" else "viridis"
    image = axes.imshow(cells, origin="lower", aspect="auto", cmap=colours)
    axes.figure.colorbar(image, ax=axes)
    ticks = range(0, len(cells), math.ceil(len(cells) / _MOST_NUMBERED_CELLS))
    axes.set_xticks(ticks, [f"{cells.columns[tick]:g}" for tick in ticks])
    axes.set_yticks(ticks, [f"{cells.index[tick]:g}" for tick in ticks])
    if len(cells) > _MOST_NUMBERED_CELLS:
        return
    decimals = 0 if is_share(column) else 2
    lowest, highest = image.get_clim()
    for y, x in itertools.product(ticks, repeat=2):
        value = cells.iat[y, x]
        is_bright = value > lowest + 0.6 * (highest - lowest)
        colour = "black" if is_bright else "white"
        axes.text(x, y, f"{value:.{decimals}f}", ha="center", va="center", fontsize="x-small", color=colour)
