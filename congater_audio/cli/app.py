"""The commands."""

import warnings
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from .. import __version__, defaults
from ..errors import SweepWarning, needs_extra
from ..workflows.options import Columns, TrainOptions
from . import options as shared
from .processor import ProcessorName, use_processor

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


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="RUN", help="Where the sounds and the run go.")] = Path("demo-run"),
    epochs: Annotated[int | None, Option(min=1, help="Epochs of each stage of training.")] = None,
    overwrite: shared.Overwrite = False,
    processor: shared.Processor = None,
) -> None:
    """Train and sweep a small model on synthetic sounds. Needs no network and no data."""
    from ..workflows.demo import run_demo
    from ..workflows.sweep import default_folder
    from . import output

    use_processor(processor)
    output.say("The sounds and microphones of this demo are synthetic. Its figures say nothing about real recordings.")
    result = run_demo(out, epochs=epochs, overwrite=overwrite, on_checked=output.show_counts, say=output.say)
    output.show_sweep(result, default_folder(out, defaults.SWEPT_SPLIT))
    output.suggest("tune", out, out / "corpus" / "manifest.csv")


@app.command()
def train(
    manifest: shared.ManifestArgument,
    domain: Annotated[list[str], Option(help="A column whose information the gates remove. Repeatable.")],
    backbone: Annotated[str, Option(help="passt, passt-mini, or a transformers model's hub id or folder.")],
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. An unfinished training there is resumed.")],
    label: Annotated[str, Option(help="The label's column.")] = defaults.LABEL_COLUMN,
    no_labels: Annotated[bool, Option("--no-labels", help="Keep the embedding instead of a task.")] = False,
    multi_label: Annotated[
        bool | None, Option("--multi-label/--single-label", help="Whether a label cell is a list of tags.")
    ] = None,
    group: Annotated[str | None, Option(help="A column, such as patient, whose clips belong together.")] = None,
    path_column: Annotated[str, Option(help="The files' column.")] = defaults.PATH_COLUMN,
    split_column: Annotated[str, Option(help="The split's column.")] = defaults.SPLIT_COLUMN,
    pattern: shared.Pattern = None,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = TrainOptions.seed,
    epochs: Annotated[
        int | None, Option(min=1, help="Epochs for the gates, and for a backbone without weights.")
    ] = None,
    task_epochs: Annotated[int | None, Option(min=1, help="Epochs for teaching the task.")] = None,
    batch_size: Annotated[int | None, Option(min=1)] = None,
    lr: Annotated[float | None, Option(help="The gates' peak learning rate.")] = None,
    seconds: Annotated[float | None, Option(help="Longer clips are cropped to this in training.")] = None,
    mode: Annotated[Literal["frozen", "joint"], Option(help="joint trains the backbone too.")] = defaults.MODE,
    objective: Annotated[
        str | None, Option(help="robust (the default), linear (quick) or paper (the default if joint).")
    ] = None,
    rank: Annotated[int | None, Option(min=1, help="The width of a bottleneck in each gate.")] = None,
    last_blocks: Annotated[
        int | None, Option(min=1, help="Blocks to gate; by default the top third, and at least two.")
    ] = None,
    open_channels: Annotated[
        int | None, Option(min=2, help="Directions of the embedding left open at ω = 1. Fewer remove more.")
    ] = None,
    augment: Annotated[list[str] | None, Option(help="eq (the default), mixstyle or none. Repeatable.")] = None,
    augment_domain: Annotated[
        list[str] | None, Option(help="Whose gates see augmented clips; by default device.")
    ] = None,
    impulse_responses: Annotated[
        str | None, Option(metavar="FOLDER", help="Microphone responses to augment with.")
    ] = None,
    one_recorder: Annotated[bool, Option("--one-recorder", help="The augmented domain has no column.")] = False,
    conditional: Annotated[list[str] | None, Option(help="A domain that is tied to the label. Repeatable.")] = None,
    class_weights: Annotated[bool, Option("--class-weights", help="Weigh rare classes up.")] = False,
    mixed_precision: Annotated[Literal["no", "bf16", "fp16"] | None, Option()] = None,
    workers: shared.Workers = None,
    overwrite: shared.Overwrite = False,
    processor: shared.Processor = None,
) -> None:
    """Train gates on a manifest's train split, teaching the task first if the backbone does not know it."""
    from ..workflows.train import train_run
    from . import output

    use_processor(processor)
    given: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in locals().items()
    }
    given |= {"domains": given["domain"], "augment_domains": given["augment_domain"]}
    given["columns"] = Columns(None if no_labels else label, group or None, path_column, split_column, pattern)
    names = [field.name for field in fields(TrainOptions)]
    options = TrainOptions(**{name: given[name] for name in names if given[name] not in (None, ())})
    train_run(
        manifest, out, options, overwrite=overwrite, workers=workers, on_checked=output.show_counts, say=output.say
    )
    output.say(f"Stored the run in {out}")
    output.suggest("sweep", out, manifest)


