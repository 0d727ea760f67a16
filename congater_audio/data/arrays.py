"""A user's arrays, Series and tensors as columns: codes `[clips]` for classes, or numbers `[clips, columns]`.

None and NaN mean unknown. Every other entry is a value, even −1.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from torch import Tensor

from ..errors import InputError
from ..labels import whole_numbers_are_classes

Kind: TypeAlias = Literal["classes", "numbers"]

_MOST_SPARSE_CELLS = 2**28  # 2 GB once they are dense
_TAGS_ADVICE = "Give tags as rows of 0 and 1, as scikit-learn's MultiLabelBinarizer makes them."


class ClipColumns(NamedTuple):
    """What is known of each clip beside its embedding."""

    label: Tensor | None
    domains: Mapping[str, Tensor]
    keep: Mapping[str, Tensor]
    groups: Tensor | None

    def of_clips(self, rows: Tensor) -> "ClipColumns":
        """The same columns for some of the clips."""
        return ClipColumns(
            label=None if self.label is None else self.label[rows],
            domains={name: codes[rows] for name, codes in self.domains.items()},
            keep={name: column[rows] for name, column in self.keep.items()},
            groups=None if self.groups is None else self.groups[rows],
        )

    def of_codes(self) -> list[Tensor]:
        """The domains, and those of the label and the kept columns that hold classes."""
        columns = [*self.domains.values(), self.label, *self.keep.values()]
        return [column for column in columns if column is not None and column.ndim == 1]


def read_clip_columns(clip_count: int, y: Any, domain: Any, keep: Any, groups: Any, kinds: Any) -> ClipColumns:
    """Read and check the columns that `DomainEraser.fit` takes."""
    given_domains = _named_columns(domain, "domain")
    if not given_domains:
        raise InputError("domain has no columns. Give at least one.")
    given_keep = _named_columns(keep, "keep")
    kinds = _checked_kinds(kinds, ["y", *given_domains, *given_keep])

    domains = {}
    for name, values in given_domains.items():
        domains[name] = _as_codes(values, name, clip_count, kinds.get(name))
        if domains[name].max() < 1:
            raise InputError(f"The clips have fewer than two known values of {name!r}, so there is nothing to remove.")
    return ClipColumns(
        label=None if y is None else _as_column(y, "y", clip_count, kinds.get("y")),
        domains=domains,
        keep={name: _as_column(values, name, clip_count, kinds.get(name)) for name, values in given_keep.items()},
        groups=None if groups is None else _as_codes(groups, "groups", clip_count),
    )


def _named_columns(given: Any, default_name: str) -> dict[str, Any]:
    """Take one column, or a dict or DataFrame of several, and give each by its name. None gives no columns."""
    if given is None:
        return {}
    if isinstance(given, Mapping | pd.DataFrame):
        return {str(name): values for name, values in given.items()}
    if isinstance(given, pd.Series) and isinstance(given.name, str):
        return {given.name: given}
    return {default_name: given}


def _checked_kinds(kinds: Any, names: Collection[str]) -> dict[str, Kind]:
    """Check what a user has declared of the columns called `names`. None declares nothing."""
    if kinds is None:
        return {}
    if not isinstance(kinds, Mapping):
        raise InputError(f'kinds must be a dict such as {{"y": "numbers"}}; got {kinds!r}.')
    for name, kind in kinds.items():
        if str(name) not in names:
            raise InputError(f"kinds names {name!r}, but the columns are {', '.join(map(repr, names))}.")
        if kind not in ("classes", "numbers"):
            raise InputError(f'The kind of {name!r} must be "classes" or "numbers"; got {kind!r}.')
    return {str(name): kind for name, kind in kinds.items()}


def _as_column(values: Any, name: str, clip_count: int, kind: Kind | None = None) -> Tensor:
    """Read a label or a kept column.

    Unless `kind` is given, text and categories are classes, while decimals and rows of several entries are numbers.
    Whole numbers are classes where that is plain, and are otherwise refused.
    """
    table = _as_table(values, name, clip_count)
    if (kind or _evident_kind(table, name)) == "numbers":
        return _numbers(table, name)
    return _codes(table, name)


def _as_codes(values: Any, name: str, clip_count: int, kind: Kind | None = None) -> Tensor:
    """Read a column that can only hold names, such as speakers or sources. Any whole number is a name there."""
    table = _as_table(values, name, clip_count)
    if kind == "numbers" or (kind is None and _has_decimals(table)):
        raise InputError(f"{name} must be one column of names or whole numbers. Cut decimals into bins with pd.qcut.")
    return _codes(table, name)


def _as_table(values: Any, name: str, clip_count: int) -> pd.DataFrame:
    if isinstance(values, Tensor):
        values = _from_tensor(values)
    if scipy.sparse.issparse(values):
        if np.prod(values.shape) > _MOST_SPARSE_CELLS:
            raise InputError(f"{name} has shape {values.shape}, which is too large. Use fewer clips or fewer tags.")
        values = values.toarray()

    try:
        shape = np.shape(values)
    except ValueError as error:
        raise InputError(f"The entries of {name} differ in length. {_TAGS_ADVICE}") from error
    if len(shape) not in (1, 2) or shape[0] != clip_count or 0 in shape:
        raise InputError(
            f"{name} has shape {shape} for {clip_count} clips. Give one entry a clip. To cross-validate with "
            "several columns, give a DataFrame, since scikit-learn does not split a dict."
        )
    if len(shape) == 1:
        values = pd.Series(values)  # a DataFrame would spread entries that are sets over several columns
    table = pd.DataFrame(values).fillna(np.nan).infer_objects()
    for _, cells in table.items():
        if pd.api.types.is_object_dtype(cells) and cells.map(pd.api.types.is_list_like).any():
            raise InputError(f"The entries of {name} are lists. {_TAGS_ADVICE}")
    return table


def _from_tensor(values: Tensor) -> np.ndarray:
    values = values.detach().cpu().to_dense()
    if values.is_floating_point():
        values = values.double()  # NumPy has no bfloat16
    return values.numpy()


def _evident_kind(table: pd.DataFrame, name: str) -> Kind:
    if table.shape[1] > 1 or _has_decimals(table):
        return "numbers"
    if not _is_numeric(table):
        return "classes"
    distinct = table.iloc[:, 0].dropna().unique()
    if whole_numbers_are_classes(distinct):
        return "classes"
    raise InputError(
        f"{name} has {len(distinct):,} different whole numbers from {min(distinct):g} to {max(distinct):g}, which "
        f'could be classes or measurements. Say which, with kinds={{"{name}": "classes"}} or "numbers".'
    )


def _is_numeric(table: pd.DataFrame) -> bool:
    return all(pd.api.types.is_numeric_dtype(dtype) for dtype in table.dtypes)


def _has_decimals(table: pd.DataFrame) -> bool:
    """Infinity counts as a decimal, so that it never becomes a class."""
    if not _is_numeric(table):
        return False
    numbers = table.to_numpy(float, na_value=np.nan)
    known = numbers[~np.isnan(numbers)]
    return bool(np.isinf(known).any() or (known != known.round()).any())


def _numbers(table: pd.DataFrame, name: str) -> Tensor:
    if not _is_numeric(table):
        raise InputError(f"{name} holds text or categories where numbers are needed. {_TAGS_ADVICE}")
    numbers = table.to_numpy(float, na_value=np.nan)
    if np.isinf(numbers).any():
        raise InputError(f"{name} must hold finite numbers, or NaN where one is unknown.")
    return torch.from_numpy(numbers.copy())


def _codes(table: pd.DataFrame, name: str) -> Tensor:
    if table.shape[1] > 1:
        raise InputError(f"{name} must be one column of classes; it has {table.shape[1]}.")
    codes, _ = pd.factorize(table.iloc[:, 0], sort=True)  # it gives a missing entry the unknown code, −1
    return torch.from_numpy(codes).long()
