"""`congater-audio adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import InputError
from . import options


def adapt(
    run: options.Run,
    paths: options.Clips,
    name: Annotated[str, Option(help="The new dial's name.", show_default=False)],
    train: Annotated[
        Path | None, Option(metavar="DATA", help="The training data, for a run of an older version.")
    ] = None,
    label: options.Label = None,
    path_column: options.PathColumn = None,
    pattern: options.Pattern = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an adapted dial of that name.")] = False,
    processor: options.Processor = None,
) -> None:
    """Add a dial for a new recorder to a run, from about a minute of its clips. Labelling one of each class helps."""
    from ..runtime.hardware import Hardware
    from ..workflows.adapt import adapt
    from . import output, run_folder

    options.use_processor(processor)
    reading = options.reading_keywords(label=label, path_column=path_column, pattern=pattern)
    if Hardware().processes > 1:
        raise InputError("adapt takes seconds, and rewrites the run. Start it as one process.")
    if name != name.strip() or "=" in name:
        raise InputError(f"--omega could not name a dial called {name!r}. Leave out = and any spaces around it.")

    with run_folder.changing(run) as (classifier, folder):
        if name in classifier.recorders and not overwrite:
            raise InputError(f"{run} already has the dial {name!r}. Choose another --name, or give --overwrite.")
        adapt(classifier, paths, train, name=name, **reading)
        classifier.save_pretrained(folder)
    output.say(f"Added the dial {name} to {run}, which is stored at ω: {output.spell_omega(classifier)}")
    if classifier.get_omega()[name]:
        output.suggest("predict", run, "CLIP")
    else:  # an equaliser, which is to be turned up for its own recorder's clips only
        output.suggest("predict", run, "CLIP", "--omega", f"{name}=1")
