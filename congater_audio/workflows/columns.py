"""What the columns of a table mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from .. import defaults

if TYPE_CHECKING:  # the command line reads these defaults before pandas is loaded
    from ..data.manifest import Manifest


@dataclass(frozen=True)
class Columns:
    """Which of a manifest's columns mean what. A run stores these, so later commands need not be told again."""

    label: str | None = defaults.LABEL_COLUMN
    group: str | None = None
    path: str = defaults.PATH_COLUMN
    split: str = defaults.SPLIT_COLUMN
    pattern: str | None = None
    text: str | None = None
    keep: Sequence[str] = ()
    regression: bool = False
    bins: Mapping[str, int | Sequence[float]] = field(default_factory=dict)
    """For each numeric domain a count of bins, or their edges."""

    def to_store(self, manifest: "Manifest") -> Self:
        """With the edges that the training rows gave, so that other tables are cut at the same places."""
        return replace(self, bins={**manifest.bins})
