"""`congater-audio audit`."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from .. import defaults
from ..errors import InputError
from . import options as shared
from .processor import use_processor

Backbone = Annotated[str | None, Option(help="passt, or a transformers model's hub id or folder.")]
Probe = Annotated[Literal["all", "converged", "whitened", "linear", "paper"], Option(help="How leakage is measured.")]
Group = Annotated[str | None, Option(help="A column, such as patient, whose clips belong together.")]
PathColumn = Annotated[str | None, Option(help="The files' column.")]


def audit(
    data: shared.ManifestArgument,
    domain: Annotated[list[str], Option(help="A column to probe for. Repeatable.")],
    backbone: Backbone = None,
    revision: shared.Revision = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="A run to audit instead of a backbone.")] = None,
    omega: shared.Omega = None,
    split: Annotated[str | None, Option(help="By default all clips for a backbone, and test for a run.")] = None,
    probe: Probe = defaults.AUDIT_PROBE,
    out: Annotated[Path, Option(metavar="PAGE.html", help="The page to write.")] = Path("audit.html"),
    as_json: Annotated[bool, Option("--json", help="Print a row for each layer and domain as JSON.")] = False,
    label: Annotated[str | None, Option(help='The label\'s column, or "" for none.')] = None,
    text: Annotated[
        str | None, Option(metavar="COLUMN", help="Transcripts instead of labels, for a CTC model.")
    ] = None,
    multi_label: shared.MultiLabel = None,
    regression: shared.Regression = False,
    bins: shared.Bins = None,
    group: Group = None,
    path_column: PathColumn = None,
    split_column: Annotated[str | None, Option(help="The split's column.")] = None,
    pattern: shared.Pattern = None,
    workers: shared.Workers = None,
    processor: shared.Processor = None,
) -> None:
    """Show what each layer of a model leaks, before any training."""
    from ..files import expanded
    from ..run_storage import RUN_FILE
    from ..runtime.hardware import Hardware
    from ..workflows.audit import audit_backbone, audit_run
    from . import output

    use_processor(processor)
    if (backbone is None) == (run is None):
        raise InputError("Name one model to audit: --backbone NAME, or --run RUN.")
    if backbone is not None and (expanded(backbone) / RUN_FILE).is_file():
        run = backbone
    if omega and run is None:
        raise InputError("A backbone has no gates to turn. Leave out --omega, or audit a --run.")
    page = expanded(out) / "audit.html" if expanded(out).is_dir() or not out.suffix else expanded(out)
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The audit is a web page, and {out} is named like none. End --out in .html.")
    columns: dict[str, Any] = {"label": label, "text": text, "group": group, "path": path_column, "split": split_column}
    columns |= {"pattern": pattern, "regression": regression, "bins": shared.bin_counts(bins)}
    options: dict[str, Any] = {"split": split, "probe": probe, "workers": workers, "revision": revision}
    if run is None:
        result = audit_backbone(str(backbone), data, domain, columns=columns, multi_label=multi_label, **options)
    else:
        result = audit_run(run, data, domain, columns=columns, omega=shared.omega_pairs(omega), **options)
    if not Hardware().is_main:
        return
    if as_json:
        print(json.dumps(result.table.to_dict("records"), indent=2))
    else:
        result.show()
    output.say(f"Wrote {result.save(page)}", stderr=as_json)
