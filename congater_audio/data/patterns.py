"""Columns made from file names, by a pattern such as `{label}_{speaker}_{take}.wav`."""

import posixpath
import re
import unicodedata
from string import Formatter

import pandas as pd

from ..errors import InputError
from .folders import is_audio
from .report import name_cells, quote

_SEPARATOR = r"(?:_|[^\w*/])+"


def pattern_columns(pattern: str, paths: pd.Series) -> pd.DataFrame:
    """A column for each field of `pattern`, which is matched against the end of each path, suffix optional."""
    expression, names = _compile(pattern)

    def fields(path: str) -> list[str] | None:
        if not path:  # reported with the rows' other problems
            return [""] * len(names)
        path = unicodedata.normalize("NFC", path).replace("\\", "/")
        stem = posixpath.splitext(path)[0] if is_audio(path) else path
        match = expression.search(stem) or expression.search(path)
        return [match[f"field{number}"].strip() for number in range(len(names))] if match else None

    rows = paths.map(fields)
    if len(unmatched := paths[rows.isna()]):
        raise InputError(
            f"The pattern {quote(pattern)} does not fit {len(unmatched):,} of {len(paths):,} files: "
            f"{name_cells(unmatched)}. A field ends at the separator beside it; write {{{names[0]}:.+}} "
            "for one that may hold that separator, and * for any text."
        )
    return pd.DataFrame(rows.tolist(), index=paths.index, columns=names, dtype=str)


def _compile(pattern: str) -> tuple[re.Pattern[str], list[str]]:
    names: list[str] = []
    expression = "(?:^|/)"
    try:
        pieces = list(Formatter().parse(unicodedata.normalize("NFC", pattern)))
        literals = [piece[0].replace("\\", "/") for piece in pieces]
        for (_, name, rule, _), before, after in zip(pieces, literals, [*literals[1:], ""], strict=True):
            expression += "[^/]*".join(map(re.escape, before.split("*")))
            if name is None:
                continue
            if not name or name in names:
                raise ValueError("each field needs a name of its own")
            if names and not before and not rule and not pieces[len(names) - 1][2]:
                raise ValueError(f"nothing tells where {{{names[-1]}}} ends and {{{name}}} begins")
            separators = re.findall(f"{_SEPARATOR}$", before) + re.findall(f"^{_SEPARATOR}", after)
            stops = "|".join(map(re.escape, ["/", *separators]))
            expression += f"(?P<field{len(names)}>{rule or f'(?:(?!{stops}).)+?'})"
            names.append(name)
        if not names:
            raise ValueError("it names no field")
        # The look-ahead keeps a field such as {label:.+} from reaching into the folders above.
        depth = "".join(literals).count("/")
        return re.compile(f"(?=/?(?:[^/]*/){{{depth}}}[^/]*$){expression}$", re.IGNORECASE), names
    except (ValueError, re.error) as error:
        example = "{label}_{speaker}_{take}.wav"
        raise InputError(f"The pattern {quote(pattern)} cannot be used: {error}. Write it like {example}.") from error
