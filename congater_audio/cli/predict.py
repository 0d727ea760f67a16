"""`congater-audio predict`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import InputError
from . import options


def predict(
    run: options.Run,
    paths: options.Clips,
    omega: options.Omega = None,
    as_json: Annotated[bool, Option("--json", help="Print every label's score as JSON.")] = False,
    out: Annotated[Path | None, Option(metavar="FILE", help="A .csv or .jsonl file, written as results come.")] = None,
    path_column: options.PathColumn = None,
    processor: Annotated[options.ProcessorName, Option(help="Where the model runs.")] = "cpu",
) -> None:
    """Label audio. A file that cannot be read is reported, and the others keep their results."""
    from ..runtime.hardware import Hardware
    from ..workflows.result_files import check_predictions_file, prediction_row, write_predictions
    from ..workflows.results import read_clips, results_of
    from . import output, run_folder

    options.use_processor(processor)
    hardware = Hardware()
    if out and as_json:
        raise InputError("--json prints and --out writes a file. Give one; for JSON in a file, end --out in .jsonl.")
    target = None if out is None else check_predictions_file(out, paths)
    classifier = run_folder.open_run(run, options.omega_values(omega)).to(hardware.device)
    manifest = read_clips(classifier, paths, path_column=path_column)

    skipped = output.SkippedClips()
    results = results_of(manifest, classifier.predict, skipped.report)
    if not hardware.is_main:
        for _ in results:  # this computes its share, which reaches the main process
            pass
        return
    output.say_omega(classifier, stderr=True)  # the standard output holds only the results
    rows = (prediction_row(classifier, result) for result in results)
    count = 0
    if target is not None:
        count = write_predictions(rows, target)
        if count:
            output.say(f"Wrote {count:,} rows to {target}")
    elif as_json:
        all_rows = list(rows)
        print(json.dumps(all_rows, indent=2))
        count = len(all_rows)
    else:
        for row in rows:
            output.show_prediction(row)
            count += 1
    skipped.refuse_if_any(count)
