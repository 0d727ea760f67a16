"""`congater-audio embed`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options


def embed(
    run: options.Run,
    paths: options.Clips,
    out: Annotated[Path, Option(metavar="FILE", help="An .npz file, or a .parquet one with the table's columns.")],
    omega: options.Omega = None,
    frames: Annotated[bool, Option("--frames", help="Also write every frame, for a run with --layer.")] = False,
    path_column: options.PathColumn = None,
    pattern: options.Pattern = None,
    processor: options.Processor = None,
) -> None:
    """Write each clip's gated embedding. A file that cannot be read is reported, and the others are written."""
    from ..runtime.hardware import Hardware
    from ..workflows.result_files import check_column_names, check_embeddings_file, write_embeddings
    from ..workflows.results import read_clips, results_of
    from . import output, run_folder

    options.use_processor(processor)
    hardware = Hardware()
    target = check_embeddings_file(out, paths)
    classifier = run_folder.open_run(run, options.omega_values(omega)).to(hardware.device)
    manifest = read_clips(classifier, paths, path_column=path_column, pattern=pattern)
    check_column_names(manifest, target, frames=frames)

    skipped = output.SkippedClips()
    compute = classifier.frames if frames else classifier.embed
    results = list(results_of(manifest, compute, skipped.report))
    if not hardware.is_main:
        return
    if results:
        write_embeddings(manifest, results, target)
        output.say(f"Wrote {len(results):,} embeddings to {target}, at ω: {output.spell_omega(classifier)}")
    skipped.refuse_if_any(len(results))
