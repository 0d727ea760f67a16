"""Finding recordings in folders, and what the folders' names say about them."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from ..errors import InputError
from ..files import StrPath, expanded
from .report import abbreviate
from .splits import SPLIT_SPELLINGS
from .text import fold

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".w64", ".rf64", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".flac", ".wv"),
    *(".mp3", ".ogg", ".oga", ".opus", ".aac", ".m4a", ".mp4", ".3gp", ".3gpp", ".amr", ".webm", ".weba", ".mka"),
    *(".wma", ".m4b", ".m4r", ".mpga", ".mp2", ".spx", ".awb", ".3ga", ".3g2", ".adts", ".snd", ".voc"),
    *(".mov", ".m4v", ".mkv", ".avi", ".wmv", ".asf", ".ogv", ".flv", ".mpg", ".mpeg", ".mts", ".m2ts"),
)
_NO_RECORDINGS = (".txt", ".md", ".pdf", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet", ".npz", ".png", ".db")
_SPLIT_WORDS = SPLIT_SPELLINGS | {"eval": "test", "evaluation": "test"}


def find_audio(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """The files among `paths` and the audio files in the folders among them, sorted, each once.

    Earlier releases documented this. The commands use `list_clips`, which reads tables too.
    """
    found: set[Path] = set()
    for path in map(expanded, [paths] if isinstance(paths, str | os.PathLike) else paths):
        inside = [path / name for name in visible_files(path) if is_audio(name)] if path.is_dir() else [path]
        if not inside:
            raise no_audio_in(path)
        found.update(file for file in inside if not file.name.startswith("._"))
    return sorted(found)


def is_audio(name: str) -> bool:
    return name.lower().endswith(AUDIO_SUFFIXES)


def warn_of_other_files(folder: Path, names: Sequence[str]) -> None:
    """A recording under an unknown suffix would go missing without a word. Notes on a clip share its name."""
    stems = {PurePosixPath(name).stem for name in names if is_audio(name)}
    others = [name for name in names if not name.lower().endswith(_NO_RECORDINGS) and PurePosixPath(name).suffix]
    if others := [name for name in others if PurePosixPath(name).stem not in stems]:
        warnings.warn(
            f"In {folder}, these have no audio suffix and are left out: {abbreviate(others, shown=3)}.", stacklevel=2
        )


def no_audio_in(folder: Path) -> InputError:
    return InputError(f"The folder {folder} holds no audio file. Their names end in {', '.join(AUDIO_SUFFIXES)}.")


def visible_files(folder: Path, _above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Paths relative to `folder`, with `/`. Links to folders are followed, unless they lead back up."""
    if (real := folder.resolve()) in _above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be opened ({error.strerror}). Check its permissions.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):  # from zip files and Synology drives
            continue
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in visible_files(folder / entry.name, (*_above, real)))
        else:
            yield entry.name


def folder_columns(paths: Sequence[str]) -> dict[str, list[str]]:
    """The `split` and the `label` that the folders of these relative paths give, where they leave no doubt."""
    folders = [path.split("/")[:-1] for path in paths]
    columns = {}
    for depth in range(max(map(len, folders))):
        names = ["".join(parts[depth : depth + 1]) for parts in folders]
        worded = {name: split_in_name(name) for name in set(names)}
        if all(worded.values()) and len(set(worded.values())) > 1:  # such as train-clean-100 and test-clean
            names = [worded[name] for name in names]
        splits = {SPLIT_SPELLINGS.get(fold(name)) for name in set(names)}
        # One split's name among others is a class, such as the sound of a train.
        if None not in splits or len(splits - {None}) > 1:
            if splits != {"train"}:  # a corpus that is all train has yet to be split
                columns["split"] = names
            folders = [parts[:depth] + parts[depth + 1 :] for parts in folders]
            break
    while max(map(len, folders)) > 1 and len({tuple(parts[:1]) for parts in folders}) == 1:
        folders = [parts[1:] for parts in folders]  # such as audio/ above all labels
    if max(map(len, folders)) == 1:
        columns["label"] = ["".join(parts) for parts in folders]
    return columns


def split_in_name(path: str) -> str:
    """As `datasets` finds it: a split's word between signs or digits, in the folders' names or else in the last one."""
    for part in path.lower().rpartition("/")[::2]:
        if len(splits := {_SPLIT_WORDS.get(word) for word in re.split(r"[-._ /0-9]", part)} - {None}) == 1:
            return str(splits.pop())
    return ""
