"""The record of what a table's columns mean. It loads no pandas, so the command line can read its defaults."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self, TypeAlias

from ..defaults import LABEL_COLUMN, PATH_COLUMN, SPLIT_COLUMN

Bins: TypeAlias = Mapping[str, int | Sequence[float]]

CLASSES = "classes"
NUMBERS = "numbers"


@dataclass(frozen=True)
class Columns:
    """Says which column of a table means what. A run stores this, so later commands need not be told again.

    Attributes:
        label: The column of the task's answers, or None to read none.
        group: The column of what must stay in one split, such as the patient.
        path: The column of audio files.
        split: The column of splits. Under its default name it may be absent.
        pattern: Makes columns from the files' names, as in `"{label}_{speaker}_{take}.wav"`.
        text: A column of transcripts, which take the place of labels.
        keep: Further columns that must stay readable in the embedding.
        regression: Whether the label is a number to predict.
        bins: Cuts numeric domains into ranges. `{"age": 5}` cuts at the training rows' quantiles, and
            `{"age": [30, 50]}` at those edges. A count of 0 makes each number a class.
        kinds: Says whether a column holds `"classes"` or `"numbers"`, where its cells leave that open. A column that
            is named here is never taken for the times or the channel of a segment.
    """

    label: str | None = LABEL_COLUMN
    group: str | None = None
    path: str = PATH_COLUMN
    split: str = SPLIT_COLUMN
    pattern: str | None = None
    text: str | None = None
    keep: Sequence[str] = ()
    regression: bool = False
    bins: Bins = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Rebuild the record from a run's metadata. What the run does not say keeps its default."""
        names = {setting.name for setting in fields(cls)}
        return cls(**{name: value for name, value in stored.items() if name in names})

    def without(self, absent: Collection[str]) -> Self:
        """Return the record without some roles, such as `"group"`, and without the kept columns of those names."""
        defaults = {"label": None, "group": None, "text": None, "split": SPLIT_COLUMN}
        cleared: dict[str, Any] = {role: default for role, default in defaults.items() if role in absent}
        return replace(
            self,
            keep=tuple(name for name in self.keep if name not in absent),
            bins={name: cuts for name, cuts in self.bins.items() if name not in absent},
            regression=self.regression and "label" not in absent,
            **cleared,
        )
