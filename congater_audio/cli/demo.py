"""`congater-audio demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from .. import defaults
from . import options as shared
from .processor import use_processor


def demo(
    out: Annotated[Path, Option(metavar="RUN", help="Where the sounds and the run go.")] = Path("demo-run"),
    epochs: Annotated[int | None, Option(min=1, help="Epochs of each stage of training.")] = None,
    overwrite: shared.Overwrite = False,
    processor: shared.Processor = None,
) -> None:
    """Train, sweep and adapt a small model on synthetic sounds. Needs no network and no data."""
    from ..workflows.demo import meet_new_recorders, run_demo
    from ..workflows.sweep import default_folder
    from . import output

    use_processor(processor)
    output.say("The sounds and microphones of this demo are synthetic. Its figures say nothing about real recordings.")
    result = run_demo(out, epochs=epochs, overwrite=overwrite, on_checked=output.show_counts, say=output.say)
    output.show_sweep(result, default_folder(out, defaults.SWEPT_SPLIT))
    output.say("Two microphones were never heard in training. With a dial from each one's unlabelled clips:")
    for device, (before, after) in meet_new_recorders(out).items():
        output.say(f"  {device}: accuracy {before:.1%} at ω = 0, {after:.1%} at ω = 1")
    output.suggest("tune", out, out / "corpus" / "manifest.csv")
