"""The closed-form dial as a scikit-learn transformer, for embeddings from anywhere."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .errors import InputError
from .gates.base import widened
from .gates.checks import check_known, check_omega
from .labels import UNKNOWN
from .solvers.chaining import chain
from .solvers.erasing import check_open_channels, erase, problems_of, sample_size


class DomainEraser(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Dials domains out of embeddings `[clips, dim]`, as `objective="linear"` does inside a model.

    Args:
        omega: From 0, which changes nothing, to 1, or a dict of that by domain, where one that is not named is off.
            Changing it needs no new fit.
        open_channels: How many directions stay open at ω = 1. By default cross-validation chooses.
        conditional: True, or the names of domains, to remove only what `y` does not explain.

    Attributes:
        gates_: Each domain's `ProjectionGate`, in the order in which they act.
        open_channels_: Each domain's number of open directions.
        notes_: For each domain, a sentence on what ω = 1 does to values that were held out.
    """

    __metadata_request__fit: ClassVar = {"domain": True, "keep": True, "groups": True}

    def __init__(
        self,
        omega: float | Mapping[str, float] = 1.0,
        open_channels: int | None = None,
        conditional: bool | Collection[str] = False,
    ) -> None:
        self.omega, self.open_channels, self.conditional = omega, open_channels, conditional

    def fit(self, X: Any, y: Any = None, domain: Any = None, keep: Any = None, groups: Any = None) -> Self:
        """Each column has an entry for each row of `X`. None, NaN and the code −1 mean unknown.

        Args:
            X: An array, a DataFrame or a tensor.
            y: The task's classes, numbers or rows of tags, which stay readable.
            domain: The values to remove: one column, or a dict or DataFrame of several.
            keep: Further classes or numbers that must stay readable, in the same form.
            groups: The source of each clip. Clips of one source with different values are parallel recordings.
        """
        x = self._checked(X, reset=True)
        if domain is None:
            raise InputError(
                "Say what to remove, as in fit(X, y, domain=speakers). In a Pipeline, pass domaineraser__domain=, or "
                "domain= after sklearn.set_config(enable_metadata_routing=True)."
            )
        domains = {name: domain_codes(values, name, len(x)) for name, values in named_columns(domain, "domain").items()}
        if not domains:
            raise InputError("domain has no columns. Give at least one.")
        named = [self.conditional] if isinstance(self.conditional, str) else self.conditional
        conditional = list(named) if isinstance(named, Collection) else list(domains) if named else []
        for name in conditional:
            check_known(name, tuple(domains))
        if conditional and y is None:
            raise InputError("conditional removes what the label does not explain, so fit needs y.")
        self._omegas(tuple(domains))
        check_open_channels(self.open_channels)
        label = None if y is None else as_column(y, "y", len(x))
        kept = [as_column(values, name, len(x)) for name, values in named_columns(keep, "keep").items()]
        groups = None if groups is None else domain_codes(groups, "groups", len(x), fewest=0)
        columns = [*domains.values(), *([] if label is None else [label])]
        size = sample_size(max(int(codes.max()) + 1 for codes in columns if codes.ndim == 1))
        rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:size].sort().values
        problems = problems_of(x.detach().cpu(), domains, label, kept, groups, conditional, rows)
        erasures = {name: erase(problem, self.open_channels) for name, problem in problems.items()}
        self.gates_ = chain({name: erasure.gate for name, erasure in erasures.items()})
        self.notes_ = [erasure.sentence(name) for name, erasure in erasures.items()]
        self.open_channels_ = {name: gate.open_channels for name, gate in self.gates_.items()}
        return self

    def transform(self, X: Any) -> Any:
        """`X` at the present `omega`: an array, or for a tensor a tensor on the same device, with gradients."""
        check_is_fitted(self, "gates_")
        x = given = self._checked(X, reset=False)
        for name, omega in self._omegas(tuple(self.gates_)).items():
            if omega > 0:
                x = copy.deepcopy(self.gates_[name]).to(x)(x, torch.tensor(omega))
        x = x.clone() if x is given else x
        return x.to(X.dtype if X.is_floating_point() else x.dtype) if isinstance(X, Tensor) else x.numpy()

    def _checked(self, X: Any, *, reset: bool) -> Tensor:
        array = widened(X.detach().cpu()).numpy() if isinstance(X, Tensor) else X
        try:
            array = validate_data(
                self, array, reset=reset, dtype=[np.float64, np.float32], force_writeable=True, order="C"
            )
        except ValueError as error:
            raise InputError(f"X must be finite embeddings [clips, dim]. {error}") from error
        return widened(X) if isinstance(X, Tensor) else torch.from_numpy(array)

    def _omegas(self, domains: tuple[str, ...]) -> dict[str, float]:
        given = self.omega if isinstance(self.omega, Mapping) else dict.fromkeys(domains, self.omega)
        given = {str(name): omega for name, omega in given.items()}
        for name in given:
            check_known(name, domains)
        return {name: float(check_omega(given.get(name, 0.0), f"ω for {name!r}")) for name in domains}


def named_columns(given: Any, default: str) -> dict[str, Any]:
    if isinstance(given, Mapping | pd.DataFrame):
        return {str(name): values for name, values in given.items()}
    name = getattr(given, "name", None) if isinstance(given, pd.Series) else None
    return {} if given is None else {name if isinstance(name, str) else default: given}


def as_column(values: Any, name: str, clips: int) -> Tensor:
    """Codes `[clips]`, or for decimals and rows of tags, numbers `[clips, columns]`."""
    if isinstance(values, Tensor):
        values = (widened(values) if values.is_floating_point() else values).detach().cpu().numpy()
    if np.ndim(values) not in (1, 2) or len(values) != clips:
        raise InputError(
            f"{name} has shape {np.shape(values)} for {clips} clips. Give one entry a clip. To cross-validate with "
            "several columns, give a DataFrame, since scikit-learn does not split a dict."
        )
    table = pd.DataFrame(values).infer_objects()
    numeric = all(map(pd.api.types.is_numeric_dtype, table.dtypes))
    numbers = torch.tensor(table.to_numpy(float, na_value=np.nan)) if numeric else torch.zeros(0)
    if numbers.isinf().any() or (table.shape[1] != 1 and not numeric):
        raise InputError(f"{name} must be one column of classes, or finite numbers. Give several as a DataFrame.")
    if table.shape[1] > 1 or numbers.nan_to_num().frac().any():
        return numbers
    codes, found = pd.factorize(table.iloc[:, 0], sort=True)
    if numeric and len(found) > 2 and found[0] == UNKNOWN:  # beside one other value, −1 is a class, as in ±1
        codes = np.maximum(codes - 1, UNKNOWN)
    return torch.tensor(codes).long()


def domain_codes(values: Any, name: str, clips: int, fewest: int = 2) -> Tensor:
    codes = as_column(values, name, clips)
    if codes.ndim == 2:
        raise InputError(f"{name} must be one column of names or whole numbers. Cut decimals into bins with pd.qcut.")
    if codes.max() + 1 < fewest:
        raise InputError(f"The clips have fewer than two known values of {name!r}, so there is nothing to remove.")
    return codes
