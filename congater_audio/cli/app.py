"""The program, and the list of its commands."""

import warnings
from typing import Annotated

import typer
from typer import Option

from .. import __version__
from ..errors import SweepWarning
from . import adapt, audit, compare, demo, embed, export, predict, sweep, train, tune

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def program(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Dial the microphone, the place or the speaker out of an audio transformer."""
    warnings.simplefilter("ignore", SweepWarning)  # the tables end with the same text


for command in (
    demo.demo,
    audit.audit,
    compare.compare,
    train.train,
    sweep.sweep,
    tune.tune,
    adapt.adapt,
    predict.predict,
    embed.embed,
    export.export,
):
    app.command()(command)
