"""A line on standard error every few seconds, so that long work never looks like a hang, in a log file either."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

SECONDS_BETWEEN_LINES = 7.0

_statuses: list[Callable[[], str | None]] = []


@contextmanager
def reporting(status: Callable[[], str | None]) -> Iterator[None]:
    """The innermost `status` speaks; None says that something else shows the progress."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(SECONDS_BETWEEN_LINES):
            for innermost in _statuses[-1:]:
                if (line := innermost()) is not None:
                    print(line, file=sys.stderr, flush=True)

    if not _statuses:  # one clock for all, or the wait would begin again with every step of a job
        threading.Thread(target=beat, daemon=True).start()
    _statuses.append(status)
    try:
        yield
    finally:
        _statuses.remove(status)
        done.set()


def working(title: str, *, shown: bool = True) -> AbstractContextManager[None]:
    """For work whose length is not known."""
    start = time.monotonic()
    return reporting(lambda: f"{title}: {clock(time.monotonic() - start)} so far" if shown else None)


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
