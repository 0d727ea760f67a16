"""`congater-audio` and `python -m congater_audio`."""

import errno
import io
import os
import sys
import warnings

from .errors import CongaterError, needs_extra
from .progress import showing

_INTERRUPTED = 130


def main() -> None:
    """Run the command line, and turn every failure that a user can mend into one message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal that has no ω must not end a finished job
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with needs_extra("train"), showing(os.environ.get("RANK", "0") == "0"):
            from .cli.app import app

            app(prog_name="congater-audio")
    except CongaterError as error:
        sys.exit(f"Error: {_own_text(error)}")
    except OSError as error:
        fix = " Free some space and run the same command again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        sys.exit(f"Error: {error.strerror or _own_text(error)}{f': {error.filename}' if error.filename else ''}.{fix}")
    except (MemoryError, RuntimeError) as error:
        if not type(error).__name__.endswith("MemoryError"):  # by name, since torch is slow to import
            raise
        sys.exit("Error: Out of memory. Train with a lower --batch-size or --seconds, or use fewer clips.")
    except (KeyboardInterrupt, SystemExit) as stop:
        if isinstance(stop, SystemExit) and stop.code != _INTERRUPTED:  # that code is typer's answer to Ctrl-C
            raise
        advice = " A training goes on from its last epoch when run again." if sys.argv[1:2] == ["train"] else ""
        print(f"Interrupted.{advice}", file=sys.stderr)
        sys.exit(_INTERRUPTED)


def _own_text(error: Exception) -> str:
    """Without the traceback that torch puts before the text of an error from a loader's worker."""
    text = str(error)
    return text.rpartition(f"{type(error).__name__}: ")[2].strip() if "Original Traceback" in text else text


if __name__ == "__main__":
    main()
