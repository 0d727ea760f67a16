"""A sweep as terminal tables."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_MOST_SETTINGS_ACROSS = 6
_MOST_VALUES_DOWN = 50


class Sweep(Protocol):
    """What tables and figures read of a `SweepResult`."""

    @property
    def table(self) -> pd.DataFrame: ...
    @property
    def domains(self) -> tuple[str, ...]: ...
    @property
    def metric(self) -> str | None: ...
    @property
    def grid(self) -> bool: ...
    def line(self, domain: str) -> pd.DataFrame: ...
    def removed(self, domain: str) -> float: ...


def plain_console(*, stderr: bool = False) -> Console:
    """A console on which users' text is never read as markup or emoji codes."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(header):
        table.add_column(Text(printable(name)), justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = plain_console()
    console.print(printable(title), style="bold", soft_wrap=True)
    console.print(table)


def printable(text: str) -> str:
    """Keep control characters in a label from acting on the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else repr(letter)[1:-1] for letter in text)


def cell(column: str, value: float) -> str:
    if math.isnan(value):
        return "–"
    if column.startswith("omega["):
        return f"{value:g}"
    return f"{100 * value:.1f}" if is_share(column) else f"{value:.3f}"


def is_share(column: str) -> bool:
    """Whether a column is shown in percent. A user's own metric may be anything."""
    name = column.partition("[")[0].removesuffix("_low").removesuffix("_high")
    return name.endswith(("accuracy", "precision", "recall")) or name.startswith(("leakage", "chance"))


def print_sweep(result: Sweep, remarks: Iterable[str]) -> None:
    for domain in result.domains:
        _print_line(result, domain)
    if len(result.domains) > 1:
        _print_together(result)
    _print_breakdown(result)
    console = plain_console()
    for text in remarks:
        console.print(printable(text), soft_wrap=True)


def _print_columns(title: str, rows: pd.DataFrame, wanted: dict[str, str]) -> None:
    shown = {column: name for column, name in wanted.items() if column in rows}
    cells = [[cell(column, row[column]) for column in shown] for _, row in rows.iterrows()]
    print_table(title, list(shown.values()), cells)


def _print_line(result: Sweep, domain: str) -> None:
    metric = result.metric or ""
    wanted = {f"omega[{domain}]": "ω", metric: metric.replace("_", " ")}
    if f"{metric}[{domain} unseen]" in result.table:
        wanted |= {f"{metric}[{domain} {part}]": part for part in ("seen", "unseen")}
    wanted |= {
        f"leakage[{domain}]": "leakage",
        f"leakage_linear[{domain}]": "linear",
        f"leakage_two_layer[{domain}]": "two-layer",
        f"chance[{domain}]": "chance",
        "fidelity": "fidelity",
    }
    removed = result.removed(domain)
    summary = "" if math.isnan(removed) else f": {removed:.0%} of the above-chance leakage removed"
    _print_columns(f"Turning {domain}{summary}", result.line(domain), wanted)


def _print_together(result: Sweep) -> None:
    wanted = {f"omega[{domain}]": f"ω {domain}" for domain in result.domains}
    wanted |= {result.metric or "": (result.metric or "").replace("_", " ")}
    wanted |= {f"leakage[{domain}]": f"leakage {domain}" for domain in result.domains}
    _print_columns("Turning all together", result.table.iloc[[0, -1]], wanted | {"fidelity": "fidelity"})


def _print_breakdown(result: Sweep) -> None:
    """Values run down the page, so that thirty recorders fit as well as three."""
    for domain in result.domains:
        line = result.line(domain)
        line = line.iloc[sorted({*range(0, len(line), math.ceil(len(line) / _MOST_SETTINGS_ACROSS)), len(line) - 1})]
        header = [f"ω {omega:g}" for omega in line[f"omega[{domain}]"]]
        kinds = {
            f"{result.metric}[{domain}=": (f"{(result.metric or '').replace('_', ' ')} by {domain}", domain),
            "recall[": (f"recall by class, turning {domain}", "class"),
            "average_precision[": (f"average precision by tag, turning {domain}", "tag"),
        }
        for prefix, (title, name) in kinds.items():
            if columns := [column for column in line.columns if column.startswith(prefix)]:
                rows = [
                    [column[len(prefix) : -1], *(cell(column, value) for value in line[column])]
                    for column in columns[:_MOST_VALUES_DOWN]
                ]
                if len(columns) > len(rows):
                    rows.append([f"({len(columns) - len(rows):,} more in the CSV)"])
                print_table(title[0].upper() + title[1:], [name, *header], rows)
