"""The folder that a training writes: one at a time, never overwritten unasked, and resumable until it is finished."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import InputError
from ..files import read_json, settle, write_json
from ..run_storage import RUN_FILES, RUN_SET
from .stored_split import SPLIT_FILE

_FINISHED = "run.json"
_CHECKPOINTS = "unfinished-training"
_LOCK = ".training.lock"
_SETTINGS_VERSION = 1


def refuse_finished(run: Path, *, overwrite: bool) -> None:
    if run.exists() and not run.is_dir():
        raise InputError(f"{run} is a file. Name a folder for the run.")
    if (run / _FINISHED).exists() and not overwrite:
        raise InputError(f"{run} already holds a finished run. Choose another --out, or replace it with --overwrite.")
    # A model's own folder has a model.safetensors too, and --overwrite speaks of runs only.
    foreign = [name for name in (*RUN_FILES, SPLIT_FILE) if (run / name).exists()]
    if foreign and not (run / _FINISHED).exists() and not checkpoint_folder(run).exists():
        raise InputError(f"{run} is no run, but holds a {foreign[0]} that a run would replace. Choose another --out.")


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Keep other trainings out of the folder. The system lets go of the lock when its process dies."""
    run.mkdir(parents=True, exist_ok=True)
    lock = FileLock(run / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another training is writing to {run}. Wait for it to end, or choose another --out."
        ) from None
    try:
        settle(run)  # whatever an earlier holder of the lock left
        yield
    finally:
        lock.release()


def checkpoint_folder(run: Path) -> Path:
    return run / _CHECKPOINTS


def begin(run: Path, settings: dict[str, Any], *, overwrite: bool) -> bool:
    """Note the settings, and say whether an interrupted training with the same ones is being resumed."""
    path = checkpoint_folder(run) / "settings.json"
    settings = settings | {"format_version": _SETTINGS_VERSION}
    if path.exists() and any(checkpoint_folder(run).glob("*/*.pt")):
        stored = read_json(path, newest_version=_SETTINGS_VERSION)
        changed = [name for name, value in settings.items() if stored.get(name) != value]
        if not changed:
            return True
        if not overwrite:
            raise InputError(
                f"{run} holds an unfinished training that differs in: {', '.join(changed)}. "
                "Repeat its command to resume it, choose another --out, or discard it with --overwrite."
            )
        shutil.rmtree(checkpoint_folder(run))
    write_json(path, settings)
    return False


@contextmanager
def finishing(run: Path) -> Iterator[Path]:
    """Yield a folder for the new run's files. The old run and the checkpoints go only once all of those are written."""
    outdated = [SPLIT_FILE, "sweep-*/sweep.*", "sweep-*/grid.*"]
    with replace(RUN_SET, members=(*RUN_SET.members, *outdated)).writing(run) as scratch:
        yield scratch
    shutil.rmtree(checkpoint_folder(run))
