"""`congater-audio predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options as shared
from .processor import ProcessorName, use_processor


def predict(
    run: shared.RunArgument,
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Audio files.", show_default=False)],
    omega: Annotated[
        list[str] | None, Option(metavar="DOMAIN=VALUE", help="Instead of the run's own. Repeatable.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print every label's score as JSON.")] = False,
    processor: Annotated[ProcessorName, Option(help="Where the model runs.")] = "cpu",
) -> None:
    """Label audio files."""
    from ..classifier import AudioClassifier
    from . import output

    use_processor(processor)
    setting = shared.omega_pairs(omega)
    classifier = AudioClassifier.from_pretrained(run).to(processor)
    if setting:
        classifier.set_omega(setting)
    output.show_predictions(files, classifier.predict(files), as_json=as_json, tags=classifier.multi_label)
