"""Which rows hold one recording, and so belong in one split and one fold."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_BYTES_SAMPLED = 2**16


def fingerprint(path: str) -> str:
    """A file's size and a hash of its middle, since recordings often begin with silence."""
    size = Path(path).stat().st_size
    with Path(path).open("rb") as file:
        file.seek(max(0, size - _BYTES_SAMPLED) // 2)
        return f"{size}-{hashlib.sha256(file.read(_BYTES_SAMPLED)).hexdigest()[:16]}"


def of_each_file(paths: pd.Series, describe: Callable[[str], str]) -> pd.Series:
    """Empty for a file that cannot be opened, which the manifest's checks report."""
    found = dict.fromkeys(paths, "")
    for path in found:
        with suppress(OSError, ValueError):
            found[path] = describe(path)
    return paths.map(found).astype(str)


def originals(paths: pd.Series) -> pd.Series:
    """For each path, the first one whose file has the same bytes. A file is read only as far as it takes to tell."""
    alike = paths.drop_duplicates()
    for describe in (_size, fingerprint, _digest):
        marks = of_each_file(alike, describe)
        alike = alike[marks.duplicated(keep=False) & (marks != "")]
    firsts = dict(zip(alike, alike.groupby(marks).transform("first"), strict=True))
    return paths.map(lambda path: firsts.get(path, path))


def joined_units(names: pd.Series, files: pd.Series) -> pd.Series:
    """Rows that share a name or a file, also by way of other rows, all get the lowest of their names."""
    (name_codes, sorted_names), file_codes = pd.factorize(names, sort=True), pd.factorize(files)[0]
    links = coo_array((np.ones(len(names)), (name_codes, len(names) + file_codes)), shape=(2 * len(names),) * 2)
    components = connected_components(links, directed=False)[1][name_codes]
    return pd.Series(sorted_names[pd.Series(name_codes).groupby(components).transform("min")], index=names.index)


def _size(path: str) -> str:
    return str(Path(path).stat().st_size or "")


def _digest(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
