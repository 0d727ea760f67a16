"""What `sweep` returns."""

from pathlib import Path

from ..files import StrPath, atomic_path
from .figures import save_figures
from .sweep_table import SweepTable
from .tables import print_sweep


class SweepResult(SweepTable):
    __doc__ = SweepTable.__doc__

    def save(self, folder: StrPath) -> list[Path]:
        """Write `sweep.csv`, `sweep.png` and, for a grid, `grid.png`."""
        with atomic_path(Path(folder, "sweep.csv")) as scratch:
            self.table.to_csv(scratch, index=False, float_format="%.6g")
        return [Path(folder, "sweep.csv"), *save_figures(self, Path(folder))]

    def show(self) -> None:
        """Print the tables, notes and warnings."""
        print_sweep(self)
