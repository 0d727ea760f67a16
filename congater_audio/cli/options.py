"""Arguments that several commands share, and the NAME=VALUE form."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import InputError
from .processor import ProcessorName

RunArgument = Annotated[str, Argument(metavar="RUN", help="A run's folder or hub id.", show_default=False)]
ManifestArgument = Annotated[Path, Argument(metavar="DATA", help="A table or a folder of clips.", show_default=False)]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a run that is already in the folder.")]
Workers = Annotated[int | None, Option(min=0, max=256, help="Processes that read audio.")]
Processor = Annotated[ProcessorName | None, Option(help="Where the model runs; by default a GPU if there is one.")]
Step = Annotated[float, Option(help="The step between values of ω.")]
TurnedDomains = Annotated[list[str] | None, Option("--domain", help="A domain to turn; by default all.")]
Omega = Annotated[list[str] | None, Option(metavar="DOMAIN=VALUE", help="Instead of the run's own. Repeatable.")]
Clips = Annotated[list[Path], Argument(metavar="PATH...", help="Audio files, folders or tables.", show_default=False)]
Revision = Annotated[str | None, Option(help="The backbone's branch, tag or commit on the hub.")]
MultiLabel = Annotated[
    bool | None, Option("--multi-label/--single-label", help="Whether a label cell is a list of tags.")
]
Regression = Annotated[bool, Option("--regression", help="The label is a number.")]
Bins = Annotated[
    list[str] | None, Option(metavar="DOMAIN=COUNT", help="Cut a numeric domain at its quantiles. Repeatable.")
]

_AS_TRAINED = "By default, as in training."
LabelColumn = Annotated[str | None, Option("--label", help=f"The label's column. {_AS_TRAINED}")]
TextColumn = Annotated[str | None, Option("--text", help=f"The transcripts' column. {_AS_TRAINED}")]
GroupColumn = Annotated[str | None, Option("--group", help=f'The group\'s column, or "" for none. {_AS_TRAINED}')]
PathColumn = Annotated[str | None, Option("--path-column", help=f"The files' column. {_AS_TRAINED}")]
SplitColumn = Annotated[str | None, Option("--split-column", help=f"The split's column. {_AS_TRAINED}")]
Pattern = Annotated[str | None, Option(help="Columns from the files' names, such as {label}_{speaker}_{take}.wav.")]

_SMALLEST_STEP = 0.001


def pairs(texts: list[str] | None, flag: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts or []:
        name, equals, value = text.partition("=")
        if not equals or not name.strip():
            raise InputError(f"{flag} takes NAME=VALUE, as in {flag} {example}; got {text!r}.")
        if name.strip() in found:
            raise InputError(f"{flag} names {name.strip()!r} twice. Give it one value.")
        found[name.strip()] = value.strip()
    return found


def omega_pairs(texts: list[str] | None) -> dict[str, float]:
    omega = {}
    for domain, value in pairs(texts, "--omega", "device=0.9").items():
        try:
            omega[domain] = float(value)
        except ValueError as error:
            raise InputError(
                f"--omega {domain}={value} is not a number. Write one such as 0.9, with one --omega a domain."
            ) from error
    return omega


def bin_counts(texts: list[str] | None) -> dict[str, int]:
    counts = pairs(texts, "--bins", "age=5")
    for domain, count in counts.items():
        if not count.isdecimal() or int(count) == 1:
            raise InputError(f"--bins {domain}={count} needs a whole number from 2, or 0 if the values are names.")
    return {domain: int(count) for domain, count in counts.items()}


def omega_steps(step: float) -> list[float]:
    if not _SMALLEST_STEP <= step <= 1:
        raise InputError(f"--step must lie from {_SMALLEST_STEP} to 1; got {step}.")
    return [round(min(count * step, 1), 6) for count in range(int(1 / step) + 2)]
