"""Showing progress on standard error with tqdm: a bar on a terminal, and a line every few seconds in a log."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

# Often enough to show that a job is alive, and seldom enough that an hour's log stays readable.
SECONDS_BETWEEN_LINES = 7.0

_shown = ContextVar("shown", default=False)


class Progress(tqdm):
    """The progress of one piece of work."""

    def advance(self, count: int = 1) -> None:
        """Count `count` more parts as done."""
        self.update(count)


class _LoggedProgress(Progress):
    """A log cannot redraw a bar, so it gets whole lines."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:  # tqdm gives an empty text to wipe the bar
            print(self, file=sys.stderr, flush=True)
        return False


@contextmanager
def showing(shown: bool) -> Iterator[None]:
    """Set whether the work inside the block shows its progress and its notes. Outside any such block, none does."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


def working(title: str, total: int | None = None, done: int = 0) -> Progress:
    """Begin work of `total` parts, of which `done` are finished already. Use the result in a `with` block."""
    settings: dict[str, Any] = {
        "desc": title,
        "total": total,
        "initial": done,
        "miniters": 1,
        "leave": False,
        "disable": not _shown.get(),
    }
    if sys.stderr.isatty():
        return Progress(**settings)
    return _LoggedProgress(
        bar_format="{desc} {n_fmt}/{total_fmt}, {remaining} left",
        delay=SECONDS_BETWEEN_LINES,
        mininterval=SECONDS_BETWEEN_LINES,
        **settings,
    )


def counted(items: Iterable[Item], title: str, total: int | None) -> Iterator[Item]:
    """Yield the items, and count each as done once the caller asks for the next."""
    with working(title, total) as progress:
        for item in items:
            yield item
            progress.advance()


def note(text: str) -> None:
    """Print a line that stays, above any bar."""
    if not _shown.get():
        return
    if sys.stderr.isatty():
        tqdm.write(text, file=sys.stderr)
    else:
        print(text, file=sys.stderr, flush=True)
