"""`congater-audio compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .. import defaults
from . import options as shared
from .audit import Backbone, Group, PathColumn, Probe
from .processor import use_processor


def compare(
    data: Annotated[Path, Argument(help="Clips, or without --backbone a Parquet file with a column embeddings.")],
    domain: Annotated[list[str], Option(help="A column to remove. Repeatable; the dials then turn together.")],
    out: Annotated[Path, Option(help="The folder for the CSV, tables, figure and page.")],
    backbone: Backbone = None,
    revision: shared.Revision = None,
    folds: Annotated[int, Option(min=2, help="Whole values are left out if there are two for each fold.")] = 5,
    step: shared.Step = 0.25,
    probe: Probe = defaults.PROBE,
    keep: Annotated[list[str] | None, Option(help="A further column to keep readable, and score. Repeatable.")] = None,
    label: Annotated[str | None, Option(help="The label's column.")] = None,
    multi_label: shared.MultiLabel = None,
    regression: shared.Regression = False,
    bins: shared.Bins = None,
    group: Group = None,
    path_column: PathColumn = None,
    pattern: shared.Pattern = None,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = 0,
    workers: shared.Workers = None,
    processor: shared.Processor = None,
) -> None:
    """Cross-validate the dial beside LEACE and other baselines."""
    from ..files import expanded
    from ..runtime.hardware import Hardware
    from ..workflows.compare import compare_data
    from . import output

    use_processor(processor)
    columns = {"label": label, "group": group, "path": path_column, "pattern": pattern, "keep": keep}
    result = compare_data(
        data,
        domain,
        columns=columns | {"regression": regression, "bins": shared.bin_counts(bins)},
        multi_label=multi_label,
        backbone=backbone,
        revision=revision,
        workers=workers,
        omegas=shared.omega_steps(step),
        folds=folds,
        probe=probe,
        seed=seed,
    )
    if Hardware().is_main:
        output.show_sweep(result, expanded(out))
