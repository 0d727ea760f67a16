"""Defaults that Python and the command line share. Nothing heavy is imported, so that --help is quick."""

from typing import Final

LABEL_COLUMN, PATH_COLUMN, SPLIT_COLUMN = "label", "path", "split"
MODE: Final = "frozen"
PROBE: Final = "all"
AUDIT_PROBE: Final = "linear"
SWEPT_SPLIT = "test"
OMEGA_STEP = 0.1
OMEGAS = tuple(round(count * OMEGA_STEP, 6) for count in range(round(1 / OMEGA_STEP) + 1))
