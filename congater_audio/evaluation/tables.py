"""Tables of text for the terminal, a page, Markdown and LaTeX. In each, users' names stay plain text."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .wording import cell, with_bounds

# About one screen. The result itself has all rows.
_MOST_ROWS = 50
# Persian, Indic scripts and emoji are spelt with joiners, and much text with other spaces and direction marks.
_HARMLESS_CHARACTERS = "\n\u00a0\u00ad\u200b\u200c\u200d\u200e\u200f\u202f\u3000"
_MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|$~&]")
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{character: "{" + character + "}" for character in "[]*"},  # these would join a preceding \\
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "ω": r"$\omega$",
        "–": "--",
    }
)


class TextTable(NamedTuple):
    """A table whose cells are already text."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    """Sentences that stand between the title and the table."""

    def markdown(self) -> str:
        """Return the table in GitHub's Markdown."""
        lines = self._escaped(lambda text: _MARKDOWN_SPECIALS.sub(r"\\\g<0>", text))
        lines.insert(1, ["---"] * len(self.header))
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def latex(self) -> str:
        """Return the table as a `tabular`, with the rules of the package booktabs."""
        escaped = self._escaped(lambda text: text.translate(_LATEX_ESCAPES))
        header, *rows = [" & ".join(line) + r" \\" for line in escaped]
        alignment = "l" + "r" * (len(self.header) - 1)
        begin = r"\begin{tabular}{" + alignment + "}"
        return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])

    def shortened(self, where: str) -> "TextTable":
        """Return the table cut to about a screen, with a last row that says `where` the others are."""
        surplus = len(self.rows) - _MOST_ROWS
        if surplus <= 0:
            return self
        return self._replace(rows=[*self.rows[:_MOST_ROWS], [f"({surplus:,} more in {where})"]])

    def _escaped(self, escape: Callable[[str], str]) -> list[list[str]]:
        lines = []
        for row in (self.header, *self.rows):
            lines.append([escape(printable(text).replace("\n", " ")) for text in row])
        return lines


def table_of(
    title: str, rows: pd.DataFrame, headings: Mapping[str, str], *, caption: str = "", intervals: bool = False
) -> TextTable:
    """Write out those columns of `rows` that `headings` names. A column that `rows` lacks is left out."""
    columns = [column for column in headings if column in rows]
    lines = []
    for _, row in rows.iterrows():
        if intervals:
            lines.append([with_bounds(row, column) for column in columns])
        else:
            lines.append([cell(column, row[column]) for column in columns])
    return TextTable(title, [headings[column] for column in columns], lines, caption)


def printable(text: str) -> str:
    """Spell out control characters, so that those in a label cannot act on the terminal."""
    characters = []
    for character in text:
        if character.isprintable() or character in _HARMLESS_CHARACTERS:
            characters.append(character)
        else:
            characters.append(repr(character).strip("'"))
    return "".join(characters)


def plain_console(*, stderr: bool = False) -> Console:
    """Return a console on which users' text is never read as markup or as emoji codes."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> None:
    """Print a table on the terminal, with its first column to the left and the others to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for position, heading in enumerate(header):
        table.add_column(Text(printable(heading)), justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(text)) for text in row))
    console = plain_console()
    console.print(printable(title), style="bold", soft_wrap=True)
    if caption:
        console.print(printable(caption), soft_wrap=True)
    console.print(table)


def print_report(tables: Iterable[TextTable], remarks: Iterable[str], verdict: Sequence[str] = ()) -> None:
    """Print the verdict, then the tables, and then the remarks."""
    console = plain_console()
    for paragraph in verdict:
        console.print(printable(paragraph) + "\n", soft_wrap=True)
    for table in tables:
        print_table(*table)
    for remark in remarks:
        console.print(printable(remark), soft_wrap=True)
