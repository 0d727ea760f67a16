"""What `predict` and `embed` share: going through listed clips, and choosing a file for the results."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from ..classifier import AudioClassifier
from ..data.audio import AudioFileError
from ..data.listing import ListedClip, Listing, list_clips
from ..data.records import holds_results
from ..data.segments import Recording, Segment
from ..data.sources import METADATA
from ..errors import InputError
from ..files import expanded
from ..progress import working
from ..runtime.hardware import Hardware
from .stored_split import SPLIT_FILE

Result = TypeVar("Result")
_CLIPS_AT_ONCE = 256


def opened(
    run: str, paths: Sequence[Path], omega: Mapping[str, float], **options: str | None
) -> tuple[AudioClassifier, Listing]:
    """The run on this process's device at `omega`, and the clips. `options` are those of `list_clips`."""
    classifier = AudioClassifier.from_pretrained(run).to(Hardware().device)
    if omega:
        classifier.set_omega(omega)
    return classifier, list_clips(paths, trained=classifier.metadata.get("columns"), **options)


def results_of(
    listing: Listing, compute: Callable[[list[Recording]], Iterable[Result]], report: Callable[[str], None]
) -> Iterator[tuple[ListedClip, Result]]:
    """In order, a few at a time. Each problem is reported as it is met, and added to the listing's.

    Several processes share the work, and each gets all results. Only the main one reports.
    """

    def attempt(clips: list[ListedClip]) -> list[tuple[ListedClip, Result] | str]:
        try:
            return list(zip(clips, compute([clip.recording for clip in clips]) if clips else [], strict=True))
        except AudioFileError as error:
            half = len(clips) // 2
            return attempt(clips[:half]) + attempt(clips[half:]) if half else [clips[0].problem(error)]

    hardware = Hardware()
    for problem in listing.problems if hardware.is_main else ():
        report(problem)
    at_once = _CLIPS_AT_ONCE * hardware.processes
    with working("Clips", len(listing.clips)) as step:
        for start in range(0, len(listing.clips), at_once):
            some = listing.clips[start : start + at_once]
            size = math.ceil(len(some) / hardware.processes)
            for outcome in chain.from_iterable(hardware.from_all(attempt(some[hardware.rank * size :][:size]))):
                if not isinstance(outcome, str):
                    yield outcome
                    continue
                listing.problems.append(outcome)
                if hardware.is_main:
                    report(outcome)
            step.advance(len(some))


def check_complete(listing: Listing, done: int) -> None:
    if listing.problems:
        rest = f"The other {done:,} have their results." if done else "None has a result."
        raise InputError(f"Some clips were skipped, for the reasons above. {rest}")


def namer_of(listing: Listing) -> Callable[[ListedClip], dict[str, Any]]:
    """What tells a result from the others: `path`, and `start` and `end` for all if any clip is a segment."""
    timed = any(isinstance(clip.recording, Segment) for clip in listing.clips)

    def names(clip: ListedClip) -> dict[str, Any]:
        part = Segment.of(clip.recording)
        return {"path": clip.path} | ({"start": part.start, "end": part.end} if timed else {})

    return names


def checked_output(out: Path, suffixes: Sequence[str], inputs: Sequence[Path]) -> Path:
    """Refuse, before any work, a file of an unknown kind, or one that is or would become a part of the data."""
    target = expanded(out)
    if target.suffix.lower() not in suffixes or target.is_dir():
        raise InputError(f"--out names a file that ends in {' or '.join(suffixes)}; got {out}.")
    if target.name.lower() == SPLIT_FILE and target.with_name("run.json").exists():
        raise InputError(f"--out {out} would replace a part of a run. Name another file.")
    is_shard = target.suffix.lower() == ".parquet" and target.exists() and not holds_results(target)
    for path in filter(Path.exists, map(expanded, inputs)):
        inside = target.resolve().is_relative_to(path.resolve())
        beside = target.resolve().parent == path.resolve().parent
        if (target.exists() and target.samefile(path)) or (inside and is_shard):
            raise InputError(f"--out {out} would replace a part of the data. Name another file.")
        if target.name.lower() in METADATA and (inside or (beside and path.is_file())):
            raise InputError(f"--out {out} would replace or become the table of its folder. Name another file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise InputError(f"{out} cannot be written. Check its permissions, or name another file.")
    return target
