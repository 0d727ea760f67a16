"""Columns made from file names, by a pattern such as `{label}_{speaker}_{take}.wav`."""

import posixpath
import re
import unicodedata
from itertools import pairwise
from string import Formatter
from typing import NamedTuple

import pandas as pd

from ..errors import InputError
from .folders import is_audio
from .report import name_cells, quote

_SEPARATOR = r"(?:_|[^\w*/])+"  # a run of signs, such as `_` or ` - `


class _Field(NamedTuple):
    """One pair of braces in a pattern, with the plain text on either side. `rule` is its own regular expression."""

    name: str
    rule: str
    before: str
    after: str


def pattern_columns(pattern: str, paths: pd.Series) -> pd.DataFrame:
    """Make a column of each field of `pattern`. It is matched against the end of each path, with or without suffix."""
    try:
        fields = _parse(pattern)
        expression = _compile(fields)
    except (ValueError, re.error) as error:
        example = "{label}_{speaker}_{take}.wav"
        raise InputError(f"The pattern {quote(pattern)} cannot be used: {error}. Write it like {example}.") from error
    names = [field.name for field in fields]

    rows = paths.map(lambda path: _values_in(path, expression, len(fields)))
    unmatched = paths[rows.isna()]
    if len(unmatched):
        raise InputError(
            f"The pattern {quote(pattern)} does not fit {len(unmatched):,} of {len(paths):,} files: "
            f"{name_cells(unmatched)}. A field ends at the separator beside it; write {{{names[0]}:.+}} "
            "for one that may hold that separator, and * for any text."
        )
    return pd.DataFrame(rows.tolist(), index=paths.index, columns=names, dtype=str)


def _values_in(path: str, expression: re.Pattern[str], count: int) -> list[str] | None:
    """Give the text of each field in a path, or None if the pattern does not fit."""
    if not path:  # this is reported with the rows' other problems
        return [""] * count
    path = _plain(path)
    stem = posixpath.splitext(path)[0] if is_audio(path) else path
    match = expression.search(stem) or expression.search(path)
    if match is None:
        return None
    return [match[f"field{number}"].strip() for number in range(count)]


def _parse(pattern: str) -> list[_Field]:
    """Find the fields of a pattern. A `ValueError` says why it cannot be used."""
    texts = [""]  # the plain text before each field, and then that behind the last
    braces = []
    for text, name, rule, _ in Formatter().parse(unicodedata.normalize("NFC", pattern)):
        texts[-1] += _plain(text)
        if name is not None:
            braces.append((name, rule or ""))
            texts.append("")
    if not braces:
        raise ValueError("it names no field")

    fields: list[_Field] = []
    for (name, rule), (before, after) in zip(braces, pairwise(texts), strict=True):
        if not name or any(name == earlier.name for earlier in fields):
            raise ValueError("each field needs a name of its own")
        if fields and not (before or rule or fields[-1].rule):
            raise ValueError(f"nothing tells where {{{fields[-1].name}}} ends and {{{name}}} begins")
        fields.append(_Field(name, rule, before, after))
    return fields


def _compile(fields: list[_Field]) -> re.Pattern[str]:
    """Make a regular expression with the groups `field0`, `field1` and so on."""
    body = _text_expression(fields[0].before)
    folders = fields[0].before.count("/")
    for number, field in enumerate(fields):
        body += f"(?P<field{number}>{field.rule or _default_rule(field)})"
        body += _text_expression(field.after)
        folders += field.after.count("/")
    # This look-ahead keeps a field such as {label:.+} from reaching into the folders above.
    at_the_right_depth = f"(?=/?(?:[^/]*/){{{folders}}}[^/]*$)"
    return re.compile(f"{at_the_right_depth}(?:^|/){body}$", re.IGNORECASE)


def _default_rule(field: _Field) -> str:
    """Match any text that holds neither a slash nor one of the separators beside the field."""
    separators = re.findall(f"{_SEPARATOR}$", field.before) + re.findall(f"^{_SEPARATOR}", field.after)
    stops = "|".join(map(re.escape, ["/", *separators]))
    return f"(?:(?!{stops}).)+?"


def _text_expression(text: str) -> str:
    """Match plain text, in which `*` is anything within one name."""
    return "[^/]*".join(map(re.escape, text.split("*")))


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\\", "/")
