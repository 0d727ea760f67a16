"""The closed-form dial as a scikit-learn transformer, for embeddings from anywhere."""

import copy
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .data.arrays import ClipColumns, Kind, read_clip_columns
from .errors import InputError
from .gates.base import widened
from .gates.checks import check_known, check_omega
from .gates.projection import ProjectionGate
from .solvers.chaining import chain
from .solvers.erasing import Erasure, check_open_channels, erase, problems_of, sample_rows

_SPREAD_OF_ONE_UNIT = 100  # a model's channels, and even its principal axes, differ by less in their deviations


class DomainEraser(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Dials domains out of embeddings `[clips, dim]`, as `objective="linear"` does inside a model.

    Args:
        omega: From 0, which changes nothing, to 1. It may be a dict by domain, in which a domain that is not named is
            off. Changing it needs no new fit.
        open_channels: How many directions stay open at ω = 1. By default cross-validation chooses.
        conditional: True, or the names of some domains, to remove only what `y` does not explain.
        kinds: Says whether a column holds "classes" or "numbers", as in `{"y": "numbers"}`. It is needed only for
            whole numbers that could be either, such as years.

    Attributes:
        gates_: Each domain's `ProjectionGate`, in the order in which they act.
        open_channels_: Each domain's number of open directions.
        notes_: For each domain, a few sentences on what ω = 1 does to values that were held out.
    """

    __metadata_request__fit: ClassVar = {"domain": True, "keep": True, "groups": True}
    kinds: Mapping[str, Kind] | None = None  # an eraser that version 0.3 pickled has no attribute of its own

    def __init__(
        self,
        omega: float | Mapping[str, float] = 1.0,
        open_channels: int | None = None,
        conditional: bool | Collection[str] = False,
        kinds: Mapping[str, Kind] | None = None,
    ) -> None:
        self.omega = omega
        self.open_channels = open_channels
        self.conditional = conditional
        self.kinds = kinds

    def fit(self, X: Any, y: Any = None, domain: Any = None, keep: Any = None, groups: Any = None) -> Self:
        """Find the directions to close. Each column has an entry for each row of `X`, and None or NaN means unknown.

        Args:
            X: An array, a DataFrame or a tensor. Columns whose units plainly differ are treated as if standardised.
            y: The task's classes, numbers or rows of tags, which stay readable.
            domain: The values to remove: one column, or a dict or DataFrame of several.
            keep: Further classes or numbers that must stay readable, in the same form as `domain`.
            groups: The source of each clip. Clips of one source with different values are parallel recordings.
        """
        x = self._checked(X, reset=True)
        if domain is None:
            raise InputError(
                "Say what to remove, as in fit(X, y, domain=speakers). In a Pipeline, pass domaineraser__domain=, or "
                "domain= after sklearn.set_config(enable_metadata_routing=True)."
            )
        return self.fit_columns(x, read_clip_columns(len(x), y, domain, keep, groups, self.kinds))

    def fit_columns(self, x: Tensor, columns: ClipColumns) -> Self:
        """Do what `fit` does, for embeddings that have been checked and columns that have been read."""
        domains = tuple(columns.domains)
        conditional = self._conditional_domains(domains)
        if conditional and columns.label is None:
            raise InputError("conditional removes what the label does not explain, so fit needs y.")
        self._omegas(domains)
        check_open_channels(self.open_channels)

        with torch.device("cpu"):
            rows = sample_rows(columns.of_codes())
            sample = x.detach().cpu()[rows].double()
            units = _units(sample)
            label, sampled_domains, keep, groups = columns.of_clips(rows)
            problems = problems_of(sample / units, sampled_domains, label, list(keep.values()), groups, conditional)
            erasures = {name: erase(problem, self.open_channels) for name, problem in problems.items()}
            self.gates_ = chain({name: erasure.gate for name, erasure in erasures.items()})
        for gate in self.gates_.values():
            _restore_units(gate, units.float())
        self.notes_ = [_note(name, erasure) for name, erasure in erasures.items()]
        self.open_channels_ = {name: gate.open_channels for name, gate in self.gates_.items()}
        return self

    def transform(self, X: Any) -> Any:
        """Give `X` at the present `omega`. A tensor gives a tensor on its device, with gradients; all else an array."""
        check_is_fitted(self, "gates_")
        x = self._checked(X, reset=False).clone()
        for name, omega in self._omegas(tuple(self.gates_)).items():
            if omega > 0:
                gate = copy.deepcopy(self.gates_[name])  # moving a module changes it in place
                gate.to(x.dtype).to(x.device)
                x = gate(x, torch.tensor(omega, device=x.device))
        if not isinstance(X, Tensor):
            return x.numpy()
        return x.to(X.dtype) if X.is_floating_point() else x

    def _checked(self, X: Any, *, reset: bool) -> Tensor:
        """Validate `X` as scikit-learn does, and give it as a tensor of at least float32."""
        array = widened(X.detach().cpu()).numpy() if isinstance(X, Tensor) else X
        try:
            array = validate_data(
                self, array, reset=reset, dtype=[np.float64, np.float32], force_writeable=True, order="C"
            )
        except (TypeError, ValueError) as error:
            raise InputError(f"X must be finite embeddings [clips, dim]. {error}") from error
        return widened(X) if isinstance(X, Tensor) else torch.from_numpy(array)

    def _conditional_domains(self, domains: tuple[str, ...]) -> list[str]:
        if isinstance(self.conditional, str):
            names = [self.conditional]
        elif isinstance(self.conditional, Collection):
            names = list(self.conditional)
        else:
            names = list(domains) if self.conditional else []
        for name in names:
            check_known(name, domains)
        return names

    def _omegas(self, domains: tuple[str, ...]) -> dict[str, float]:
        """Check `omega`, and give its value for each of `domains`."""
        if isinstance(self.omega, Mapping):
            given = {str(name): omega for name, omega in self.omega.items()}
        else:
            given = dict.fromkeys(domains, self.omega)
        for name in given:
            check_known(name, domains)
        return {name: float(check_omega(given.get(name, 0.0), f"ω for {name!r}")) for name in domains}


def _note(domain: str, erasure: Erasure) -> str:
    sentences = [erasure.count_in_words(domain), erasure.leakage_in_words(), erasure.accuracy_in_words()]
    return " ".join(sentence for sentence in sentences if sentence)


def _units(x: Tensor) -> Tensor:
    """What each column of `x` is divided by: its deviation if the columns' units plainly differ, and otherwise 1.

    The solver's shrinkage favours directions of large variance. That helps where all columns share a unit, as those
    of a model do. Among hertz and seconds it would leave only the hertz.
    """
    deviations = x.std(0)
    varies = x.amax(0) > x.amin(0)
    if not varies.any():
        return torch.ones_like(deviations)
    small_deviation = deviations[varies].quantile(0.25)
    if deviations.max() <= _SPREAD_OF_ONE_UNIT * small_deviation:
        return torch.ones_like(deviations)
    return deviations.where(varies, 1.0)


def _restore_units(gate: ProjectionGate, units: Tensor) -> None:
    """Make a gate that was fitted on x / units act on x."""
    gate.mean *= units
    gate.read /= units
    gate.write *= units[:, None]
