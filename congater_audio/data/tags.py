"""Label cells, which hold one label or, in a multi-label manifest, a set of tags."""

import re

import pandas as pd

from .report import name_cells

NO_TAG = "-"  # labelled, and no tag applies; an empty cell is an unlabelled clip
_SEPARATOR = re.compile("[;|,]")


def parse_labels(cells: pd.Series, multi_label: bool | None) -> tuple[pd.Series, list[str]]:
    """The cells in their one stored form (tags sorted and joined by `;`), and the problems found."""
    if multi_label is None:
        unclear = cells[cells.str.contains(_SEPARATOR.pattern)]
        if len(unclear):
            # Until the kind is known no label can be judged, so the other checks get none.
            return pd.Series("", index=cells.index, dtype=str), [
                f"These cells could each be one label or several tags: {name_cells(unclear)}. "
                "Say which with --multi-label or --single-label (in Python, multi_label=True or False)."
            ]
    if not multi_label:
        return cells, []
    problems = []
    mixed = cells[cells.str.contains(",") & cells.str.contains("[;|]")]
    if len(mixed):
        problems.append(
            f"A comma beside another separator could be part of a tag: {name_cells(mixed)}. "
            "Use one separator, and no comma inside a tag."
        )
    flags = cells[cells.str.fullmatch(r"\[?[01](\.0)?(\s*[;|,]\s*[01](\.0)?){2,}\]?")]
    if len(flags):
        problems.append(f"These cells hold a 0 or 1 for each tag: {name_cells(flags)}. List the tags that apply.")
    return cells.map(_stored_form), problems


def tags_of(cell: str) -> list[str]:
    """The tags of a cell in its stored form."""
    return [] if cell in ("", NO_TAG) else cell.split(";")


def each_label(cells: pd.Series, multi_label: bool) -> pd.Series:
    """One entry for each label of each row, under the row's number."""
    if multi_label and len(cells):
        return cells.map(tags_of).explode().dropna()
    return cells[cells != ""]


def _stored_form(cell: str) -> str:
    if not cell:
        return ""
    if cell.startswith("[") and cell.endswith("]") and (cell == "[]" or cell[1] in "'\"" or cell[1].isdigit()):
        tags = {tag.strip(" '\"") for tag in _SEPARATOR.split(cell[1:-1])}  # a list, as pandas writes one
    else:
        tags = {tag.strip() for tag in _SEPARATOR.split(cell)}
    return ";".join(sorted(tags - {"", NO_TAG})) or NO_TAG