@app.command()
def sweep(
    run: shared.RunArgument,
    manifest: shared.ManifestArgument,
    split: Annotated[str, Option(help="The split to score.")] = defaults.SWEPT_SPLIT,
    domain: shared.TurnedDomains = None,
    step: shared.Step = defaults.OMEGA_STEP,
    grid: Annotated[bool, Option("--grid", help="Every combination of ω for two domains.")] = False,
    probe: Annotated[
        Literal["all", "converged", "whitened", "paper", "none"], Option(help="How leakage is measured.")
    ] = defaults.PROBE,
    probe_within: Annotated[
        bool, Option("--probe-within/--probe-on-train", help="Probes learn inside the split, or on the gates' clips.")
    ] = True,
    balanced: Annotated[bool, Option("--balanced", help="Score by balanced accuracy.")] = False,
    per_class: Annotated[bool, Option("--per-class", help="Add each class's recall.")] = False,
    out: Annotated[Path | None, Option(help="The folder for the CSV and figures; by default RUN/sweep-SPLIT.")] = None,
    label: shared.LabelColumn = None,
    group: shared.GroupColumn = None,
    path_column: shared.PathColumn = None,
    split_column: shared.SplitColumn = None,
    pattern: shared.Pattern = None,
    workers: shared.Workers = None,
    processor: shared.Processor = None,
) -> None:
    """Show the task's score and each domain's leakage at every ω."""
    from ..files import expanded
    from ..workflows.sweep import default_folder, sweep_run
    from . import output

    use_processor(processor)
    result = sweep_run(
        run,
        manifest,
        split=split,
        domains=domain or None,
        columns={"label": label, "group": group, "path": path_column, "split": split_column, "pattern": pattern},
        workers=workers,
        omegas=shared.omega_steps(step),
        grid=grid,
        probe=None if probe == "none" else probe,
        probe_within=probe_within,
        metric="balanced_accuracy" if balanced else None,
        per_class=per_class,
    )
    output.show_sweep(result, expanded(out) if out else default_folder(run, split))


@app.command()
def tune(
    run: shared.RunArgument,
    manifest: shared.ManifestArgument,
    where: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="Use only these rows. Repeatable.")] = None,
    split: Annotated[str | None, Option(help="By default valid, or test if no valid row matches.")] = None,
    domain: shared.TurnedDomains = None,
    step: shared.Step = defaults.OMEGA_STEP,
    store: Annotated[bool, Option("--store", help="Make the chosen ω the run's own.")] = False,
    label: shared.LabelColumn = None,
    group: shared.GroupColumn = None,
    path_column: shared.PathColumn = None,
    split_column: shared.SplitColumn = None,
    pattern: shared.Pattern = None,
    processor: shared.Processor = None,
) -> None:
    """Choose ω for a new device from a few clips, with no training. Only the dials of adapt need no labels."""
    from ..workflows.tune import tune_run
    from . import output

    use_processor(processor)
    tuning, used = tune_run(
        run,
        manifest,
        where=shared.pairs(where, "--where", "device=m7"),
        split=split,
        columns={"label": label, "group": group, "path": path_column, "split": split_column, "pattern": pattern},
        store=store,
        domains=domain or None,
        omegas=shared.omega_steps(step),
    )
    output.show_tuning(tuning, used, stored=store)


@app.command()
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


@app.command()
def predict(
    run: shared.RunArgument,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Audio files.", show_default=False)],
    omega: Annotated[
        list[str] | None, Option(metavar="DOMAIN=VALUE", help="Instead of the run's own. Repeatable.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print every label's score as JSON.")] = False,
    processor: Annotated[ProcessorName, Option(help="Where the model runs.")] = "cpu",
) -> None:
    """Label audio files."""
    from ..classifier import AudioClassifier
    from . import output

    use_processor(processor)
    setting = shared.omega_pairs(omega)
    classifier = AudioClassifier.from_pretrained(run).to(processor)
    if setting:
        classifier.set_omega(setting)
    output.show_predictions(files, classifier.predict(files), as_json=as_json, tags=classifier.multi_label)


@app.command()
def export(
    run: shared.RunArgument,
    path: Annotated[Path, Argument(metavar="MODEL.onnx", help="The file to write.", show_default=False)],
) -> None:
    """Write an ONNX model whose ω values are inputs."""
    with needs_extra("export"):
        from ..workflows.export import export_run

        summary = export_run(run, path)
    from . import output

    output.say(
        f"Wrote {summary.path} ({summary.size_bytes / 1e6:.1f} MB), within {summary.largest_difference:.0e} of PyTorch."
    )
    shape = ", ".join(map(str, summary.input_shape))
    output.say(
        f"Inputs: {summary.input} [{shape}] at {summary.sample_rate} Hz, {', '.join(summary.omega_inputs.values())}"
    )
    output.say(f"Outputs: {', '.join(summary.outputs)}")
