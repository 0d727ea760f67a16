"""A sweep as tables of text, for the terminal and for its page."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_MOST_SETTINGS_ACROSS = 6
_MOST_VALUES_DOWN = 50
# Persian, Indic scripts and emoji are spelt with joiners, and much text with other spaces and direction marks.
_HARMLESS = "\n\u00a0\u00ad\u200b\u200c\u200d\u200e\u200f\u202f\u3000"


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


class TextTable(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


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
    return "".join(letter if letter.isprintable() or letter in _HARMLESS else repr(letter)[1:-1] for letter in text)


def cell(column: str, value: float) -> str:
    if math.isnan(value):
        return "–"
    if column.startswith("omega["):
        return f"{value:g}"
    return f"{100 * value:.1f}" if is_share(column) else f"{value:.3f}"


def is_share(column: str) -> bool:
    """Whether a column is shown in percent. A user's own metric may be anything."""
    name = column.partition("[")[0].removesuffix("_low").removesuffix("_high").removesuffix("_change")
    return name.endswith(("accuracy", "precision", "recall", "error_rate")) or name.startswith(
        ("leakage", "deviation_leakage", "chance", "removed", "kept")
    )


def sweep_tables(result: Sweep) -> list[TextTable]:
    together = [_together(result)] if len(result.domains) > 1 else []
    return [*(line_table(result, domain) for domain in result.domains), *together, *_breakdowns(result)]


def print_report(tables: Iterable[TextTable], remarks: Iterable[str]) -> None:
    for table in tables:
        print_table(*table)
    console = plain_console()
    for text in remarks:
        console.print(printable(text), soft_wrap=True)


def _columns(title: str, rows: pd.DataFrame, wanted: dict[str, str]) -> TextTable:
    shown = {column: name for column, name in wanted.items() if column in rows}
    cells = [[cell(column, row[column]) for column in shown] for _, row in rows.iterrows()]
    return TextTable(title, list(shown.values()), cells)


def line_table(result: Sweep, domain: str) -> TextTable:
    metric = result.metric or ""
    wanted = {f"omega[{domain}]": "ω", metric: metric.replace("_", " ")}
    if f"{metric}[{domain} unseen]" in result.table:
        wanted |= {f"{metric}[{domain} {part}]": part for part in ("seen", "unseen")}
    wanted |= {
        f"leakage[{domain}]": "leakage",
        f"deviation_leakage[{domain}]": "in deviations",
        f"chance[{domain}]": "chance",
        f"removed[{domain}]": "removed",
        "kept": "kept",
        "fidelity": "fidelity",
    }
    line = result.line(domain)
    return _columns(f"Turning {domain}\n{_headline(line.iloc[0], line.iloc[-1], domain, metric)}", line, wanted)


def _headline(first: pd.Series, last: pd.Series, domain: str, metric: str) -> str:
    """Removal never stands without its interval, what is kept, and what it costs."""

    def with_interval(name: str, suffix: str = "") -> str:
        value, low, high = (cell(name, last[f"{name}{end}{suffix}"]) for end in ("", "_low", "_high"))
        return f"{value} ({low} to {high})"

    parts = [f"kept {with_interval('kept')}"]
    if f"removed[{domain}]" in last:
        leaks = first[f"leakage_low[{domain}]"] > first[f"chance[{domain}]"]
        parts.insert(0, f"removed {with_interval('removed', f'[{domain}]')}" if leaks else "no clear leakage to remove")
    if metric:
        parts.append(f"change in {metric.replace('_', ' ')} {with_interval(f'{metric}_change')}")
    return f"At ω = {last[f'omega[{domain}]']:g}, with 95% intervals: {'; '.join(parts)}"


def _together(result: Sweep) -> TextTable:
    wanted = {f"omega[{domain}]": f"ω {domain}" for domain in result.domains}
    wanted |= {result.metric or "": (result.metric or "").replace("_", " ")}
    wanted |= {f"leakage[{domain}]": f"leakage {domain}" for domain in result.domains}
    return _columns(
        "Turning all together", result.table.iloc[[0, -1]], wanted | {"kept": "kept", "fidelity": "fidelity"}
    )


def _breakdowns(result: Sweep) -> Iterator[TextTable]:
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
                yield TextTable(title[0].upper() + title[1:], [name, *header], rows)
