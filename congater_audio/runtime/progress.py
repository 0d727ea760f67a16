"""A progress bar on which users' text stays text."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")


@contextmanager
def progress_bar(shown: bool) -> Iterator[Progress]:
    console = Console(stderr=True, quiet=not shown, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    drawn = shown and console.is_terminal
    # Rich shows what is printed meanwhile above the bar, which would take it away from a pipe or a file.
    with Progress(
        *columns, console=console, transient=True, disable=not drawn, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        yield bar


def counted(items: Iterable[Item], bar: Progress, title: str, total: int | None) -> Iterator[Item]:
    """Show a line of `bar` for as long as `items` last."""
    task = bar.add_task(title, total=total)
    for item in items:
        yield item
        bar.advance(task)
    bar.remove_task(task)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # a DataLoader over a stream
        return None
