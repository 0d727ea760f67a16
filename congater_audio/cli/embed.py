"""`congater-audio embed`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as shared
from .processor import use_processor


def embed(
    run: shared.RunArgument,
    paths: shared.Clips,
    out: Annotated[Path, Option(metavar="FILE", help="An .npz file, or a .parquet one with the table's columns.")],
    omega: shared.Omega = None,
    frames: Annotated[bool, Option("--frames", help="Also write every frame, for a run with --layer.")] = False,
    path_column: shared.PathColumn = None,
    pattern: shared.Pattern = None,
    processor: shared.Processor = None,
) -> None:
    """Write each clip's gated embedding. A file that cannot be read is reported, and the others are written."""
    from ..runtime.hardware import Hardware
    from ..workflows.embed import SUFFIXES, check_columns, write_embeddings
    from ..workflows.results import check_complete, checked_output, opened, results_of
    from . import output

    use_processor(processor)
    setting, target = shared.omega_pairs(omega), checked_output(out, SUFFIXES, paths)
    classifier, listing = opened(run, paths, setting, path_column=path_column, pattern=pattern)
    check_columns(listing.clips, target, frames=frames)
    results = list(results_of(listing, classifier.frames if frames else classifier.embed, output.skipped))
    if not Hardware().is_main:
        return
    if results:
        write_embeddings(listing, results, target)
        output.say(f"Wrote {len(results):,} embeddings to {target}{output.at_omega(classifier)}")
    check_complete(listing, len(results))
