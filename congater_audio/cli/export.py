"""`congater-audio export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import InputError
from . import options


def export(
    run: options.Run,
    path: Annotated[Path, Argument(metavar="MODEL.onnx", help="The file to write.", show_default=False)],
    merge: Annotated[bool, Option("--merge", help="Fix ω, so that the file has no ω inputs.")] = False,
    omega: options.Omega = None,
) -> None:
    """Write an ONNX model whose ω values are inputs."""
    from ..workflows.export import export_classifier
    from . import output, run_folder

    classifier = run_folder.open_run(run, options.omega_values(omega))
    if merge and not omega and not any(classifier.get_omega().values()):
        domain = next(iter(classifier.get_omega()))
        raise InputError(f"This run is stored at ω = 0, so merging would leave no gate. Give --omega {domain}=1.")
    summary = export_classifier(classifier, path, merge=merge)

    megabytes = summary.size_bytes / 1e6
    shape = ", ".join(map(str, summary.input_shape))
    inputs = [f"{summary.input} [{shape}] at {classifier.sample_rate} Hz", *summary.omega_inputs.values()]
    omega_heading = "Fixed ω" if merge else "ω in its metadata"
    output.say(f"Wrote {summary.path} ({megabytes:.1f} MB), within {summary.largest_difference:.0e} of PyTorch.")
    output.say(f"Inputs: {', '.join(inputs)}")
    output.say(f"Outputs: {', '.join(summary.outputs)}")
    output.say(f"{omega_heading}: {output.spell_omega(classifier)}")
