"""The result of a sweep."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from ..files import StrPath, atomic_path, expanded
from .figures import save_figures
from .leakage import share_removed
from .maps import EmbeddingMap
from .page import Slider, write_page
from .tables import cell, print_report, sweep_tables


@dataclass(frozen=True)
class SweepResult:
    """One row of `table` for each setting of ω. Scores are shares from 0 to 1.

    With `accuracy` standing for `metric`, the columns are `omega[d]` for each domain d; `accuracy`; its
    `accuracy_change` from ω = 0; `accuracy[d seen]`, `accuracy[d unseen]` and `accuracy[d=value]`; `leakage[d]`, the
    highest of each probe's `leakage_PROBE[d]`; `chance[d]`; `removed[d]`; `kept`; and `fidelity`. Names with `_low` and
    `_high` bound 95% intervals. A sweep of frames adds `deviation_leakage[d]`.

    No name begins with a user's text, so a spreadsheet runs none as a formula.
    """

    table: pd.DataFrame
    domains: tuple[str, ...]
    """The domains whose ω was turned."""
    metric: str | None
    grid: bool
    notes: list[str] = field(default_factory=list)
    """How the figures were measured, where that differs from the usual."""
    warnings: list[str] = field(default_factory=list)
    maps: dict[str, EmbeddingMap] = field(default_factory=dict, repr=False)
    """What the page draws along each domain's line."""

    def line(self, domain: str) -> pd.DataFrame:
        """The rows in which only this domain's ω is turned, in rising order."""
        others = [f"omega[{other}]" for other in self.domains if other != domain]
        return self.table[(self.table[others] == 0).all(axis=1)].sort_values(f"omega[{domain}]")

    def removed(self, domain: str) -> float:
        """The share of the domain's above-chance leakage that is gone at its highest ω, with the others at 0."""
        line = self.line(domain)
        if f"leakage[{domain}]" not in line:
            return float("nan")
        leakage = line[f"leakage[{domain}]"]
        return share_removed(leakage.iloc[0], leakage.iloc[-1], line[f"chance[{domain}]"].iloc[0])

    def save(self, folder: StrPath) -> list[Path]:
        """Write `sweep.csv`, `sweep.png`, for a grid `grid.png`, and the page `sweep.html`."""
        with atomic_path(Path(folder, "sweep.csv")) as scratch:
            self.table.to_csv(scratch, index=False, float_format="%.6g")
        figures = save_figures(self, Path(folder))
        page = write_page(
            Path(folder, "sweep.html"),
            f"Sweep of {', '.join(self.domains)}",
            summary=self.warnings,
            figures={f"Scores against ω ({path.stem})": expanded(path).read_bytes() for path in figures},
            sliders=[Slider(domain, found, "ω", self._captions(domain)) for domain, found in self.maps.items()],
            tables=sweep_tables(self),
            notes=self.notes,
        )
        return [Path(folder, "sweep.csv"), *figures, page]

    def _captions(self, domain: str) -> list[str]:
        line = self.line(domain)
        names = {f"omega[{domain}]": "ω =", f"leakage[{domain}]": "leakage", f"chance[{domain}]": "chance"}
        names |= {self.metric: self.metric.replace("_", " ")} if self.metric else {}
        return [
            ", ".join(f"{name} {cell(column, row[column])}" for column, name in names.items() if column in line)
            for _, row in line.iterrows()
        ]

    def show(self) -> None:
        """Print the tables, notes and warnings."""
        print_report(sweep_tables(self), [*self.notes, *(f"Warning: {warning}" for warning in self.warnings)])
