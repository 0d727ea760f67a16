from contextlib import contextmanager

from . import progress


@contextmanager
def working(title, *, shown=True):
    with progress.showing(shown), progress.working(title):
        yield
