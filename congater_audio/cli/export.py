"""`congater-audio export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from ..errors import needs_extra
from . import options as shared


def export(
    run: shared.RunArgument,
    path: Annotated[Path, Argument(metavar="MODEL.onnx", help="The file to write.", show_default=False)],
) -> None:
    """Write an ONNX model whose ω values are inputs."""
    with needs_extra("export"):
        from ..workflows.export import export_run

        summary = export_run(run, path)
    from . import output

    output.say(
        f"Wrote {summary.path} ({summary.size_bytes / 1e6:.1f} MB), within {summary.largest_difference:.0e} of PyTorch."
    )
    shape = ", ".join(map(str, summary.input_shape))
    output.say(
        f"Inputs: {summary.input} [{shape}] at {summary.sample_rate} Hz, {', '.join(summary.omega_inputs.values())}"
    )
    output.say(f"Outputs: {', '.join(summary.outputs)}")
