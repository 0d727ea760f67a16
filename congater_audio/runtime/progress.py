"""A progress bar on which users' text stays text."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..heartbeat import clock, reporting

Item = TypeVar("Item")
_SECONDS_TO_ESTIMATE_FROM = 600  # one step of a sweep can take minutes


@contextmanager
def progress_bar(shown: bool) -> Iterator[Progress]:
    console = Console(stderr=True, quiet=not shown, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    drawn = shown and console.is_terminal
    # Rich shows what is printed meanwhile above the bar, which would take it away from a pipe or a file.
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not drawn,
        redirect_stdout=sys.stdout.isatty(),
        speed_estimate_period=_SECONDS_TO_ESTIMATE_FROM,
    ) as bar:
        speaking: Any = reporting(lambda: None if drawn else _status(bar)) if shown else nullcontext()
        with speaking:
            yield bar


def _status(bar: Progress) -> str:
    """For a log file or a pipe, where no bar can be drawn."""
    parts = []
    for task in bar.tasks:
        left = f", {clock(task.time_remaining)} left" if task.time_remaining else ""
        parts.append(
            f"{task.description} {task.completed:,.0f}/{'?' if task.total is None else f'{task.total:,.0f}'}{left}"
        )
    return "; ".join(parts) or "Working"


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
