"""The arguments that several commands share, and how their text becomes Python's values."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from typer import Argument, Option

from ..errors import InputError

ProcessorName: TypeAlias = Literal["cpu", "cuda", "mps", "xpu"]

# What a command works on.
Run = Annotated[str, Argument(metavar="RUN", help="A run's folder or hub id.", show_default=False)]
Data = Annotated[Path, Argument(metavar="DATA", help="A table or a folder of clips.", show_default=False)]
Clips = Annotated[list[Path], Argument(metavar="PATH...", help="Audio files, folders or tables.", show_default=False)]
Backbone = Annotated[str | None, Option(help="passt, or a transformers model's hub id or folder.")]
Revision = Annotated[str | None, Option(help="The backbone's branch, tag or commit on the hub.")]

# The dials.
Omega = Annotated[list[str] | None, Option(metavar="DOMAIN=VALUE", help="Instead of the run's own. Repeatable.")]
Step = Annotated[float, Option(help="The step between values of ω.")]
TurnedDomains = Annotated[
    list[str] | None, Option("--domain", help="A domain to turn; by default all but the adapted. Repeatable.")
]
Probe = Annotated[Literal["all", "converged", "whitened", "linear", "paper"], Option(help="How leakage is measured.")]

# What the data's columns mean. A run knows those of its training.
Label = Annotated[str | None, Option("--label", help='The label\'s column, or "" for none.')]
Text = Annotated[str | None, Option("--text", metavar="COLUMN", help="Transcripts instead of labels, for a CTC model.")]
Group = Annotated[
    str | None, Option("--group", help='A column, such as patient, whose clips belong together, or "" for none.')
]
PathColumn = Annotated[str | None, Option("--path-column", help="The files' column.")]
SplitColumn = Annotated[str | None, Option("--split-column", help="The split's column.")]
Pattern = Annotated[str | None, Option(help="Columns from the files' names, such as {label}_{speaker}_{take}.wav.")]
MultiLabel = Annotated[
    bool | None, Option("--multi-label/--single-label", help="Whether a label cell is a list of tags.")
]
Regression = Annotated[bool, Option("--regression", help="The label is a number.")]
Keep = Annotated[list[str] | None, Option(metavar="COLUMN", help="A further column to keep readable. Repeatable.")]
Bins = Annotated[
    list[str] | None, Option(metavar="DOMAIN=COUNT", help="Cut a numeric domain at its quantiles. Repeatable.")
]
Kinds = Annotated[
    list[str] | None,
    Option("--kind", metavar="COLUMN=KIND", help="Whether a column holds classes or numbers. Repeatable."),
]

# How it runs. The processor is not called a device, since a device is a domain here.
Processor = Annotated[ProcessorName | None, Option(help="Where the model runs; by default a GPU if there is one.")]
Workers = Annotated[int | None, Option(min=0, max=256, help="Processes that read audio.")]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Fixes a split that is made, and all other randomness.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a run that is already in the folder.")]

# A finer step shows nothing new, and a tiny one would fill the memory before the limit on settings refuses it.
_SMALLEST_STEP = 0.001


def reading_keywords(*, bins: list[str] | None = None, kinds: list[str] | None = None, **flags: Any) -> dict[str, Any]:
    """Turn the flags on columns into the keywords of `read_manifest`, without those that were not given."""
    keywords: dict[str, Any] = {}
    for name, value in flags.items():
        if value == "":
            if name not in ("path_column", "split_column"):  # these two cannot be dropped
                keywords[name] = None
        elif value:
            keywords[name] = value
    if bins:
        keywords["bins"] = _bin_counts(bins)
    if kinds:
        keywords["kinds"] = pairs(kinds, "--kind", "year=numbers")
    return keywords


def pairs(texts: list[str] | None, flag: str, example: str) -> dict[str, str]:
    """Read the values of a repeatable flag that takes NAME=VALUE."""
    values: dict[str, str] = {}
    for text in texts or []:
        name, equals, value = text.partition("=")
        name = name.strip()
        if not equals or not name:
            raise InputError(f"{flag} takes NAME=VALUE, as in {flag} {example}; got {text!r}.")
        if name in values:
            raise InputError(f"{flag} names {name!r} twice. Give it one value.")
        values[name] = value.strip()
    return values


def omega_values(texts: list[str] | None) -> dict[str, float]:
    """Read the values of `--omega`."""
    omega = {}
    for domain, value in pairs(texts, "--omega", "device=0.9").items():
        try:
            omega[domain] = float(value)
        except ValueError as error:
            raise InputError(
                f"--omega {domain}={value} is not a number. Write one such as 0.9, with one --omega a domain."
            ) from error
    return omega


def omega_steps(step: float) -> list[float]:
    """List the values of ω from 0 in steps of `--step`. The last is 1, even if the steps do not meet it."""
    if not _SMALLEST_STEP <= step <= 1:
        raise InputError(f"--step must lie from {_SMALLEST_STEP} to 1; got {step}.")
    return [round(min(count * step, 1), 6) for count in range(int(1 / step) + 2)]


def _bin_counts(texts: list[str]) -> dict[str, int]:
    counts = {}
    for domain, count in pairs(texts, "--bins", "age=5").items():
        if not count.isdecimal() or int(count) == 1:
            raise InputError(f"--bins {domain}={count} needs a whole number from 2, or 0 if the values are names.")
        counts[domain] = int(count)
    return counts


def use_processor(name: ProcessorName | None) -> None:
    """Refuse a processor that is not there. Otherwise tell accelerate, which every later step asks."""
    if name is None:
        return
    import torch

    present = ["cpu"]
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        present.append(accelerator.type)
    if name not in present:
        raise InputError(f"torch finds no {name} processor here. Give --processor {' or '.join(present)}.")
    os.environ["ACCELERATE_USE_CPU"] = str(name == "cpu")
