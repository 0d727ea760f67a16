"""The README of a repository on the hub: what the gates fit, what they were measured to do, and their limits."""

import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# What the hub would read as Markdown, mathematics, a mention, an emoji or a link.
_MARKUP = re.compile(r"[\\`*_{}\[\]|~$@#!]|:(?=//|\w+:)|(?<=www)\.")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+", re.ASCII)
# A card with all of AudioSet's 527 labels would show little else.
_MOST_LABELS = 100

_TEMPLATE = """\
---
{{ card_data }}
---

# {{ title }}

Gates for an audio transformer, made with congater-audio. Each domain has a dial: at ω = 0 the model is unchanged, and
at ω = 1 its gates act fully.

{% for name, text in facts.items() if text -%}
- **{{ name }}:** {{ text }}
{% endfor %}
```python
{{ usage }}
```

## Measured curve

{% if rows -%}
{% for row in rows -%}
| {{ row | join(" | ") }} |
{% endfor %}
Leakage is a probe's balanced accuracy, and kept is the share of the embedding's other variance that stays.

{% for note in notes -%}
- Note: {{ note }}
{% endfor -%}
{% else -%}
No measurement came with these gates.
{% endif %}
## Limits

- Leakage is what new probes could read. A stronger probe, or one with more clips, may read more, so this is no
  guarantee of anonymity.
- Gates that were fitted on a few hundred clips or fewer can tell someone who has a clip whether it was among them.
- Figures hold for audio like that on which they were measured. Measure again on your own with `sweep`.
- Higher ω keeps less of everything else too. A domain that is tied to the label cannot go without costing accuracy.
- The gates work only on the weights that they were fitted on. The backbone's licence still applies.
"""


@dataclass(frozen=True)
class Curve:
    """The part of a sweep that may be published, as JSON values.

    Attributes:
        notes: Sentences on which clips and with which probes it was measured, and on what is doubtful.
        columns: The figures at each setting of ω, with None where one was not measured.
    """

    notes: list[str]
    columns: dict[str, list[float | None]]

    @classmethod
    def of(cls, sweep: Any, *notes: str) -> "Curve":
        """Take the curve from a `SweepResult`. Its scores by value stay out, since values may be people's names."""
        names = [f"omega[{domain}]" for domain in sweep.domains]
        names.append(sweep.metric)
        for domain in sweep.domains:
            names += [f"leakage[{domain}]", f"chance[{domain}]"]
        names.append("kept")
        columns = {}
        for name in names:
            if name in sweep.table:
                columns[name] = [None if math.isnan(value) else value for value in sweep.table[name].tolist()]
        return cls([*notes, *sweep.notes, *sweep.warnings], columns)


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
    """Return the text of a model card. `usage` is the Python code that loads the repository."""
    from huggingface_hub import ModelCard, ModelCardData  # slow to import

    header = ModelCardData(library_name="congater-audio", tags=["audio"])
    if backbone is not None and _HUB_ID.fullmatch(backbone):
        header.base_model = backbone
    label_list = ", ".join(labels[:_MOST_LABELS])
    if len(labels) > _MOST_LABELS:
        label_list += f" and {len(labels) - _MOST_LABELS:,} more"
    facts = {
        "Backbone": backbone or "not recorded",
        "Revision": revision or "not recorded",
        "Dials, with their stored ω": ", ".join(f"{domain} = {value:g}" for domain, value in omega.items()),
        "Labels": label_list,
    }
    curve = curve or Curve(notes=[], columns={})
    card = ModelCard.from_template(
        header,
        template_str=_TEMPLATE,
        title=_as_text(repo_id),
        facts={name: _as_text(text) for name, text in facts.items()},
        usage=usage,
        rows=_table_rows(curve),
        notes=[_as_text(note) for note in curve.notes],
    )
    return card.content


def _as_text(text: object) -> str:
    """Return Markdown that shows `text` as it is, on one line."""
    one_line = " ".join(str(text).split())
    return _MARKUP.sub(r"\\\g<0>", html.escape(one_line, quote=False))


def _table_rows(curve: Curve) -> list[list[str]]:
    if not curve.columns:
        return []
    header = [_as_text(name) for name in curve.columns]
    alignment = ["---:"] * len(header)
    settings = zip(*curve.columns.values(), strict=True)
    return [header, alignment, *map(_cells, settings)]


def _cells(figures: Iterable[float | None]) -> list[str]:
    return ["–" if figure is None else f"{figure:.3f}" for figure in figures]
