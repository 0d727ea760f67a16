"""`congater-audio predict`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from . import options as shared
from .processor import ProcessorName, use_processor


def predict(
    run: shared.RunArgument,
    paths: shared.Clips,
    omega: shared.Omega = None,
    as_json: Annotated[bool, Option("--json", help="Print every label's score as JSON.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="A .csv or .jsonl file, written as results come.")] = None,
    path_column: shared.PathColumn = None,
    processor: Annotated[ProcessorName, Option(help="Where the model runs.")] = "cpu",
) -> None:
    """Label audio. A file that cannot be read is reported, and the others keep their results."""
    from ..errors import InputError
    from ..runtime.hardware import Hardware
    from ..workflows.predict import SUFFIXES, row_of, write_rows
    from ..workflows.results import check_complete, checked_output, namer_of, opened, results_of
    from . import output

    use_processor(processor)
    setting = shared.omega_pairs(omega)
    if out and as_json:
        raise InputError("--json prints and --out writes a file. Give one; for JSON in a file, end --out in .jsonl.")
    target = checked_output(out, SUFFIXES, paths) if out else None
    classifier, listing = opened(run, paths, setting, path_column=path_column)
    names = namer_of(listing) if out or as_json else lambda clip: {"path": clip.title}
    results = results_of(listing, classifier.predict, output.skipped)
    rows = (row_of(classifier, names(clip), found) for clip, found in results)
    if not Hardware().is_main:
        for _ in rows:  # its share reaches the main process
            pass
        return
    if target is not None:
        if done := write_rows(rows, target):
            output.say(f"Wrote {done:,} rows to {target}")
    elif as_json:
        printed = list(rows)
        print(json.dumps(printed, indent=2))
        done = len(printed)
    else:
        done = output.show_predictions(rows)
    check_complete(listing, done)
