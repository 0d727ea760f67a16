"""`congater-audio train`."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from .. import defaults
from ..workflows.columns import Columns
from . import options as shared
from .processor import use_processor


def train(
    manifest: shared.ManifestArgument,
    domain: Annotated[list[str], Option(help="A column whose information the gates remove. Repeatable.")],
    backbone: Annotated[str, Option(help="passt, passt-mini, or a transformers model's hub id or folder.")],
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. An unfinished training there is resumed.")],
    revision: shared.Revision = None,
    label: Annotated[str, Option(help="The label's column.")] = defaults.LABEL_COLUMN,
    no_labels: Annotated[bool, Option("--no-labels", help="Keep the embedding instead of a task.")] = False,
    text: Annotated[
        str | None, Option(metavar="COLUMN", help="Transcripts instead of labels, for a CTC model.")
    ] = None,
    multi_label: shared.MultiLabel = None,
    regression: shared.Regression = False,
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column that must stay readable at ω = 1. Repeatable.")
    ] = None,
    bins: shared.Bins = None,
    group: Annotated[str | None, Option(help="A column, such as patient, whose clips belong together.")] = None,
    path_column: Annotated[str, Option(help="The files' column.")] = defaults.PATH_COLUMN,
    split_column: Annotated[str, Option(help="The split's column.")] = defaults.SPLIT_COLUMN,
    pattern: shared.Pattern = None,
    seed: Annotated[int, Option(min=0, max=2**31 - 1)] = 0,
    epochs: Annotated[
        int | None, Option(min=1, help="Epochs for the gates, and for a backbone without weights.")
    ] = None,
    task_epochs: Annotated[int | None, Option(min=1, help="Epochs for training on the task.")] = None,
    batch_size: Annotated[int | None, Option(min=1)] = None,
    lr: Annotated[float | None, Option(help="The gates' peak learning rate.")] = None,
    seconds: Annotated[float | None, Option(help="Longer clips are cropped to this in training.")] = None,
    mode: Annotated[Literal["frozen", "joint"], Option(help="joint trains the backbone too.")] = defaults.MODE,
    objective: Annotated[
        str | None, Option(help="robust (the default), linear (quick) or paper (the default if joint).")
    ] = None,
    rank: Annotated[int | None, Option(min=1, help="The width of a bottleneck in each gate.")] = None,
    layer: Annotated[int | None, Option(min=1, help="Clean the frames that leave this block, counted from 1.")] = None,
    last_blocks: Annotated[
        int | None, Option(min=1, help="Blocks to gate; by default the top one, or all for paper.")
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
    """Train gates on a manifest's train split, training on the task first if the backbone does not know it."""
    from ..methods.fitting import given_settings, make_method
    from ..runtime.hardware import Hardware
    from ..workflows.options import TrainOptions
    from ..workflows.train import train_run
    from . import output

    use_processor(processor)
    given: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in locals().items()
    }
    given |= {"domains": given["domain"], "augment_domains": given["augment_domain"], "scratch_epochs": epochs}
    given["method"] = make_method(**given_settings(given | {"augment": (), "keep": ()}))  # training fills these in
    named = None if no_labels or text else label, group or None, path_column, split_column, pattern, text or None
    given["columns"] = Columns(*named, keep=tuple(keep or ()), regression=regression, bins=shared.bin_counts(bins))
    names = [field.name for field in fields(TrainOptions)]
    options = TrainOptions(**{name: given[name] for name in names if given[name] not in (None, ())})
    train_run(
        manifest,
        out,
        options,
        overwrite=overwrite,
        workers=workers,
        on_checked=output.show_counts,
        on_swept=output.show_closing,
        say=output.say,
    )
    if Hardware().is_main:
        output.say(f"Stored the run in {out}")
        output.suggest("sweep", out, manifest)
