from contextlib import contextmanager

from rich.progress import Progress


@contextmanager
def progress_bar(shown):
    yield Progress(disable=True)


def counted(items, bar, title, total):
    return items
