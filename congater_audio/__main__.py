"""`congater-audio` and `python -m congater_audio`."""

import errno
import io
import os
import sys
import warnings
from typing import NoReturn

from .cli.flags import with_flags
from .errors import CongaterError, needs_extra
from .progress import showing

# What a shell reports after Ctrl-C. typer exits with it too.
_INTERRUPTED_STATUS = 130


def main() -> None:
    """Run the command line, and turn every failure that a user can mend into one message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal that has no ω must not end a finished job
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {with_flags(str(message))}\n"
    try:
        _run_command()
    except CongaterError as error:
        sys.exit(f"Error: {with_flags(_without_traceback(error))}")
    except OSError as error:
        sys.exit(f"Error: {_describe_os_error(error)}")
    except (MemoryError, RuntimeError) as error:
        if not type(error).__name__.endswith("MemoryError"):  # by name, since torch is slow to import
            raise
        sys.exit("Error: Out of memory. Train with a lower --batch-size or --seconds, or use fewer clips.")
    except KeyboardInterrupt:
        _exit_interrupted()
    except SystemExit as stop:
        if stop.code != _INTERRUPTED_STATUS:
            raise
        _exit_interrupted()


def _run_command() -> None:
    is_main_process = os.environ.get("RANK", "0") == "0"
    with needs_extra("train"), showing(is_main_process):
        from .cli.app import app

        app(prog_name="congater-audio")


def _without_traceback(error: Exception) -> str:
    """torch puts a whole traceback before the text of an error from a loader's worker."""
    text = str(error)
    if "Original Traceback" not in text:
        return text
    _, _, own_text = text.rpartition(f"{type(error).__name__}: ")
    return own_text.strip()


def _describe_os_error(error: OSError) -> str:
    text = error.strerror or _without_traceback(error)
    if error.filename:
        text += f": {error.filename}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        text += ". Free some space and run the same command again"
    return f"{text}."


def _exit_interrupted() -> NoReturn:
    message = "Interrupted."
    if sys.argv[1:2] == ["train"]:
        message += " A training goes on from its last epoch when run again."
    print(message, file=sys.stderr)
    sys.exit(_INTERRUPTED_STATUS)


if __name__ == "__main__":
    main()
