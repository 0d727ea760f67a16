"""Stored files: written whole or not at all, and read with their format version checked."""

import json
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from .errors import InputError, explained

StrPath: TypeAlias = str | os.PathLike[str]

_PARTIAL, _OLD = ".partial-", ".replaced"
_ABANDONED_SECONDS = 3600


def expanded(path: StrPath) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise on a file named `~clip.wav`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends well, so a crash leaves the old file."""
    target = expanded(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f"{_PARTIAL}{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        with errors_naming(target, scratch):
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_files(folder: StrPath, *, last: str, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose files replace those of `folder` all together, or not at all.

    What matches the patterns `outdated` goes too. The file `last` leaves first and arrives last, so that no reader
    meets a mix. After a failure the old files are back; after a kill, `settle` moves the rest of the new ones in.
    """
    target = expanded(folder)
    settle(target, older_than=_ABANDONED_SECONDS)
    scratch = target / f"{_PARTIAL}{uuid.uuid4().hex[:8]}"
    moved: list[tuple[Path, Path]] = []
    try:
        with errors_naming(target, scratch):
            scratch.mkdir(parents=True)
            yield scratch
            new = sorted(scratch.iterdir(), key=lambda path: path.name == last)
            old = [*(target / path.name for path in reversed(new)), *chain(*map(target.glob, outdated))]
            present = dict.fromkeys(filter(Path.is_file, old))
            moves = [(path, scratch / _OLD / str(place)) for place, path in enumerate(present)]
            (scratch / _OLD).mkdir()
            for source, destination in [*moves, *((path, target / path.name) for path in new)]:
                moved.append((source, destination))
                source.replace(destination)
        moved.clear()
    finally:
        for source, destination in reversed(moved):  # should this fail too, the scratch folder stays for `settle`
            if not source.exists():
                shutil.move(destination, source)
        shutil.rmtree(scratch / _OLD, ignore_errors=True)
        shutil.rmtree(scratch, ignore_errors=True)


def settle(folder: Path, *, older_than: float = 0) -> None:
    """Finish a save that was killed while it moved its files, and delete what others left `older_than` seconds ago."""
    for scratch in list(folder.glob(f"{_PARTIAL}{'[0-9a-f]' * 8}*")):
        with suppress(OSError):  # its own process has just removed it, or the folder is read-only
            if (scratch / _OLD).is_dir():
                files = filter(Path.is_file, scratch.iterdir())
                for path in sorted(files, key=lambda path: (path.suffix == ".json", path.name)):
                    path.replace(folder / path.name)
            elif older_than and time.time() - scratch.stat().st_mtime < older_than:
                continue
            shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()


@contextmanager
def errors_naming(target: Path, scratch: Path | None = None) -> Iterator[None]:
    """A failed write names no file, and a scratch name means nothing to the user."""
    scratch = scratch or target
    try:
        yield
    except OSError as error:
        failed = Path(str(error.filename or scratch))
        if error.errno is not None and failed.is_relative_to(scratch):
            error.filename = str(target / failed.relative_to(scratch))
        raise


def write_json(path: StrPath, content: Mapping[str, Any]) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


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
    # Copies, since safetensors refuses tied weights; bytes, so that a full disk is an ordinary OSError.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(copies))


def read_tensors(path: StrPath) -> dict[str, Tensor]:
    try:
        # Copies, since Windows cannot replace a file while tensors are mapped from it.
        return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(expanded(path)).items()}
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Copy the whole folder, or save it again.") from error
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error


def locate_folder(folder_or_hub_id: StrPath, files: list[str], *, revision: str | None = None) -> Path:
    """The local folder that holds `files[0]`, fetching `files` from the Hugging Face Hub if given a hub id."""
    folder = expanded(folder_or_hub_id)
    if not folder.exists():
        if not isinstance(folder_or_hub_id, str):
            raise InputError(f"The folder {folder} does not exist. Check the path.")
        folder = _download(folder_or_hub_id, files, revision)
    if not (folder / files[0]).is_file() and any(folder.glob(f"{_PARTIAL}*/{_OLD}")):
        time.sleep(1)  # a save that is still alive ends by itself
        settle(folder, older_than=math.inf)
    if not (folder / files[0]).is_file():
        raise InputError(f"{folder_or_hub_id} holds no {files[0]}. Name the folder or hub id that it was saved to.")
    return folder


def _download(hub_id: str, files: list[str], revision: str | None) -> Path:
    import huggingface_hub

    problem = f"{hub_id!r} is no local folder and could not be fetched from the Hugging Face Hub"
    with explained(problem, "Check the path or the id."):
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=files))
