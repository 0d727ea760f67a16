"""Tables of text, for the terminal, a page, Markdown and LaTeX. Users' names stay text in each."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..measures.intervals import bounded

Names: TypeAlias = Mapping[str, Sequence[str]]
"""For each column, the names behind its codes."""
MOST_ROWS = 50
# Persian, Indic scripts and emoji are spelt with joiners, and much text with other spaces and direction marks.
_HARMLESS = "\n\u00a0\u00ad\u200b\u200c\u200d\u200e\u200f\u202f\u3000"
_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {"[": "{[}", "]": "{]}", "ω": r"$\omega$", "–": "--"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "*": "{*}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


class TextTable(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def markdown(self) -> str:
        lines = self._escaped(lambda text: re.sub(r"[\\`*_\[\]<>|$~&]", r"\\\g<0>", text))
        lines.insert(1, ["---"] * len(self.header))
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        """A `tabular` with the rules of the package booktabs."""
        escaped = self._escaped(lambda text: text.translate(str.maketrans(_LATEX)))
        header, *rows = (" & ".join(line) + r" \\" for line in escaped)
        begin = r"\begin{tabular}{l" + "r" * (len(self.header) - 1) + "}"
        return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])

    def _escaped(self, escape: Callable[[str], str]) -> list[list[str]]:
        return [[escape(printable(text).replace("\n", " ")) for text in row] for row in (self.header, *self.rows)]


def table_of(title: str, rows: pd.DataFrame, headings: Mapping[str, str], *, intervals: bool = False) -> TextTable:
    """Those of the columns in `headings` that `rows` has."""
    shown = {column: heading for column, heading in headings.items() if column in rows}
    cells = [
        [spanned(row, one) if intervals and bounded(one)[1] in rows else cell(one, row[one]) for one in shown]
        for _, row in rows.iterrows()
    ]
    return TextTable(title, list(shown.values()), cells)


def shortened(table: TextTable, where: str) -> TextTable:
    more = len(table.rows) - MOST_ROWS
    return table._replace(rows=[*table.rows[:MOST_ROWS], [f"({more:,} more in {where})"]]) if more > 0 else table


def cell(column: str, value: float | str) -> str:
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return "–"
    if column.partition("[")[0] in ("omega", "clips"):
        return f"{value:.10g}"
    return f"{100 * value:z.1f}" if is_share(column) else f"{value:z.3f}"


def spanned(row: pd.Series, column: str) -> str:
    """A figure with its 95% interval."""
    value, low, high = (cell(column, row[one]) for one in bounded(column))
    return value if math.isnan(row[column]) else f"{value} ({low} to {high})"


def percent(share: float) -> str:
    """With two digits, however small it is: among 500 values, chance is 0.2%."""
    return f"{100 * share:z.2g}%" if abs(share) < 0.1 else f"{share:.0%}"


def is_share(column: str) -> bool:
    """Whether a column is shown in percent. A user's own metric may be anything."""
    name = column.partition("[")[0].removesuffix("_low").removesuffix("_high").removesuffix("_change")
    return name.endswith(("accuracy", "precision", "recall", "error_rate")) or name.startswith(
        ("leakage", "deviation_leakage", "chance", "removed", "kept", "readable")
    )


def spelt(metric: str | None) -> str:
    return (metric or "").replace("r_squared", "R²").replace("_", " ")


def name_of(names: Names, key: str, code: int) -> str:
    return names[key][code] if code < len(names.get(key, ())) else str(code)


def printable(text: str) -> str:
    """Keep control characters in a label from acting on the terminal."""
    return "".join(letter if letter.isprintable() or letter in _HARMLESS else repr(letter)[1:-1] for letter in text)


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


def print_report(tables: Iterable[TextTable], remarks: Iterable[str], verdict: Sequence[str] = ()) -> None:
    console = plain_console()
    for text in verdict:
        console.print(printable(text) + "\n", soft_wrap=True)
    for table in tables:
        print_table(*table)
    for text in remarks:
        console.print(printable(text), soft_wrap=True)
