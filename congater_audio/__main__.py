"""`congater-audio` and `python -m congater_audio`."""

import errno
import io
import sys
import warnings

from .errors import CongaterError, needs_extra

_INTERRUPTED = 130


def main() -> None:
    """Run the command line, and turn every failure that a user can mend into one message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal that has no ω must not end a finished job
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with needs_extra("train"):
            from .cli.app import app

            app(prog_name="congater-audio")
    except CongaterError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        fix = " Free some space and run the same command again." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        sys.exit(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}.{fix}")
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:  # typer's answer to Ctrl-C
            print("Interrupted. A training goes on from its last epoch when run again.", file=sys.stderr)
        raise


if __name__ == "__main__":
    main()
