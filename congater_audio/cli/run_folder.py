"""A run's folder as the commands use it: one writer at a time, and never replaced unasked."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ..classifier import AudioClassifier
from ..errors import InputError
from ..files import expanded, locate_folder, settle
from ..run_storage import RUN_FILE, RUN_FILES, RUN_SET
from ..runtime.hardware import Hardware
from ..workflows.train import Training, on_main_process

_CHECKPOINT_FOLDER = "unfinished-training"
_LOCK_FILE = ".training.lock"
# A new run makes the sweeps of the old one wrong, so they go with it.
_RUN_WITH_SWEEPS = replace(RUN_SET, members=(*RUN_SET.members, "sweep-*/sweep.*", "sweep-*/grid.*"))


def open_run(run: str, omega: dict[str, float], revision: str | None = None) -> AudioClassifier:
    """Load a run, and turn the dials that `omega` names. The others stay as they are stored."""
    classifier = AudioClassifier.from_pretrained(run, revision=revision)
    if omega:
        classifier.set_omega(omega)
    return classifier


def check_free(folder: Path, *, overwrite: bool) -> None:
    """Refuse a folder in which a new run would replace a finished one unasked, or any other file."""
    _RUN_WITH_SWEEPS.check(folder)
    if (folder / RUN_FILE).exists() and not overwrite:
        raise InputError(
            f"{folder} already holds a finished run. Choose another --out, or replace it with --overwrite."
        )


def train_into(folder: Path, training: Training, *, overwrite: bool) -> AudioClassifier:
    """Run a training with its checkpoints in the folder. An old run there goes only once the new one is written."""
    checkpoints = folder / _CHECKPOINT_FOLDER
    with locked(folder):
        on_main_process(lambda: check_free(folder, overwrite=overwrite))  # another training may just have finished
        classifier = training.run(checkpoints, overwrite=overwrite)
        if Hardware().is_main:
            with _RUN_WITH_SWEEPS.writing(folder) as scratch:
                classifier.save_pretrained(scratch)
            shutil.rmtree(checkpoints)
    return classifier


@contextmanager
def changing(run: str) -> Iterator[tuple[AudioClassifier, Path]]:
    """Yield a local run and its folder, locked from before it is read, so that storing it undoes no other change."""
    folder = expanded(run)
    if not folder.is_dir():
        raise InputError(f"Only a local run can be changed, and {run} is no folder. Download the run first.")
    with locked(locate_folder(folder, RUN_FILES)):
        yield AudioClassifier.from_pretrained(folder), folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other writers out of the folder. The main process holds the lock, and the system frees it if that dies."""
    with ExitStack() as held:
        on_main_process(lambda: held.callback(_acquire(folder).release))
        yield


def _acquire(folder: Path) -> FileLock:
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another command is writing to {folder}. Wait for it to end.") from None
    settle(folder)  # whatever an earlier holder of the lock left
    return lock
