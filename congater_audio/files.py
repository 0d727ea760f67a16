"""Stored files: written whole or not at all, and read with their format version checked."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from .errors import InputError, explanation

StrPath: TypeAlias = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise on a file named `~clip.wav`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends well, so a crash leaves the old file."""
    target = expanded(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        with _errors_naming(target, scratch):
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_files(folder: StrPath, *, last: str, outdated: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose files move into `folder` once all are written, so a full disk changes nothing.

    What matches the patterns `outdated` is deleted just before, and the file `last` moves after the others.
    """
    target = expanded(folder)
    scratch = target / f".partial-{uuid.uuid4().hex[:8]}"
    try:
        with _errors_naming(target, scratch):
            scratch.mkdir(parents=True)
            yield scratch
        for path in [path for pattern in outdated for path in target.glob(pattern)]:
            path.unlink()
        for path in sorted(scratch.iterdir(), key=lambda path: path.name == last):
            path.replace(target / path.name)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _errors_naming(target: Path, scratch: Path) -> Iterator[None]:
    """A failed write names no file, and a scratch name means nothing to the user."""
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
        return safetensors.torch.load_file(expanded(path))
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
    if not (folder / files[0]).is_file():
        raise InputError(f"{folder_or_hub_id} holds no {files[0]}. Name the folder or hub id that it was saved to.")
    return folder


def _download(hub_id: str, files: list[str], revision: str | None) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, revision=revision, allow_patterns=files))
    except Exception as error:  # the hub client's errors share no base class
        raise InputError(
            f"{hub_id!r} is no local folder and could not be fetched from the Hugging Face Hub ({explanation(error)}). "
            "Check the path or the id."
        ) from error
