"""Temporary folders that do not outlast a killed process for long."""

import os
import shutil
import tempfile
import uuid
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

_PREFIX = "congater-scratch-"


def scratch_folder(owner: object) -> Path:
    """A new folder that goes with `owner`, or with the process. Those left by killed processes are removed first.

    The lock beside a folder shows that it is in use, since the system frees a lock however its holder ends.
    """
    root = Path(tempfile.gettempdir()).resolve()
    for other in filter(Path.is_dir, root.glob(f"{_PREFIX}*")):
        with suppress(OSError):  # in use, or another user's
            _remove(other, _lock(other), os.getpid())
    folder = root / f"{_PREFIX}{uuid.uuid4().hex}"
    weakref.finalize(owner, _remove, folder, _lock(folder), os.getpid())
    folder.mkdir(mode=0o700)
    return folder


def _lock(folder: Path) -> BaseFileLock:
    lock = FileLock(folder.with_suffix(".lock"), timeout=0, thread_local=False)
    lock.acquire()
    return lock


def _remove(folder: Path, lock: BaseFileLock, process: int) -> None:
    if os.getpid() == process:  # a forked worker inherits the finaliser
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
