"""The folder that a training writes: never overwritten unasked, and resumable until it is finished."""

import shutil
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import read_json, write_json
from ..run_storage import RUN_FILES
from .stored_split import SPLIT_FILE

_FINISHED = "run.json"
_CHECKPOINTS = "unfinished-training"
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


def retire_previous(run: Path) -> None:
    """Just before new weights are written, so that a crash cannot leave them under the old run's description."""
    for stale in (run / _FINISHED, run / SPLIT_FILE, *run.glob("sweep-*/sweep.*"), *run.glob("sweep-*/grid.png")):
        stale.unlink(missing_ok=True)


def finish(run: Path) -> None:
    shutil.rmtree(checkpoint_folder(run))
