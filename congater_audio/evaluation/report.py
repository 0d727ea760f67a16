"""What a sweep, an audit and a comparison each become: text on the terminal, a page, and files."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from ..files import StrPath, atomic_path, expanded
from .figures import COLOURS
from .maps import EmbeddingMap
from .tables import TextTable, print_report, printable

# Users' names may hold dollar signs, which matplotlib would read as mathematics. Publishers refuse its Type 3 fonts.
_STYLE: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}
_STYLE |= {"axes.spines.top": False, "axes.spines.right": False}


@dataclass(frozen=True)
class Slider:
    """A map with a caption for each of its steps."""

    domain: str
    map: EmbeddingMap
    name: str
    captions: list[str]
    start: int = 0


@dataclass(frozen=True)
class Report:
    title: str
    verdict: Sequence[str]
    tables: Sequence[TextTable]
    notes: Sequence[str]
    figures: Mapping[str, Callable[[], Figure]]
    """By the stem of their files."""
    sliders: Sequence[Slider] = ()
    warnings: Sequence[str] = ()

    def show(self) -> None:
        print_report(self.tables, [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)], self.verdict)

    def save_page(self, path: StrPath) -> Path:
        return _write(expanded(path), self._page(self._images("png")))

    def save(self, folder: StrPath, stem: str, table: pd.DataFrame, texts: Mapping[str, str] = {}) -> list[Path]:
        """Write the table as CSV, each figure as PNG and PDF, any further `texts` by their suffixes, and the page."""
        written = [_write(Path(folder, f"{stem}.csv"), table.to_csv(index=False, float_format="%.6g").encode())]
        images = self._images("png", "pdf")
        texts = {**texts, "html": self._page(images).decode()}
        files = images | {f"{stem}.{suffix}": text.encode() for suffix, text in texts.items()}
        return written + [_write(Path(folder, name), content) for name, content in files.items()]

    def _images(self, *formats: str) -> dict[str, bytes]:
        images = {}
        with matplotlib.rc_context(_STYLE):
            for stem, draw in self.figures.items():
                figure = draw()
                ConstrainedLayoutEngine().execute(figure)
                figure.set_layout_engine(None)  # or each format would draw the figure twice
                for suffix in formats:
                    figure.savefig(image := io.BytesIO(), format=suffix, dpi=120)
                    images[f"{stem}.{suffix}"] = image.getvalue()
        return images

    def _page(self, images: Mapping[str, bytes]) -> bytes:
        """One file that needs no other and fetches nothing."""
        loader = jinja2.PackageLoader("congater_audio.evaluation", ".")
        templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        templates.filters["printable"] = printable
        figures = {stem: base64.b64encode(images[f"{stem}.png"]).decode() for stem in self.figures}
        parts = vars(self) | {"figures": figures, "sliders": [asdict(one) for one in self.sliders], "colours": COLOURS}
        return templates.get_template("page.html").render(parts).encode()


def _write(path: Path, content: bytes) -> Path:
    with atomic_path(path) as scratch:
        scratch.write_bytes(content)
    return path
