"""`congater-audio audit`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from .. import defaults
from ..errors import InputError
from . import options

_PAGE_NAME = "audit.html"


def audit(
    data: options.Data,
    domain: Annotated[list[str], Option(help="A column to probe for. Repeatable.")],
    backbone: options.Backbone = None,
    revision: options.Revision = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="A run to audit instead of a backbone.")] = None,
    omega: options.Omega = None,
    split: Annotated[str | None, Option(help="By default all clips for a backbone, and test for a run.")] = None,
    probe: options.Probe = defaults.AUDIT_PROBE,
    out: Annotated[Path, Option(metavar="PAGE.html", help="The page to write.")] = Path(_PAGE_NAME),
    as_json: Annotated[bool, Option("--json", help="Print a row for each layer and domain as JSON.")] = False,
    label: options.Label = None,
    text: options.Text = None,
    multi_label: options.MultiLabel = None,
    regression: options.Regression = False,
    bins: options.Bins = None,
    kinds: options.Kinds = None,
    group: options.Group = None,
    path_column: options.PathColumn = None,
    split_column: options.SplitColumn = None,
    pattern: options.Pattern = None,
    workers: options.Workers = None,
    processor: options.Processor = None,
) -> None:
    """Show what each layer of a model leaks, before any training."""
    from ..files import expanded
    from ..run_storage import RUN_FILE
    from ..runtime.hardware import Hardware
    from ..workflows.measure import audit
    from . import output, run_folder

    options.use_processor(processor)
    if (backbone is None) == (run is None):
        raise InputError("Name one model to audit: --backbone NAME, or --run RUN.")
    if backbone is not None and (expanded(backbone) / RUN_FILE).is_file():
        run = backbone
    if omega and run is None:
        raise InputError("A backbone has no gates to turn. Leave out --omega, or audit a --run.")
    page = _checked_page(expanded(out), data)
    reading = options.reading_keywords(
        label=label,
        text=text,
        regression=regression,
        bins=bins,
        kinds=kinds,
        group=group,
        path_column=path_column,
        split_column=split_column,
        pattern=pattern,
    )

    classifier = None if run is None else run_folder.open_run(run, options.omega_values(omega), revision)
    model = str(backbone) if classifier is None else classifier
    result = audit(
        model,
        data,
        domain,
        split=split,
        revision=revision,
        probe=probe,
        multi_label=multi_label,
        workers=workers,
        **reading,
    )
    if not Hardware().is_main:
        return
    if as_json:
        print(json.dumps(result.table.to_dict("records"), indent=2))
    else:
        result.show()
    if classifier is not None:
        output.say_omega(classifier, stderr=as_json)
    output.say(f"Wrote {result.save(page)}", stderr=as_json)


def _checked_page(out: Path, data: Path) -> Path:
    from ..evaluation.report import check_page

    if out.is_dir() or not out.suffix:
        out = out / _PAGE_NAME
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The audit is a web page, and {out} is named like none. End --out in .html.")
    return check_page(out, inputs=[data])
