"""The errors that a user can mend. The command line shows these as one message, with no traceback."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

# Room for the hub's reason, which follows a long status line, but not for a whole page of HTML.
_LONGEST_EXPLANATION = 800


class CongaterError(Exception):
    """The base class of every expected failure."""


class InputError(CongaterError, ValueError):
    """An argument, a file or a model cannot be used. The message names the cause and the fix."""


class TrainingError(CongaterError, RuntimeError):
    """Training could not go on, as after a non-finite loss."""


class MissingExtraError(CongaterError, ImportError):
    """A feature needs an optional dependency that is not installed."""


class SweepWarning(UserWarning):
    """Removal has failed, or a domain is tied to the label. `SweepResult.warnings` holds the same text."""


def explanation(error: Exception) -> str:
    """Return another library's message on one line. Its first line alone may hold only a status code."""
    return textwrap.shorten(str(error), _LONGEST_EXPLANATION) or type(error).__name__


@contextmanager
def explained(problem: str, advice: str) -> Iterator[None]:
    """Turn whatever a library raises inside the block into an `InputError` that gives the problem and advice."""
    try:
        yield
    except CongaterError:
        raise
    except Exception as error:  # the hub's errors share no base class
        raise InputError(f"{problem} ({explanation(error)}). {advice}") from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import inside the block into a message that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, which comes with the extra '{extra}'. "
            f'Install congater-audio[{extra}]; from a checkout: pip install ".[{extra}]"'
        ) from error
