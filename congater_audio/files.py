"""Stored files: written whole or not at all, and read with their format version checked."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from .errors import InputError

StrPath: TypeAlias = str | os.PathLike[str]


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block ends well, so a crash leaves the old file."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".partial-{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: StrPath, content: Mapping[str, Any]) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: StrPath, *, newest_version: int) -> dict[str, Any]:
    """Read a JSON object whose `format_version` this release knows."""
    try:
        content = json.loads(Path(path).read_bytes())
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
        return safetensors.torch.load_file(path)
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Copy the whole folder, or save it again.") from error
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error


def locate_folder(folder_or_hub_id: StrPath, files: list[str], *, revision: str | None = None) -> Path:
    """The local folder that holds `files[0]`, fetching `files` from the Hugging Face Hub if given a hub id."""
    folder = Path(folder_or_hub_id).expanduser()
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
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"{hub_id!r} is no local folder and could not be fetched from the Hugging Face Hub ({reason}). "
            "Check the path or the id."
        ) from error
