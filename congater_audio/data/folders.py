"""Where recordings lie: paths as users write them, the files in a folder, and what folders' names say."""

import os
import posixpath
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

import pandas as pd

from ..errors import InputError
from ..files import StrPath, expanded
from .report import abbreviate, unusable_rows
from .splits import split_called, split_in_name
from .text import plain_text

AUDIO_SUFFIXES = (
    *(".wav", ".wave", ".bwf", ".w64", ".rf64", ".aif", ".aiff", ".aifc", ".au", ".caf", ".sph", ".flac", ".wv"),
    *(".mp3", ".ogg", ".oga", ".opus", ".aac", ".m4a", ".mp4", ".3gp", ".3gpp", ".amr", ".webm", ".weba", ".mka"),
    *(".wma", ".m4b", ".m4r", ".mpga", ".mp2", ".spx", ".awb", ".3ga", ".3g2", ".adts", ".snd", ".voc"),
    *(".mov", ".m4v", ".mkv", ".avi", ".wmv", ".asf", ".ogv", ".flv", ".mpg", ".mpeg", ".mts", ".m2ts"),
)
COMPANION_PREFIX = "._"
"""On a foreign drive, macOS puts a small file with this prefix beside each real one."""

_NOTE_SUFFIXES = (".txt", ".md", ".pdf", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".parquet", ".npz", ".png", ".db")
_LITTER_FOLDERS = ("__MACOSX", "@eaDir")  # from zip files and Synology drives
_WINDOWS_ROOT = r"[A-Za-z]:[\\/]|\\\\\w"


def find_audio(paths: StrPath | Iterable[StrPath]) -> list[Path]:
    """List the files among `paths` and the audio files in the folders among them, sorted and each once."""
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    files: set[Path] = set()
    for path in map(expanded, paths):
        if path.is_dir():
            clips = [path / name for name in visible_files(path) if is_audio(name)]
            if not clips:
                raise no_audio_in(path)
            files.update(clips)
        elif not path.name.startswith(COMPANION_PREFIX):
            files.add(path)
    return sorted(files)


def is_audio(name: str) -> bool:
    """Tell whether a file's name ends like that of a recording or a video."""
    return name.lower().endswith(AUDIO_SUFFIXES)


def no_audio_in(folder: Path) -> InputError:
    """Return the error for a folder without recordings."""
    return InputError(f"The folder {folder} holds no audio file. Their names end in {', '.join(AUDIO_SUFFIXES)}.")


def visible_files(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the files below `folder` as sorted relative paths with `/`. Hidden files and folders are passed over.

    Links to folders are followed, unless they lead back to one of the `ancestors` that the walk came through.
    """
    real_folder = folder.resolve()
    if real_folder in ancestors:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be opened ({error.strerror}). Check its permissions.") from error
    for entry in entries:
        if entry.name.startswith(".") or entry.name in _LITTER_FOLDERS:
            continue
        if not entry.is_dir():
            yield entry.name
            continue
        for name in visible_files(folder / entry.name, (*ancestors, real_folder)):
            yield f"{entry.name}/{name}"


def warn_of_other_files(folder: Path, names: Sequence[str]) -> None:
    """Warn of files that may be recordings under an unknown suffix. One named like a clip holds notes on that clip."""
    clip_stems = {PurePosixPath(name).stem for name in names if is_audio(name)}
    left_out = []
    for name in names:
        path = PurePosixPath(name)
        if path.suffix and path.suffix.lower() not in _NOTE_SUFFIXES and path.stem not in clip_stems:
            left_out.append(name)
    if left_out:
        listed = abbreviate(left_out, shown=3)
        warnings.warn(f"In {folder}, these have no audio suffix and are left out: {listed}.", stacklevel=2)


def folder_columns(paths: Sequence[str]) -> dict[str, list[str]]:
    """Return the `split` and the `label` that the folders of these relative paths give, where they leave no doubt."""
    folders = [path.split("/")[:-1] for path in paths]
    columns = {}
    for level in range(_depth(folders)):
        splits = _splits_at(folders, level)
        if splits is None:
            continue
        if {split_called(name) for name in set(splits)} != {"train"}:  # a corpus that is all train has yet to be split
            columns["split"] = splits
        folders = [names[:level] + names[level + 1 :] for names in folders]
        break

    # A folder above all clips, such as audio/, says nothing about them.
    while _depth(folders) > 1 and len(set(_names_at(folders, 0))) == 1:
        folders = [names[1:] for names in folders]
    if _depth(folders) == 1:
        columns["label"] = _names_at(folders, 0)
    return columns


def _depth(folders: Sequence[list[str]]) -> int:
    return max(map(len, folders))


def _names_at(folders: Sequence[list[str]], level: int) -> list[str]:
    """Give each clip's folder at one level, or an empty name for a clip that lies higher up."""
    return [names[level] if level < len(names) else "" for names in folders]


def _splits_at(folders: Sequence[list[str]], level: int) -> list[str] | None:
    """Give each clip's split if the folders at this level are splits, and None if they are not."""
    names = _names_at(folders, level)
    split_of_name = {name: split_in_name(name) for name in set(names)}
    if all(split_of_name.values()) and len(set(split_of_name.values())) > 1:  # such as train-clean-100 and test-clean
        return [split_of_name[name] for name in names]
    splits = {split_called(name) for name in set(names)}
    # One split's name among other names is a class, such as the sound of a train.
    if "" in splits and len(splits - {""}) < 2:
        return None
    return names


def parse_paths(cells: pd.Series, folder: Path) -> tuple[pd.Series, list[str]]:
    """Return the absolute paths of cells that start from `folder`, and the problems. An unusable path is empty."""
    is_foreign = cells.str.match(_WINDOWS_ROOT) & (os.name != "nt")
    problems = unusable_rows(cells[cells == ""], "The path is empty", "Fill it in, or remove the row.")
    problems += unusable_rows(
        cells[is_foreign], "The path starts at a Windows drive or share", "Make it relative to the manifest."
    )
    root = str(folder)
    paths = cells.mask(is_foreign, "").map(lambda cell: _locate(root, cell))
    return paths, problems


def portable_path(cell: str) -> str:
    """Return a written path in a form that is the same whichever system wrote it."""
    composed = unicodedata.normalize("NFC", cell)
    return posixpath.normpath(composed.replace("\\", "/"))


def _locate(root: str, cell: str) -> str:
    """Make a path absolute. One with accents is sought in each of the ways that systems store them."""
    if not cell:
        return ""
    if cell.isascii():
        return _absolute(root, cell)
    composed = unicodedata.normalize("NFC", cell)
    for spelling in (cell, composed, unicodedata.normalize("NFD", cell), plain_text(cell)):
        path = _absolute(root, spelling)
        if os.path.exists(path):  # noqa: PTH110
            return path
    return _absolute(root, composed)


def _absolute(root: str, path: str) -> str:
    # Strings and not Path objects, which would take seconds on a large corpus.
    return os.path.normpath(os.path.join(root, path.replace("\\", "/")))  # noqa: PTH118
