"""`congater-audio train`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from .. import defaults
from . import options


def train(
    data: options.Data,
    domain: Annotated[list[str], Option(help="A column whose information the gates remove. Repeatable.")],
    backbone: Annotated[str, Option(help="passt, passt-mini, or a transformers model's hub id or folder.")],
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. An unfinished training there is resumed.")],
    revision: options.Revision = None,
    new_head: Annotated[bool, Option("--new-head", help="Replace a fine-tuned backbone's head.")] = False,
    label: Annotated[str, Option(help="The label's column.")] = defaults.LABEL_COLUMN,
    no_labels: Annotated[bool, Option("--no-labels", help="Keep the embedding instead of a task.")] = False,
    text: options.Text = None,
    multi_label: options.MultiLabel = None,
    regression: options.Regression = False,
    keep: options.Keep = None,
    bins: options.Bins = None,
    kinds: options.Kinds = None,
    group: options.Group = None,
    path_column: options.PathColumn = None,
    split_column: options.SplitColumn = None,
    pattern: options.Pattern = None,
    seed: options.Seed = defaults.SEED,
    epochs: Annotated[int | None, Option(min=1, help="Epochs for the block gates.")] = None,
    task_epochs: Annotated[int | None, Option(min=1, help="Epochs for a backbone without weights.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Clips in a batch.")] = None,
    lr: Annotated[float | None, Option(help="The block gates' peak learning rate.")] = None,
    seconds: Annotated[float | None, Option(help="Longer clips are cropped to this in training.")] = None,
    mode: Annotated[Literal["frozen", "joint"], Option(help="joint trains the backbone too.")] = defaults.MODE,
    objective: Annotated[
        str | None, Option(help="robust (the default), linear (quick) or paper (the default if joint).")
    ] = None,
    rank: Annotated[int | None, Option(min=1, help="The width of a bottleneck in each block gate.")] = None,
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
    mixed_precision: Annotated[Literal["no", "bf16", "fp16"] | None, Option(help="By default accelerate's.")] = None,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
    processor: options.Processor = None,
) -> None:
    """Fit gates on the data's train split, and store them at ω = 1. A backbone that lacks the task learns it first."""
    from ..data.columns import Columns
    from ..files import expanded
    from ..runtime.hardware import Hardware
    from ..workflows.reading import Reading
    from ..workflows.train import Training
    from ..workflows.train_settings import TrainSettings
    from . import output, run_folder

    options.use_processor(processor)
    is_main = Hardware().is_main
    folder = expanded(out)
    run_folder.check_free(folder, overwrite=overwrite)
    keywords = options.reading_keywords(
        label="" if no_labels or text else label,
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
    reading, _ = Reading.from_keywords(keywords)
    settings = TrainSettings(
        domains=domain,
        backbone=backbone,
        revision=revision,
        new_head=new_head,
        columns=reading.applied_to(Columns()),
        multi_label=multi_label,
        fit_options={
            "mode": mode,
            "objective": objective,
            "epochs": epochs,
            "lr": lr,
            "open_channels": open_channels,
            "conditional": conditional,
        },
        task_epochs=task_epochs,
        class_weights=class_weights,
        seconds=seconds,
        layer=layer,
        last_blocks=last_blocks,
        rank=rank,
        augment=augment or TrainSettings.augment,
        augment_domains=augment_domain or None,
        impulse_responses=impulse_responses,
        one_recorder=one_recorder,
        seed=seed,
        batch_size=batch_size,
        workers=workers,
        mixed_precision=mixed_precision,
    )

    training = Training(data, settings)
    if is_main:
        output.show_counts(training.manifest)
    classifier = run_folder.train_into(folder, training, overwrite=overwrite)
    if is_main:
        output.show_training(training)
        output.say(f"Stored the run in {out}, at ω: {output.spell_omega(classifier)}")
        output.suggest("sweep", out, data)
