"""`congater-audio demo`: the whole job on synthetic sounds, with no network and no data."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from .. import defaults
from ..errors import InputError
from . import options

if TYPE_CHECKING:
    from ..classifier import AudioClassifier
    from ..data.manifest import Manifest

# The synthetic sounds are easy, and a small PaSST knows them after this many epochs.
_TASK_EPOCHS = 10
_OMEGAS = (0, 0.2, 0.4, 0.6, 0.8, 1)
_MARK_FILE = "SYNTHETIC.txt"


def demo(
    out: Annotated[Path, Option(metavar="RUN", help="Where the sounds and the run go.")] = Path("demo-run"),
    epochs: Annotated[int | None, Option(min=1, help="Epochs of each stage of training.")] = None,
    overwrite: options.Overwrite = False,
    processor: options.Processor = None,
) -> None:
    """Train, sweep and adapt a small model on synthetic sounds. Needs no network and no data."""
    from ..data.columns import Columns
    from ..data.synthetic import UNSEEN_DEVICES
    from ..files import expanded
    from ..workflows.measure import sweep
    from ..workflows.train import Training
    from ..workflows.train_settings import TrainSettings
    from . import output, run_folder

    options.use_processor(processor)
    folder = expanded(out)
    run_folder.check_free(folder, overwrite=overwrite)
    output.say("The sounds and microphones of this demo are synthetic. Its figures say nothing about real recordings.")
    table = _write_sounds(folder / "corpus")

    settings = TrainSettings(
        domains=["device"],
        backbone="passt-mini",
        columns=Columns(group="source"),
        fit_options={"epochs": epochs},
        task_epochs=epochs or _TASK_EPOCHS,
    )
    training = Training(table, settings)
    output.show_counts(training.manifest)
    run_folder.train_into(folder, training, overwrite=overwrite)

    with run_folder.changing(str(folder)) as (classifier, _):
        result = sweep(classifier, table, omegas=_OMEGAS)
        output.show_and_save(result, folder / f"sweep-{defaults.SCORED_SPLIT}", table)
        output.say("Two microphones were never heard in training. Each gets a dial from half of its labelled clips.")
        for device in UNSEEN_DEVICES["test"]:
            clips = training.manifest.select(where={"device": device})
            before, after = _meet_recorder(classifier, clips, device)
            output.say(f"  {device}: accuracy on the other half {before:.1%} before, {after:.1%} with its dial")
        classifier.save_pretrained(folder)
    output.say(f"Stored the run in {out}, at ω: {output.spell_omega(classifier)}")
    output.suggest("predict", out, out / "corpus" / clips.names().iloc[-1])


def _write_sounds(folder: Path) -> Path:
    """Write the demo's corpus, and return the path of its table."""
    import soundfile

    from ..data.synthetic import write_demo_corpus

    if any(folder.glob("*")) and not (folder / _MARK_FILE).exists():
        raise InputError(f"{folder} holds files that the demo did not write. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK_FILE).write_text("These sounds and their microphones were simulated by `congater-audio demo`.\n")
    try:
        return write_demo_corpus(folder)
    except soundfile.LibsndfileError as error:  # its answer to a full disk
        raise InputError(f"The sounds could not be written to {folder}. Check that its disk has room.") from error


def _meet_recorder(classifier: "AudioClassifier", clips: "Manifest", name: str) -> tuple[float, float]:
    """Adapt to the first half of the clips, and return the accuracy on the second half before and after."""
    from ..workflows.adapt import adapt

    half = len(clips) // 2
    held_out = clips.take(clips.table.index[half:])

    def accuracy() -> float:
        answers = [prediction.label for prediction in classifier.predict(held_out.recordings())]
        return float((held_out.table["label"] == answers).mean())

    before = accuracy()
    adapt(classifier, clips.take(clips.table.index[:half]), name=name, progress=False)
    return before, accuracy()
