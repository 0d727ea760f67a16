"""`congater-audio adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as shared
from .processor import use_processor


def adapt(
    run: shared.RunArgument,
    paths: shared.Clips,
    name: Annotated[str, Option(help="The new dial's name.", show_default=False)],
    train: Annotated[Path | None, Option(metavar="DATA", help="The training data, for a run before 0.3.")] = None,
    label: Annotated[str | None, Option(help='The column of labels, or "" for none. By default as trained.')] = None,
    path_column: shared.PathColumn = None,
    pattern: shared.Pattern = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an adapted dial of that name.")] = False,
    processor: shared.Processor = None,
) -> None:
    """Add a dial for a new recorder to a run, from about a minute of its clips. A label a class adds much."""
    from ..workflows.adapt import adapt_run
    from . import output

    use_processor(processor)
    reading = {"labels": label, "path_column": path_column, "pattern": pattern, "on_skipped": output.skipped}
    dials, notes = adapt_run(run, paths, name, train=train, overwrite=overwrite, **reading)
    output.say(f"Added the dial {name} to {run}, at ω = 0. Turn it to 1 for this recorder's clips only.")
    output.suggest("predict", run, "CLIP", *(word for dial in dials for word in ("--omega", f"{dial}=1")))
    for sentence in notes:
        output.say(sentence)
