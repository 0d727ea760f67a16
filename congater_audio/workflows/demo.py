"""The whole job on synthetic sounds, with no network and no data."""

import warnings
from pathlib import Path
from typing import Any

import soundfile

from ..classifier import AudioClassifier
from ..data.manifest import read_manifest
from ..data.synthetic import UNSEEN_DEVICES, write_demo_corpus
from ..errors import InputError
from ..evaluation.results import SweepResult
from ..files import StrPath
from ..methods.adaptation.recordings import adapt_to_files
from ..methods.fitting import make_method
from . import run_folder
from .columns import Columns
from .options import TrainOptions
from .sweep import sweep_run
from .train import train_run

_TASK_EPOCHS = 10
_OMEGAS = (0, 0.2, 0.4, 0.6, 0.8, 1)
_NOTE = "SYNTHETIC.txt"


def run_demo(out: StrPath, *, epochs: int | None = None, overwrite: bool = False, **reporting: Any) -> SweepResult:
    """Write the sounds to `out/corpus`, train `passt-mini` into `out`, and sweep it."""
    run = Path(out).expanduser()
    run_folder.refuse_finished(run, overwrite=overwrite)
    manifest = _write_sounds(run / "corpus")
    options = TrainOptions(
        domains=("device",),
        backbone="passt-mini",
        columns=Columns(group="source"),
        method=make_method(epochs=epochs),
        task_epochs=epochs or _TASK_EPOCHS,
    )
    train_run(manifest, run, options, overwrite=overwrite, **reporting)
    return sweep_run(run, manifest, omegas=_OMEGAS)


def meet_new_recorders(out: StrPath) -> dict[str, tuple[float, float]]:
    """Add a dial for each microphone that only `test` has, and give its accuracy without and with that dial."""
    run = Path(out).expanduser()
    classifier, manifest = AudioClassifier.from_pretrained(run), read_manifest(run / "corpus" / "manifest.csv")
    accuracies = {}
    for device in UNSEEN_DEVICES["test"]:
        clips = manifest.select(where={"device": device}).table

        def accuracy(omega: float, clips: Any = clips, device: str = device) -> float:
            with classifier.use_omega({device: omega}):
                return float(
                    (clips["label"] == [found.label for found in classifier.predict(clips["path"].tolist())]).mean()
                )

        with warnings.catch_warnings():  # five kinds of sound are few, but they are all that there is
            warnings.filterwarnings("ignore", ".*different sounds")
            adapt_to_files(classifier, clips["path"], device)  # without its closing sentence: the demo has labels
        accuracies[device] = accuracy(0), accuracy(1)
    classifier.save_pretrained(run)
    return accuracies


def _write_sounds(folder: Path) -> Path:
    if any(folder.glob("*")) and not (folder / _NOTE).exists():
        raise InputError(f"{folder} holds files that the demo did not write. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _NOTE).write_text("These sounds and their microphones were simulated by `congater-audio demo`.\n")
    try:
        return write_demo_corpus(folder)
    except soundfile.LibsndfileError as error:  # its answer to a full disk
        raise InputError(f"The sounds could not be written to {folder}. Check that its disk has room.") from error
