"""A report as one HTML file that needs no other and fetches nothing."""

import base64
import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from ..files import StrPath, atomic_path, expanded
from .maps import EmbeddingMap
from .tables import TextTable, printable


@dataclass(frozen=True)
class Slider:
    """A map with a caption for each of its steps."""

    domain: str
    map: EmbeddingMap
    name: str
    captions: list[str]
    start: int = 0


def write_page(
    path: StrPath,
    title: str,
    *,
    summary: Sequence[str],
    figures: dict[str, bytes],
    sliders: Sequence[Slider],
    tables: Sequence[TextTable],
    notes: Sequence[str],
) -> Path:
    """`figures` are PNG files by their descriptions."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("congater_audio.evaluation", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["printable"] = printable
    page = templates.get_template("page.html").render(
        title=title,
        summary=summary,
        figures={name: base64.b64encode(image).decode() for name, image in figures.items()},
        sliders=[asdict(slider) for slider in sliders],
        tables=tables,
        notes=notes,
    )
    with atomic_path(path) as scratch:
        scratch.write_text(page, encoding="utf-8")
    return expanded(path)


def png_of(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()
