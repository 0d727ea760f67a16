"""Writing and reading files safely.

Every writer keeps two rules. An output never replaces an input or another program's file, and it is written whole
or not at all. `check_output` and `atomic_path` serve one file, and `FileSet` serves files that belong together.
"""

import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from .errors import InputError, explained

StrPath: TypeAlias = str | os.PathLike[str]

JSON_SIGNATURE = '"format_version"'
"""The key that begins each JSON file of this package."""

_SCRATCH_PREFIX = ".partial-"
_SCRATCH_PATTERN = _SCRATCH_PREFIX + "[0-9a-f]" * 8 + "*"
# Inside a scratch folder, this one receives the old files. Once it exists, all new files are complete.
_REPLACED_FOLDER = ".replaced"
# No save takes an hour, so a scratch file of that age belongs to a process that was killed.
_ABANDONED_SECONDS = 3600
# A signature stands at the start of its file, and another program's file may be huge.
_SIGNATURE_BYTES = 65_536


def expanded(path: StrPath) -> Path:
    """Return the path with `~` as the home folder. `Path.expanduser` would raise on a file named `~clip.wav`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def check_output(path: StrPath, *, is_ours: Callable[[Path], bool], inputs: Iterable[object] = ()) -> Path:
    """Return the expanded path of an output file, or refuse it if writing there would lose something.

    Call this before the work begins, so that a refusal costs no time.

    Args:
        path: The file that is to be written.
        is_ours: Tells whether a file that is already there is an earlier output, which may be replaced.
        inputs: What the job reads. Entries that are not files, such as a DataFrame or a hub id, are passed over.
    """
    target = expanded(path)
    if target.is_dir():
        raise InputError(f"{target} is a folder. Name a file to write.")
    if target.exists():
        if any(_is_same_file(target, source) for source in inputs):
            raise InputError(f"{target} is an input, and the output would replace it. Write to another place.")
        if target.stat().st_size > 0 and not is_ours(target):
            raise InputError(
                f"{target} is no earlier output of this kind, and the output would replace it. "
                "Write to another place, or move that file away."
            )
    _check_writable(target)
    return target


def has_signature(path: Path, signature: str) -> bool:
    """Tell whether `path` is a file with the text `signature` near its start."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature.encode() in file.read(_SIGNATURE_BYTES)


