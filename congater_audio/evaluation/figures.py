"""A sweep as figures: leakage and the task's score against ω, and heat maps for two domains."""

from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..files import atomic_path
from .tables import Sweep, is_share

# Users' names may hold dollar signs, which matplotlib would otherwise read as mathematics.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}
_MOST_NUMBERED_CELLS = 11


def save_figures(result: Sweep, folder: Path) -> list[Path]:
    with matplotlib.rc_context(STYLE):
        figures = {"sweep.png": _lines(result)} | ({"grid.png": _heat_maps(result)} if result.grid else {})
        for name, figure in figures.items():
            with atomic_path(folder / name) as scratch:
                figure.savefig(scratch, dpi=120)
    return [folder / name for name in figures]


def _scaled(table: pd.DataFrame, column: str) -> pd.Series:
    return table[column] * (100 if is_share(column) else 1)


def _axis_name(column: str) -> str:
    return column.replace("_", " ") + (", %" if is_share(column) else "")


def _lines(result: Sweep) -> Figure:
    probed = any(f"leakage[{domain}]" in result.table for domain in result.domains)
    scores = [*filter(None, [result.metric]), "kept"]
    across, down = probed + len(scores), len(result.domains)
    figure = Figure(figsize=(4.2 * across, 3.3 * down), layout="constrained")
    for domain, panels in zip(result.domains, figure.subplots(down, across, squeeze=False), strict=True):
        line = result.line(domain)
        if probed:
            _draw_leakage(panels[0], line, domain)
        for axes, score in zip(panels[-len(scores) :], scores, strict=True):
            _draw_score(axes, line, domain, score)
        for axes in panels:
            axes.set_xlabel(f"ω {domain}")
            axes.grid(alpha=0.25)
    return figure


def _draw_leakage(axes: Axes, line: pd.DataFrame, domain: str) -> None:
    if f"leakage[{domain}]" not in line:
        axes.set_title(f"Leakage of {domain}: not probed")
        return
    omega = line[f"omega[{domain}]"]
    axes.plot(omega, _scaled(line, f"leakage[{domain}]"), "o-", markersize=4, label="best probe")
    _draw_interval(axes, line, omega, "leakage", "C0", f"[{domain}]")
    if (deviations := f"deviation_leakage[{domain}]") in line:
        axes.plot(omega, _scaled(line, deviations), "o-", markersize=3, color="C1", label="in the frames' deviations")
    axes.axhline(100 * line[f"chance[{domain}]"].iloc[0], color="grey", linestyle="--", label="chance")
    axes.set(title=f"Leakage of {domain}", ylabel="balanced accuracy, %", ylim=(0, 102))
    axes.legend(frameon=False)


def _draw_interval(axes: Axes, line: pd.DataFrame, omega: pd.Series, name: str, colour: str, suffix: str = "") -> None:
    low, high = (_scaled(line, f"{name}_{end}{suffix}") for end in ("low", "high"))
    axes.fill_between(omega, low, high, color=colour, alpha=0.12, linewidth=0, label="95% interval")


def _draw_score(axes: Axes, line: pd.DataFrame, domain: str, metric: str) -> None:
    omega = line[f"omega[{domain}]"]
    axes.plot(omega, _scaled(line, metric), "o-", markersize=4, color="black", label="all clips")
    _draw_interval(axes, line, omega, metric, "black")
    if f"{metric}[{domain} unseen]" in line:
        for part, colour in {"seen": "C2", "unseen": "C3"}.items():
            if (column := f"{metric}[{domain} {part}]") in line:
                axes.plot(omega, _scaled(line, column), "o-", markersize=3, color=colour, label=f"{part} {domain}")
    axes.set(
        title=f"{'Rest of the embedding' if metric == 'kept' else 'Task'}, turning {domain}", ylabel=_axis_name(metric)
    )
    axes.legend(frameon=False, fontsize="small")


def _heat_maps(result: Sweep) -> Figure:
    across, up = result.domains
    titles = {f"leakage[{domain}]": f"Leakage of {domain}, %" for domain in result.domains}
    score = result.metric or "kept"
    titles = {column: title for column, title in titles.items() if column in result.table}
    titles[score] = _axis_name(score).capitalize()
    figure = Figure(figsize=(5.4 * len(titles), 4.6), layout="constrained")
    for axes, (column, title) in zip(figure.subplots(1, len(titles), squeeze=False)[0], titles.items(), strict=True):
        cells = result.table.assign(value=_scaled(result.table, column))
        cells = cells.pivot(index=f"omega[{up}]", columns=f"omega[{across}]", values="value")
        image = axes.imshow(cells, origin="lower", aspect="auto", cmap="viridis" if column == score else "magma")
        figure.colorbar(image, ax=axes)
        ticks = range(0, len(cells), -(-len(cells) // _MOST_NUMBERED_CELLS))
        axes.set_xticks(ticks, [f"{cells.columns[tick]:g}" for tick in ticks])
        axes.set_yticks(ticks, [f"{cells.index[tick]:g}" for tick in ticks])
        axes.set(title=title, xlabel=f"ω {across}", ylabel=f"ω {up}")
        if len(cells) <= _MOST_NUMBERED_CELLS:
            for y, row in enumerate(cells.to_numpy()):
                for x, value in enumerate(row):
                    text = f"{value:.1f}" if is_share(column) else f"{value:.2f}"
                    colour = "black" if image.norm(value) > 0.6 else "white"
                    axes.text(x, y, text, ha="center", va="center", fontsize=7, color=colour)
    return figure
