"""`congater-audio tune`."""

from typing import Annotated

from typer import Option

from .. import defaults
from . import options


def tune(
    run: options.Run,
    data: options.Data,
    where: Annotated[list[str] | None, Option(metavar="COLUMN=VALUE", help="Use only these rows. Repeatable.")] = None,
    split: Annotated[str | None, Option(help="By default valid, or test if no valid row matches.")] = None,
    domain: options.TurnedDomains = None,
    step: options.Step = defaults.OMEGA_STEP,
    store: Annotated[bool, Option("--store", help="Make the chosen ω the run's own.")] = False,
    label: options.Label = None,
    text: options.Text = None,
    group: options.Group = None,
    path_column: options.PathColumn = None,
    split_column: options.SplitColumn = None,
    pattern: options.Pattern = None,
    processor: options.Processor = None,
) -> None:
    """Choose ω from a few labelled clips, with no training. The dials of adapt stay as they are stored."""
    from ..classifier import AudioClassifier
    from ..evaluation.tuning import Tuning
    from ..runtime.hardware import Hardware
    from ..workflows.measure import tune_omega
    from . import output, run_folder

    options.use_processor(processor)
    is_main = Hardware().is_main
    reading = options.reading_keywords(
        label=label, text=text, group=group, path_column=path_column, split_column=split_column, pattern=pattern
    )
    conditions = options.pairs(where, "--where", "device=m7")
    omegas = options.omega_steps(step)

    def search(classifier: AudioClassifier) -> Tuning:
        return tune_omega(
            classifier, data, split=split, where=conditions, domains=domain or None, omegas=omegas, **reading
        )

    if store:
        with run_folder.changing(run) as (classifier, folder):
            tuning = search(classifier)
            if tuning.changed and is_main:
                classifier.save_pretrained(folder)
    else:
        tuning = search(AudioClassifier.from_pretrained(run))

    if not is_main:
        return
    for sentence in tuning.summary:
        output.say(sentence)
    if tuning.changed:
        output.say("It is stored in the run." if store else "--store saves it.")
