"""`congater-audio adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options as shared
from .processor import use_processor


def adapt(
    run: shared.RunArgument,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Audio files or folders.", show_default=False)],
    name: Annotated[str, Option(help="The new dial's name.", show_default=False)],
    train: Annotated[Path | None, Option(metavar="DATA", help="The training data, for a run of version 0.1.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an adapted dial of that name.")] = False,
    processor: shared.Processor = None,
) -> None:
    """Add a dial for a new recorder to a run, from about a minute of its unlabelled clips."""
    from ..workflows.adapt import adapt_run
    from . import output

    use_processor(processor)
    adapt_run(run, paths, name, train=train, overwrite=overwrite)
    output.say(f"Added the dial {name} to {run}, at ω = 0. Turn it to 1 for this recorder's clips only.")
    output.suggest("predict", run, "CLIP", "--omega", f"{name}=1")
