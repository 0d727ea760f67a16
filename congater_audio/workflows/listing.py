"""The clips that `predict` and `embed` go through, where a bad one costs only its own result."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from ..classifier import AudioClassifier
from ..data.audio import AudioFileError
from ..data.columns import parse_paths, pick_columns
from ..data.records import is_unpacked
from ..data.sources import TABLE_SUFFIXES, read_source
from ..data.table import find_column
from ..defaults import PATH_COLUMN
from ..errors import InputError
from ..files import expanded
from ..runtime.hardware import Hardware
from ..runtime.progress import progress_bar

Result = TypeVar("Result")
_CLIPS_AT_ONCE = 256


@dataclass(frozen=True)
class ListedClip:
    path: str
    """As results name it: as its table spells it, or as it was found from the command line."""
    file: str
    cells: dict[str, str]
    """The other columns of its table."""


@dataclass
class Listing:
    clips: list[ListedClip] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why rows or files have no result."""

    def results(
        self, compute: Callable[[list[str]], Iterable[Result]], report: Callable[[str], None]
    ) -> Iterator[tuple[ListedClip, Result]]:
        """In order, a few at a time. Each problem is reported as it is met, and added to `problems`.

        Several processes share the work, and each gets all results. Only the main one reports.
        """

        def attempt(clips: list[ListedClip]) -> list[tuple[ListedClip, Result] | str]:
            try:
                return list(zip(clips, compute([clip.file for clip in clips]) if clips else [], strict=True))
            except AudioFileError as error:
                half = len(clips) // 2
                return attempt(clips[:half]) + attempt(clips[half:]) if half else [str(error)]

        hardware = Hardware()
        for problem in self.problems if hardware.is_main else ():
            report(problem)
        with progress_bar(hardware.is_main) as bar:
            task, at_once = bar.add_task("Clips", total=len(self.clips)), _CLIPS_AT_ONCE * hardware.processes
            for start in range(0, len(self.clips), at_once):
                some = self.clips[start : start + at_once]
                size = math.ceil(len(some) / hardware.processes)
                for outcome in chain.from_iterable(hardware.from_all(attempt(some[hardware.rank * size :][:size]))):
                    if not isinstance(outcome, str):
                        yield outcome
                        continue
                    self.problems.append(outcome)
                    if hardware.is_main:
                        report(outcome)
                bar.advance(task, len(some))

    def check_complete(self, done: int) -> None:
        if self.problems:
            rest = f"The other {done:,} have their results." if done else "None has a result."
            raise InputError(f"Some clips were skipped, for the reasons above. {rest}")


def list_clips(
    classifier: AudioClassifier, paths: Sequence[Path], *, path_column: str | None = None, pattern: str | None = None
) -> Listing:
    """Of audio files, folders and tables. Paths are sought in the run's column, and then in the usual ones."""
    listing = Listing()
    trained: Any = classifier.metadata.get("columns", {}).get("path", PATH_COLUMN)
    for path in map(expanded, paths):
        if not path.is_dir() and path.suffix.lower() not in TABLE_SUFFIXES:
            listing.clips.append(ListedClip(str(path), str(path), {}))
            continue
        column = path_column or trained
        source = read_source(path, path_column=column, pattern=pattern)
        if path_column is None and find_column(source.cells, column) is None:
            column = PATH_COLUMN
            source = read_source(path, pattern=pattern)
        written = pick_columns(source, {"path": column})["path"]
        files, problems = parse_paths(written, source.folder)
        names = written.map(lambda cell, folder=path: str(folder / cell)) if path.is_dir() else written
        names = names.mask(is_unpacked(files), files.map(lambda file: Path(file).name))
        others = source.cells.drop(columns=_path_columns(source.cells, column))
        rows = others.to_dict("records") or [{}] * len(files)
        listing.clips += [ListedClip(*clip) for clip in zip(names, files, rows, strict=True) if clip[1]]
        listing.problems += [*source.problems, *problems]
    return listing


def _path_columns(cells: pd.DataFrame, column: str) -> set[str]:
    return {found.name for name in (column, PATH_COLUMN) if (found := find_column(cells, name)) is not None}


def checked_output(out: Path, suffixes: Sequence[str], inputs: Sequence[Path]) -> Path:
    """Refuse, before any work, a file of an unknown kind or one that holds the data."""
    target = expanded(out)
    if target.suffix.lower() not in suffixes or target.is_dir():
        raise InputError(f"--out names a file that ends in {' or '.join(suffixes)}; got {out}.")
    for path in map(expanded, inputs) if target.exists() else ():
        is_table = target.stem.lower() == "metadata" or target.suffix.lower() == ".parquet"
        inside = path.is_dir() and is_table and target.resolve().is_relative_to(path.resolve())
        if inside or (path.exists() and target.samefile(path)):
            raise InputError(f"--out {out} would replace a part of the data. Name another file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target
