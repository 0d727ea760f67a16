"""The program, and the list of its commands.

`__main__` runs it, and turns errors into short messages.
"""

import warnings
from typing import Annotated

import typer
from typer import Option

from .. import __version__
from ..errors import SweepWarning
from .adapt import adapt
from .audit import audit
from .compare import compare
from .demo import demo
from .embed import embed
from .export import export
from .predict import predict
from .sweep import sweep
from .train import train
from .tune import tune

# Help and tracebacks are plain text, without Typer's boxes and colours.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


Version = Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")]


# This runs before every command. Its docstring heads --help, and `version` only declares that flag.
@app.callback()
def program(version: Version = False) -> None:
    """Dial the microphone, the place or the speaker out of an audio transformer."""
    warnings.simplefilter("ignore", SweepWarning)  # the commands print the same text below their tables


# --help lists them in this order, which is the one in which they are used.
for command in (demo, audit, compare, train, sweep, tune, adapt, predict, embed, export):
    app.command()(command)