def _is_same_file(target: Path, source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    source_path = expanded(source)
    return source_path.exists() and target.samefile(source_path)


def _check_writable(target: Path) -> None:
    """Look at the nearest part of the path that exists, since the rest is created on writing."""
    nearest = next(path for path in [target, *target.absolute().parents] if path.exists())
    if nearest != target and not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a folder is needed. Name a new or an existing folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{target} cannot be written. Check the permissions of {nearest}, or write to another place.")


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends well, so that a crash leaves the old file."""
    target = expanded(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(_scratch_name() + target.suffix)
    try:
        with errors_naming(target, scratch):
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@dataclass(frozen=True)
class FileSet:
    """Files in one folder that belong together, such as those of a run or of a report.

    Attributes:
        index: The name of the file that marks the set as complete. It leaves first and arrives last, so that no
            reader meets a mix of old and new files.
        signature: Text near the start of the index that shows that this package wrote it. Files of the set are
            replaced only where such an index lies beside them.
        members: Glob patterns for the other files. An old member goes even if no new file takes its place.
    """

    index: str
    signature: str
    members: tuple[str, ...] = ()

    def check(self, folder: StrPath, *, inputs: Iterable[object] = ()) -> Path:
        """Return the expanded folder, or refuse it if the set would replace an input or another program's file."""
        target = expanded(folder)
        settle(target, older_than=_ABANDONED_SECONDS)
        self._check_files(target, self._old_files(target), inputs)
        return target

    @contextmanager
    def writing(self, folder: StrPath, *, inputs: Iterable[object] = ()) -> Iterator[Path]:
        """Yield a scratch folder whose files replace the set in `folder` all together, or not at all.

        After a failure the old files are back. After a kill, `settle` moves the rest of the new ones in.
        """
        inputs = list(inputs)
        target = self.check(folder, inputs=inputs)
        scratch = target / _scratch_name()
        finished_moves: list[tuple[Path, Path]] = []
        try:
            with errors_naming(target, scratch):
                scratch.mkdir(parents=True)
                yield scratch
                new_files = sorted(scratch.iterdir(), key=lambda path: path.name == self.index)
                old_files = self._old_files(target, [path.name for path in new_files])
                self._check_files(target, old_files, inputs)
                replaced = scratch / _REPLACED_FOLDER
                replaced.mkdir()
                moves = [(path, replaced / str(number)) for number, path in enumerate(old_files)]
                moves += [(path, target / path.name) for path in new_files]
                for source, destination in moves:
                    finished_moves.append((source, destination))  # first, since an interrupt may follow the move
                    source.replace(destination)
            finished_moves.clear()
        finally:
            # Should undoing fail too, the scratch folder stays for `settle`.
            for source, destination in reversed(finished_moves):
                if not source.exists():
                    shutil.move(destination, source)
            shutil.rmtree(scratch / _REPLACED_FOLDER, ignore_errors=True)
            shutil.rmtree(scratch, ignore_errors=True)

    def _old_files(self, folder: Path, new_names: Iterable[str] = ()) -> list[Path]:
        """List what writing would replace or remove, with the index first."""
        paths = [folder / name for name in (self.index, *new_names)]
        for pattern in self.members:
            paths += sorted(folder.glob(pattern))
        return [path for path in dict.fromkeys(paths) if path.exists()]

    def _check_files(self, folder: Path, old_files: list[Path], inputs: Iterable[object]) -> None:
        holds_our_set = has_signature(folder / self.index, self.signature)
        inputs = list(inputs)
        for path in [*old_files, folder / self.index]:
            check_output(path, is_ours=lambda _: holds_our_set, inputs=inputs)


def settle(folder: Path, *, older_than: float = 0) -> None:
    """Clean up after saves into `folder` that were killed.

    A save that had begun to move its files is finished. Other scratch files are deleted, unless they are younger
    than `older_than` seconds and so may belong to a save that still runs.
    """
    for scratch in list(folder.glob(_SCRATCH_PATTERN)):
        with suppress(OSError):  # its own process has just removed it, or the folder is read-only
            if (scratch / _REPLACED_FOLDER).is_dir():
                _move_files_in(scratch, folder)
            elif older_than and time.time() - scratch.stat().st_mtime < older_than:
                continue
            if scratch.is_dir():
                shutil.rmtree(scratch)
            else:
                scratch.unlink()


def _move_files_in(scratch: Path, folder: Path) -> None:
    """Move JSON files last, since the index of stored gates or of a run is one."""
    new_files = [path for path in scratch.iterdir() if path.is_file()]
    for path in sorted(new_files, key=lambda path: (path.suffix == ".json", path.name)):
        path.replace(folder / path.name)


def _scratch_name() -> str:
    return _SCRATCH_PREFIX + uuid.uuid4().hex[:8]


@contextmanager
def errors_naming(target: Path, scratch: Path | None = None) -> Iterator[None]:
    """Make an `OSError` in the block name `target`. A failed write names no file, or else only the scratch file."""
    scratch = scratch or target
    try:
        yield
    except OSError as error:
        failed_path = Path(str(error.filename or scratch))
        if error.errno is not None and failed_path.is_relative_to(scratch):
            error.filename = str(target / failed_path.relative_to(scratch))
        raise


def write_json(path: StrPath, content: Mapping[str, Any]) -> None:
    """Write a JSON object as readable UTF-8, whole or not at all."""
    text = json.dumps(content, indent=2, ensure_ascii=False)
    with atomic_path(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")


def read_json(path: StrPath, *, newest_version: int) -> dict[str, Any]:
    """Read a JSON object whose `format_version` this release knows."""
    try:
        content = json.loads(expanded(path).read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise InputError(f"{path} has no valid format_version, so congater-audio did not write it. Save it again.")
    if version > newest_version:
        raise InputError(
            f"{path} has format version {version}, newer than the {newest_version} that this release reads. "
            "Upgrade congater-audio."
        )
    return content


def write_tensors(path: StrPath, tensors: Mapping[str, Tensor]) -> None:
    """Write named tensors from any device as a safetensors file, whole or not at all."""
    # safetensors refuses tensors that share memory, as tied weights do.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with atomic_path(path) as scratch:
        # Python writes the bytes, so that a full disk is an ordinary OSError.
        scratch.write_bytes(safetensors.torch.save(copies))


def read_tensors(path: StrPath) -> dict[str, Tensor]:
    """Read a safetensors file into memory. Windows could not replace the file while tensors were mapped from it."""
    try:
        mapped = safetensors.torch.load_file(expanded(path))
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Copy the whole folder, or save it again.") from error
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error
    return {name: tensor.clone() for name, tensor in mapped.items()}


def locate_folder(folder_or_hub_id: StrPath, files: list[str], *, revision: str | None = None) -> Path:
    """Return the local folder that holds the first of `files`. Given a hub id, fetch all of them first."""
    folder = expanded(folder_or_hub_id)
    if not folder.exists():
        if not isinstance(folder_or_hub_id, str):
            raise InputError(f"The folder {folder} does not exist. Check the path.")
        folder = _download(folder_or_hub_id, files, revision)
    index = folder / files[0]
    if not index.is_file() and any(folder.glob(f"{_SCRATCH_PATTERN}/{_REPLACED_FOLDER}")):
        time.sleep(1)  # a save that is still alive ends by itself
        settle(folder, older_than=math.inf)
    if not index.is_file():
        raise InputError(f"{folder_or_hub_id} holds no {index.name}. Name the folder or hub id that it was saved to.")
    return folder


def _download(hub_id: str, files: list[str], revision: str | None) -> Path:
    import huggingface_hub  # slow to import

    problem = f"{hub_id!r} is no local folder and could not be fetched from the Hugging Face Hub"
    with explained(problem, "Check the path or the id."):
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=files))
