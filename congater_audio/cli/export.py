"""`congater-audio export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import needs_extra
from . import options as shared


def export(
    run: shared.RunArgument,
    path: Annotated[Path, Argument(metavar="MODEL.onnx", help="The file to write.", show_default=False)],
    merge: Annotated[bool, Option("--merge", help="Fix ω, so that the file has no ω inputs.")] = False,
    omega: shared.Omega = None,
) -> None:
    """Write an ONNX model whose ω values are inputs."""
    setting = shared.omega_pairs(omega)
    with needs_extra("export"):
        from ..workflows.export import export_run

        summary = export_run(run, path, merge=merge, omega=setting)
    from . import output

    output.say(
        f"Wrote {summary.path} ({summary.size_bytes / 1e6:.1f} MB), within {summary.largest_difference:.0e} of PyTorch."
    )
    shape = ", ".join(map(str, summary.input_shape))
    inputs = [f"{summary.input} [{shape}] at {summary.sample_rate} Hz", *summary.omega_inputs.values()]
    output.say(f"Inputs: {', '.join(inputs)}")
    if summary.fixed_omega is not None:
        output.say("Fixed: " + " ".join(f"{domain}={value:g}" for domain, value in summary.fixed_omega.items()))
    output.say(f"Outputs: {', '.join(summary.outputs)}")
