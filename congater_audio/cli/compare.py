"""`congater-audio compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import defaults
from . import options


def compare(
    data: Annotated[Path, Argument(help="Clips, or without --backbone a Parquet file with a column embeddings.")],
    domain: Annotated[list[str], Option(help="A column to remove. Repeatable; the dials then turn together.")],
    out: Annotated[Path, Option(help="The folder for the CSV, tables, figure and page.")],
    backbone: options.Backbone = None,
    revision: options.Revision = None,
    folds: Annotated[int, Option(min=2, help="Whole values are left out if there are two for each fold.")] = 5,
    step: options.Step = 0.25,
    probe: options.Probe = defaults.PROBE,
    keep: options.Keep = None,
    label: options.Label = None,
    multi_label: options.MultiLabel = None,
    regression: options.Regression = False,
    bins: options.Bins = None,
    kinds: options.Kinds = None,
    group: options.Group = None,
    path_column: options.PathColumn = None,
    pattern: options.Pattern = None,
    seed: options.Seed = defaults.SEED,
    workers: options.Workers = None,
    processor: options.Processor = None,
) -> None:
    """Cross-validate the dial beside LEACE and other baselines."""
    from ..evaluation.comparison import COMPARISON_FILES
    from ..runtime.hardware import Hardware
    from ..workflows.compare import compare_data
    from . import output

    options.use_processor(processor)
    folder = COMPARISON_FILES.check(out, inputs=[data])
    reading = options.reading_keywords(
        label=label,
        regression=regression,
        keep=keep,
        bins=bins,
        kinds=kinds,
        group=group,
        path_column=path_column,
        pattern=pattern,
    )
    result = compare_data(
        data,
        domain,
        backbone=backbone,
        revision=revision,
        omegas=options.omega_steps(step),
        folds=folds,
        probe=probe,
        seed=seed,
        multi_label=multi_label,
        workers=workers,
        **reading,
    )
    if Hardware().is_main:
        output.show_and_save(result, folder, data)
