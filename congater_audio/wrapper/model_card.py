"""The README of a repository on the hub: what the gates fit, what they were measured to do, and their limits."""

import html
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from huggingface_hub import ModelCardData

_MARKUP = re.compile(r"[\\`*_{}\[\]|~$@#!]|:(?=//|\w+:)|(?<=www)\.")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
_MOST_LABELS = 100
_LIMITS = """\
- Leakage is what new probes could read. A stronger probe, or one with more clips, may read more, so this is no
  guarantee of anonymity.
- Figures hold for audio like that on which they were measured. Measure again on your own with `sweep`.
- Higher ω keeps less of everything else too. A domain that is tied to the label cannot go without costing accuracy.
- The gates work only on the weights that they were fitted on. The backbone's licence still applies.
"""


@dataclass(frozen=True)
class Curve:
    """A sweep in brief, as JSON values: on what it was measured, and by column its figures as shares."""

    notes: list[str]
    columns: dict[str, list[float | None]]

    @classmethod
    def of(cls, sweep: Any, *notes: str) -> "Curve":
        """From a `SweepResult`. Its scores by domain value stay out, since the values may be people's names."""
        names = [f"omega[{domain}]" for domain in sweep.domains] + [sweep.metric]
        names += [f"{figure}[{domain}]" for domain in sweep.domains for figure in ("leakage", "chance")] + ["kept"]
        columns = {name: sweep.table[name].tolist() for name in names if name in sweep.table}
        known = {name: [None if math.isnan(one) else one for one in values] for name, values in columns.items()}
        return cls([*notes, *sweep.notes, *sweep.warnings], known)


def as_text(text: object) -> str:
    """Markdown that shows `text` as it is, on one line."""
    return _MARKUP.sub(r"\\\g<0>", html.escape(" ".join(str(text).split()), quote=False))


def model_card(
    repo_id: str,
    *,
    usage: str,
    omega: Mapping[str, Any],
    backbone: str | None,
    revision: str | None,
    curve: Curve | None,
    labels: Sequence[str] = (),
) -> str:
    on_hub = backbone is not None and _HUB_ID.fullmatch(backbone)
    header = ModelCardData(library_name="congater-audio", base_model=backbone if on_hub else None, tags=["audio"])
    more = f" and {len(labels) - _MOST_LABELS:,} more" if len(labels) > _MOST_LABELS else ""
    entries = {
        "Backbone": backbone or "not recorded",
        "Revision": revision or "not recorded",
        "Dials, with their stored ω": ", ".join(f"{domain} = {value:g}" for domain, value in omega.items()),
        "Labels": ", ".join(labels[:_MOST_LABELS]) + more,
    }
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {as_text(repo_id)}",
        "Gates for an audio transformer, made with congater-audio. Each domain has a dial: at ω = 0 the model is "
        "unchanged, and at ω = 1 its gates act fully.",
        "\n".join(f"- **{name}:** {as_text(text)}" for name, text in entries.items() if text),
        f"```python\n{usage}\n```",
        "## Measured curve",
        *(["No measurement came with these gates."] if curve is None else _measured(curve)),
        "## Limits",
        _LIMITS,
    ]
    return "\n\n".join(parts)


def _measured(curve: Curve) -> list[str]:
    rows = [[as_text(name) for name in curve.columns], ["---:"] * len(curve.columns)]
    rows += [["–" if one is None else f"{one:.3f}" for one in row] for row in zip(*curve.columns.values(), strict=True)]
    legend = (
        "Leakage is a probe's balanced accuracy, and kept is the share of the embedding's other variance that stays."
    )
    notes = "\n".join(f"- Note: {as_text(note)}" for note in curve.notes)
    return ["\n".join(f"| {' | '.join(row)} |" for row in rows), legend, notes]
