"""What the columns of a table mean."""

from dataclasses import dataclass

from .. import defaults


@dataclass(frozen=True)
class Columns:
    """Which of a manifest's columns mean what. A run stores these, so later commands need not be told again."""

    label: str | None = defaults.LABEL_COLUMN
    group: str | None = None
    path: str = defaults.PATH_COLUMN
    split: str = defaults.SPLIT_COLUMN
    pattern: str | None = None
    text: str | None = None
