"""`congater-audio tune`."""

from typing import Annotated

from typer import Option

from .. import defaults
from . import options as shared
from .processor import use_processor


def tune(
    run: shared.RunArgument,
    manifest: shared.ManifestArgument,
    where: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="Use only these rows. Repeatable.")] = None,
    split: Annotated[str | None, Option(help="By default valid, or test if no valid row matches.")] = None,
    domain: shared.TurnedDomains = None,
    step: shared.Step = defaults.OMEGA_STEP,
    store: Annotated[bool, Option("--store", help="Make the chosen ω the run's own.")] = False,
    label: shared.LabelColumn = None,
    text: shared.TextColumn = None,
    group: shared.GroupColumn = None,
    path_column: shared.PathColumn = None,
    split_column: shared.SplitColumn = None,
    pattern: shared.Pattern = None,
    processor: shared.Processor = None,
) -> None:
    """Choose ω for a new device from a few clips, with no training. Only the dials of adapt need no labels."""
    from ..runtime.hardware import Hardware
    from ..workflows.tune import tune_run
    from . import output

    use_processor(processor)
    tuning, used = tune_run(
        run,
        manifest,
        where=shared.pairs(where, "--where", "device=m7"),
        split=split,
        columns={
            "label": label,
            "text": text,
            "group": group,
            "path": path_column,
            "split": split_column,
            "pattern": pattern,
        },
        store=store,
        domains=domain or None,
        omegas=shared.omega_steps(step),
    )
    if Hardware().is_main:
        output.show_tuning(tuning, used, stored=store)
