"""Showing progress on standard error: a bar on a terminal, and elsewhere a line every few seconds."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

Item = TypeVar("Item")
SECONDS_BETWEEN_LINES = 7.0

_shown = ContextVar("shown", default=False)
_running: list["Step"] = []


@dataclass(eq=False)
class Step:
    title: str
    total: int | None
    done: int
    done_before: int
    start: float = field(default_factory=time.monotonic)
    bar_line: Any = None

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self.bar_line is not None:
            _bar().advance(self.bar_line, count)

    def __str__(self) -> str:
        seconds, new = time.monotonic() - self.start, self.done - self.done_before
        if self.total is None or not new:
            return f"{self.title}: {timedelta(seconds=round(seconds))} so far"
        left = timedelta(seconds=round(seconds * max(self.total - self.done, 0) / new))
        return f"{self.title} {self.done:,}/{self.total:,}, {left} left"


@contextmanager
def showing(shown: bool) -> Iterator[None]:
    """Whether the work inside shows its progress and its notes. Outside any such block, none does."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


@contextmanager
def working(title: str, total: int | None = None, done: int = 0) -> Iterator[Step]:
    """A step of a job, with `total` parts if that is known. Steps nest, and a log file gets the innermost."""
    step = Step(title, total, done, done)
    with ExitStack() as undo:
        if _shown.get():
            if not _running:  # one clock for all, or the wait would begin again with every step
                finished = threading.Event()
                threading.Thread(target=_write_lines, args=[finished], daemon=True).start()
                undo.callback(finished.set)
            _running.append(step)
            undo.callback(_running.remove, step)
            if total is not None and _bar().console.is_terminal:
                if not _bar().tasks:
                    undo.enter_context(_bar())
                step.bar_line = _bar().add_task(title, total=total, completed=done)
                undo.callback(_bar().remove_task, step.bar_line)
        yield step


def counted(items: Iterable[Item], title: str, total: int | None) -> Iterator[Item]:
    with working(title, total) as step:
        for item in items:
            yield item
            step.advance()


def note(text: str) -> None:
    """A line that stays, above any bar."""
    if _shown.get():
        _bar().console.print(text)


def _write_lines(finished: threading.Event) -> None:
    while not finished.wait(SECONDS_BETWEEN_LINES):
        if (steps := _running[:]) and all(step.bar_line is None for step in steps):
            print(steps[-1], file=sys.stderr, flush=True)


@cache
def _bar() -> Any:
    from rich import console, progress  # here, so that --help does not wait for it

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # or what is printed meanwhile would be taken from a pipe or a file
        speed_estimate_period=600,  # one step of a sweep can take minutes
    )
