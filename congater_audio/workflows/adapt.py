"""Adding a new recorder's dial to a stored run."""

from collections.abc import Sequence
from typing import Any

from ..classifier import AudioClassifier
from ..errors import InputError
from ..files import StrPath, expanded, locate_folder
from ..methods.adaptation.adapting import adapted_dials
from ..methods.adaptation.method import blind_setting
from ..methods.adaptation.recordings import adapt_to_files
from ..progress import showing
from ..run_storage import RUN_FILES
from ..runtime.hardware import Hardware
from . import run_folder


def adapt_run(
    run: StrPath, paths: Sequence[StrPath], name: str, *, overwrite: bool, **options: Any
) -> tuple[list[str], list[str]]:
    """Returns the dials to turn up for that recorder, and the sentences on what was measured."""
    folder = expanded(run)
    if Hardware().processes > 1:
        raise InputError("adapt takes seconds, and rewrites the run. Start it as one process.")
    if not folder.is_dir():
        raise InputError(f"A dial can be added to a local run only, and {run} is no folder. Download the run first.")
    if name != name.strip() or "=" in name:
        raise InputError(f"--omega could not name a dial called {name!r}. Leave out = and any spaces around it.")
    with run_folder.locked(locate_folder(folder, RUN_FILES)), showing(True):
        classifier = AudioClassifier.from_pretrained(folder)
        if name in adapted_dials(classifier) and not overwrite:
            raise InputError(f"{run} already has the dial {name!r}. Choose another --name, or give --overwrite.")
        notes = adapt_to_files(classifier, paths, name, **options)
        classifier.save_pretrained(folder)
    return [*blind_setting(classifier), name], notes
