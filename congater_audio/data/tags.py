"""Label cells, which hold one label or, in a multi-label manifest, a set of tags."""

import re

import pandas as pd

from .report import unusable_rows

NO_TAG = "-"
"""The cell of a clip that was labelled and has no tag. An empty cell means that nobody labelled the clip."""
TAG_SEPARATOR = ";"
"""What stands between tags in a manifest's table. Users may also write `|` or `,`."""

_ANY_SEPARATOR = "[;|,]"
_FLAG_FOR_EACH_TAG = r"\[?[01](\.0)?(\s*[;|,]\s*[01](\.0)?){2,}\]?"
_PYTHON_LIST = re.compile(r"""\[(['"\d].*)?\]""", re.DOTALL)  # as pandas writes a list into a CSV file


def parse_labels(cells: pd.Series, multi_label: bool | None) -> tuple[pd.Series, list[str]]:
    """Return the cells in the form of a manifest's table, and the problems. Tags are sorted and joined by `;`."""
    if multi_label is None:
        problems = unusable_rows(
            cells[cells.str.contains(_ANY_SEPARATOR)],
            "These cells could each be one label or several tags",
            "Say which with multi_label=True or multi_label=False.",
        )
        if problems:
            # Until that is known no label can be judged, so the other checks get none.
            return pd.Series("", index=cells.index, dtype=str), problems
    if not multi_label:
        return cells, []
    problems = unusable_rows(
        cells[cells.str.contains(",") & cells.str.contains("[;|]")],
        "A comma beside another separator could be part of a tag",
        "Use one separator, and no comma inside a tag.",
    )
    problems += unusable_rows(
        cells[cells.str.fullmatch(_FLAG_FOR_EACH_TAG)],
        "These cells hold a 0 or 1 for each tag",
        "List the tags that apply.",
    )
    return cells.map(_sorted_tags), problems


def tags_of(cell: str) -> list[str]:
    """List the tags in a cell of a manifest's table."""
    if cell in ("", NO_TAG):
        return []
    return cell.split(TAG_SEPARATOR)


def each_label(cells: pd.Series, multi_label: bool) -> pd.Series:
    """Return one entry for each label of each row, under that row. Unlabelled rows have none."""
    if multi_label and len(cells):
        return cells.map(tags_of).explode().dropna()
    return cells[cells != ""]


def _sorted_tags(cell: str) -> str:
    if not cell:
        return ""
    if _PYTHON_LIST.fullmatch(cell):
        tags = {tag.strip(" '\"") for tag in re.split(_ANY_SEPARATOR, cell[1:-1])}
    else:
        tags = {tag.strip() for tag in re.split(_ANY_SEPARATOR, cell)}
    return TAG_SEPARATOR.join(sorted(tags - {"", NO_TAG})) or NO_TAG
