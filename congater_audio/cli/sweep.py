"""`congater-audio sweep`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from .. import defaults
from . import options

ProbeOrNone = Literal["all", "converged", "whitened", "linear", "paper", "none"]


def sweep(
    run: options.Run,
    data: options.Data,
    split: Annotated[str, Option(help="The split to score.")] = defaults.SCORED_SPLIT,
    domain: options.TurnedDomains = None,
    keep: Annotated[
        list[str] | None, Option(help="A further column to read at each ω, beside the run's own. Repeatable.")
    ] = None,
    step: options.Step = defaults.OMEGA_STEP,
    grid: Annotated[bool, Option("--grid", help="Every combination of ω for two domains.")] = False,
    probe: Annotated[ProbeOrNone, Option(help="How leakage is measured.")] = defaults.PROBE,
    probe_within: Annotated[
        bool, Option("--probe-within/--probe-on-train", help="Probes learn inside the split, or on the gates' clips.")
    ] = True,
    balanced: Annotated[bool, Option("--balanced", help="Score by balanced accuracy.")] = False,
    per_class: Annotated[bool, Option("--per-class", help="Add each class's recall.")] = False,
    out: Annotated[
        Path | None, Option(help="The folder for the CSV, figures and page; by default RUN/sweep-SPLIT.")
    ] = None,
    label: options.Label = None,
    text: options.Text = None,
    regression: options.Regression = False,
    bins: options.Bins = None,
    kinds: options.Kinds = None,
    group: options.Group = None,
    path_column: options.PathColumn = None,
    split_column: options.SplitColumn = None,
    pattern: options.Pattern = None,
    workers: options.Workers = None,
    processor: options.Processor = None,
) -> None:
    """Show the task's score and each domain's leakage at every ω. The columns are by default those of the training."""
    from ..classifier import AudioClassifier
    from ..evaluation.results import SWEEP_FILES
    from ..runtime.hardware import Hardware
    from ..workflows.measure import sweep
    from . import output

    options.use_processor(processor)
    folder = SWEEP_FILES.check(out or _default_folder(run, split), inputs=[data])
    reading = options.reading_keywords(
        label=label,
        text=text,
        regression=regression,
        keep=keep,
        bins=bins,
        kinds=kinds,
        group=group,
        path_column=path_column,
        split_column=split_column,
        pattern=pattern,
    )
    classifier = AudioClassifier.from_pretrained(run)
    result = sweep(
        classifier,
        data,
        split=split,
        domains=domain or None,
        omegas=options.omega_steps(step),
        grid=grid,
        probe=None if probe == "none" else probe,
        probe_within=probe_within,
        metric="balanced_accuracy" if balanced else None,
        per_class=per_class,
        workers=workers,
        **reading,
    )
    if Hardware().is_main:
        output.show_and_save(result, folder, data)
        output.say(f"The run is stored at ω: {output.spell_omega(classifier)}")


def _default_folder(run: str, split: str) -> Path:
    """It lies inside a local run, and for a hub id in the working directory."""
    from ..files import expanded

    parent = expanded(run) if expanded(run).is_dir() else Path()
    return parent / f"sweep-{split.strip().lower()}"
