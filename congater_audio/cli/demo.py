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
    from ..evaluation.results import SweepResult

# The synthetic sounds are easy, and a small PaSST knows them after this many epochs.
_TASK_EPOCHS = 6
_OMEGAS = (0, 0.2, 0.4, 0.6, 0.8, 1)
_MARK_FILE = "SYNTHETIC.txt"


def demo(
    out: Annotated[Path, Option(metavar="RUN", help="Where the sounds and the run go.")] = Path("demo-run"),
    seed: Annotated[int, Option(help="Draws the sounds, the microphones and the model.")] = defaults.SEED,
    epochs: Annotated[int | None, Option(min=1, help="Epochs of each stage of training.")] = None,
    overwrite: options.Overwrite = False,
    processor: options.Processor = None,
) -> None:
    """Train, sweep and adapt a small model on synthetic sounds. Needs no network and no data."""
    from ..data.columns import Columns
    from ..data.synthetic import SEEN_DEVICES, UNSEEN_DEVICES
    from ..files import expanded
    from ..workflows.measure import sweep
    from ..workflows.train import Training
    from ..workflows.train_settings import TrainSettings
    from . import output, run_folder

    options.use_processor(processor)
    folder = expanded(out)
    run_folder.check_free(folder, overwrite=overwrite)
    output.say("The sounds and microphones of this demo are synthetic. Its figures say nothing about real recordings.")
    table = _write_sounds(folder / "corpus", seed)

    output.say(f"\n1. A small model learns five sounds through {len(SEEN_DEVICES)} microphones, and gets a dial ω.")
    settings = TrainSettings(
        domains=["device"],
        backbone="passt-mini",
        columns=Columns(group="source"),
        fit_options={"epochs": epochs},
        task_epochs=epochs or _TASK_EPOCHS,
        seed=seed,
    )
    training = Training(table, settings)
    run_folder.train_into(folder, training, overwrite=overwrite)

    new_devices = UNSEEN_DEVICES[defaults.SCORED_SPLIT]
    report = out / f"sweep-{defaults.SCORED_SPLIT}"
    with run_folder.changing(str(folder)) as (classifier, _):
        output.say(f"\n2. The dial is turned on new clips, from those microphones and {len(new_devices)} unseen ones.")
        result = sweep(classifier, table, omegas=_OMEGAS)
        result.save(report, inputs=[table])
        result.show(brief=True)

        output.say("\n3. Each unseen microphone gets a dial of its own, from one labelled clip of each sound.")
        clips = training.manifest.select(defaults.SCORED_SPLIT)
        before, after = _adapt_and_score(classifier, clips, new_devices)
        classifier.save_pretrained(folder)

    output.say("\nOn these synthetic clips, turning ω from 0 to 1 took")
    for line in _changes_in_words(result):
        output.say(f"  {line}")
    output.say(f"With their own dials too, the unseen microphones' other clips went from {before:.1%} to {after:.1%}.")
    output.say(f"The figure is {report / 'sweep.png'}, and the whole report {report / 'sweep.html'}")
    output.say(f"Stored the run in {out}, at ω: {output.spell_omega(classifier)}")
    output.suggest("predict", out, out / "corpus" / clips.names().iloc[-1])


def _write_sounds(folder: Path, seed: int) -> Path:
    """Write the demo's corpus, and return the path of its table."""
    import soundfile

    from ..data.synthetic import write_demo_corpus

    if any(folder.glob("*")) and not (folder / _MARK_FILE).exists():
        raise InputError(f"{folder} holds files that the demo did not write. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK_FILE).write_text("These sounds and their microphones were simulated by `congater-audio demo`.\n")
    try:
        return write_demo_corpus(folder, seed=seed)
    except soundfile.LibsndfileError as error:  # its answer to a full disk
        raise InputError(f"The sounds could not be written to {folder}. Check that its disk has room.") from error


def _adapt_and_score(classifier: "AudioClassifier", clips: "Manifest", devices: tuple[str, ...]) -> tuple[float, float]:
    """Adapt to each device's first clip of each label. Return the accuracy on their other clips, before and after."""
    from ..workflows.adapt import adapt

    rows = clips.table[clips.table["device"].isin(devices)]
    examples = rows.drop_duplicates(["device", "label"])
    held_out = clips.take(rows.index.difference(examples.index))

    def accuracy() -> float:
        answers = [prediction.label for prediction in classifier.predict(held_out.recordings())]
        return float((held_out.table["label"] == answers).mean())

    before = accuracy()
    for device, its_examples in examples.groupby("device", sort=False):
        adapt(classifier, clips.take(its_examples.index), name=str(device), progress=False)
    return before, accuracy()


def _changes_in_words(result: "SweepResult") -> list[str]:
    """Give the three curves' first and last values, each as the rest of a sentence."""
    first = result.line("device").iloc[0]
    last = result.line("device").iloc[-1]

    def change(column: str) -> str:
        return f"from {first[column]:.1%} to {last[column]:.1%}"

    return [
        f"the accuracy on unseen microphones {change('accuracy[device unseen]')},",
        f"the accuracy on the training's microphones {change('accuracy[device seen]')} "
        f"(guessing gets {first['accuracy_constant']:.1%}),",
        f"and the leakage, which is how often a probe can tell the microphone, {change('leakage[device]')} "
        f"(chance is {first['chance[device]']:.1%}).",
    ]
