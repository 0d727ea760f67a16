"""The report of a sweep, an audit or a comparison: text on the terminal, a page, and files."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from ..files import FileSet, StrPath, atomic_path, check_output, expanded, has_signature
from .figures import COLOURS
from .maps import EmbeddingMap
from .tables import TextTable, print_report, printable

# This line of page.html tells an earlier page, which may be replaced, from a user's own file.
_PAGE_SIGNATURE = '<link rel="icon" href="data:,">'

_FIGURE_STYLE: Any = {
    "font.size": 11,
    "axes.titlesize": 12,
    "legend.fontsize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    # Users' names may hold dollar signs, which matplotlib would read as mathematics.
    "text.parse_math": False,
    "text.usetex": False,
    # Publishers refuse matplotlib's Type 3 fonts.
    "pdf.fonttype": 42,
}
# A figure is then half as wide again as the page, and stays sharp on a dense screen.
_DOTS_PER_INCH = 140

_COMMON_TERMS = {
    "Leakage": "How well a probe tells the domain's values apart from the embeddings alone, as balanced accuracy. "
    "At chance, the probe found nothing.",
    "Probe": "A small classifier that is trained only for this measurement, and scored on clips that it has not seen.",
    "Balanced accuracy": "Accuracy with every class counted equally, however many clips it has.",
    "Numbers": "Tables give shares in percent. Bands, bars and numbers in brackets are 95% intervals.",
}
OMEGA_TERM = {"ω": "The position of a dial. At 0 the model is unchanged, and at 1 the dial's gates act fully."}


def report_files(stem: str, *further: str) -> FileSet:
    """Return the files of a report: its page, its CSV, its figure as PNG and PDF, and any `further` names."""
    members = (f"{stem}.csv", f"{stem}.png", f"{stem}.pdf", *further)
    return FileSet(f"{stem}.html", _PAGE_SIGNATURE, members)


def check_page(path: StrPath, *, inputs: Iterable[object] = ()) -> Path:
    """Return the path for a page, or refuse it if the page would replace anything but an earlier page."""
    return check_output(path, is_ours=lambda file: has_signature(file, _PAGE_SIGNATURE), inputs=inputs)


@dataclass(frozen=True)
class Slider:
    """A map of embeddings on a page, with a slider that moves through ω or through the layers."""

    domain: str
    map: EmbeddingMap
    name: str
    captions: list[str]
    """One for each position."""
    start: int = 0


@dataclass(frozen=True)
class Report:
    """Everything that a result shows to a reader."""

    title: str
    verdict: Sequence[str]
    tables: Sequence[TextTable]
    notes: Sequence[str]
    figures: Mapping[str, Callable[[], Figure]]
    """The function that draws each figure, by the stem of its files."""
    terms: Mapping[str, str]
    """What the page explains, beside the terms that all reports use."""
    sliders: Sequence[Slider] = ()
    warnings: Sequence[str] = ()

    def show(self) -> None:
        """Print the verdict, the tables, the notes and the warnings."""
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        print_report(self.tables, [*self.notes, *warnings], self.verdict)

    def save_page(self, path: StrPath, inputs: Iterable[object]) -> Path:
        """Write the page alone."""
        target = check_page(path, inputs=inputs)
        with atomic_path(target) as scratch:
            scratch.write_bytes(self._page(self._images("png")))
        return target

    def save(
        self, folder: StrPath, files: FileSet, table: pd.DataFrame, texts: Mapping[str, str], inputs: Iterable[object]
    ) -> list[Path]:
        """Write the table as CSV, each figure as PNG and PDF, `texts` by their file names, and the page.

        They replace the files of an earlier report all together, or not at all.
        """
        with files.writing(folder, inputs=inputs) as scratch:
            csv_name = Path(files.index).with_suffix(".csv").name
            images = self._images("png", "pdf")
            contents = {csv_name: table.to_csv(index=False, float_format="%.6g").encode(), **images}
            contents |= {name: text.encode() for name, text in texts.items()}
            contents[files.index] = self._page(images)
            for name, content in contents.items():
                (scratch / name).write_bytes(content)
        return [expanded(folder) / name for name in contents]

    def _images(self, *formats: str) -> dict[str, bytes]:
        """Draw each figure in each format, and return the files' contents by their names."""
        images = {}
        with matplotlib.rc_context(_FIGURE_STYLE):
            for stem, draw in self.figures.items():
                figure = draw()
                # Laid out once here. Otherwise each format would draw the figure twice.
                ConstrainedLayoutEngine().execute(figure)
                figure.set_layout_engine(None)
                for suffix in formats:
                    image = io.BytesIO()
                    figure.savefig(image, format=suffix, dpi=_DOTS_PER_INCH)
                    images[f"{stem}.{suffix}"] = image.getvalue()
        return images

    def _page(self, images: Mapping[str, bytes]) -> bytes:
        """Return one HTML file that needs no other and fetches nothing."""
        loader = jinja2.PackageLoader("congater_audio.evaluation", ".")
        templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
        templates.filters["printable"] = printable
        page = templates.get_template("page.html").render(
            report=self,
            images={stem: base64.b64encode(images[f"{stem}.png"]).decode() for stem in self.figures},
            sliders=[asdict(slider) for slider in self.sliders],
            terms={**self.terms, **_COMMON_TERMS},
            colours=COLOURS,
        )
        return page.encode()
