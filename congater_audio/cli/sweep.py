"""`congater-audio sweep`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from .. import defaults
from . import options as shared
from .processor import use_processor


def sweep(
    run: shared.RunArgument,
    manifest: shared.ManifestArgument,
    split: Annotated[str, Option(help="The split to score.")] = defaults.SWEPT_SPLIT,
    domain: shared.TurnedDomains = None,
    keep: Annotated[
        list[str] | None, Option(help="A further column to read at each ω, beside the run's own. Repeatable.")
    ] = None,
    step: shared.Step = defaults.OMEGA_STEP,
    grid: Annotated[bool, Option("--grid", help="Every combination of ω for two domains.")] = False,
    probe: Annotated[
        Literal["all", "converged", "whitened", "linear", "paper", "none"], Option(help="How leakage is measured.")
    ] = defaults.PROBE,
    probe_within: Annotated[
        bool, Option("--probe-within/--probe-on-train", help="Probes learn inside the split, or on the gates' clips.")
    ] = True,
    balanced: Annotated[bool, Option("--balanced", help="Score by balanced accuracy.")] = False,
    per_class: Annotated[bool, Option("--per-class", help="Add each class's recall.")] = False,
    out: Annotated[
        Path | None, Option(help="The folder for the CSV, figures and page; by default RUN/sweep-SPLIT.")
    ] = None,
    label: shared.LabelColumn = None,
    text: shared.TextColumn = None,
    regression: shared.Regression = False,
    bins: shared.Bins = None,
    group: shared.GroupColumn = None,
    path_column: shared.PathColumn = None,
    split_column: shared.SplitColumn = None,
    pattern: shared.Pattern = None,
    workers: shared.Workers = None,
    processor: shared.Processor = None,
) -> None:
    """Show the task's score and each domain's leakage at every ω."""
    from ..files import expanded
    from ..runtime.hardware import Hardware
    from ..workflows.sweep import default_folder, sweep_run
    from . import output

    use_processor(processor)
    columns = {"label": label, "text": text, "group": group, "path": path_column, "split": split_column}
    result = sweep_run(
        run,
        manifest,
        split=split,
        domains=domain or None,
        columns=columns | {"pattern": pattern, "keep": keep, "regression": regression, "bins": shared.bin_counts(bins)},
        workers=workers,
        omegas=shared.omega_steps(step),
        grid=grid,
        probe=None if probe == "none" else probe,
        probe_within=probe_within,
        metric="balanced_accuracy" if balanced else None,
        per_class=per_class,
    )
    if Hardware().is_main:
        output.show_sweep(result, expanded(out) if out else default_folder(run, split))
