"""Defaults that Python and the command line share. Nothing heavy is imported, so that --help is quick."""

from typing import Final

LABEL_COLUMN = "label"
PATH_COLUMN = "path"
SPLIT_COLUMN = "split"

SEED = 0
MODE: Final = "frozen"  # so that ω = 0 stays the user's model
AUGMENTED_DOMAIN = "device"  # the augmentations imitate microphones, and so suit no other domain

SCORED_SPLIT = "test"
PROBE: Final = "all"
AUDIT_PROBE: Final = "linear"  # an audit probes every layer, so it takes the quick probes

OMEGA_STEP = 0.1
OMEGAS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
