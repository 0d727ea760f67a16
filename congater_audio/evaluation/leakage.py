"""Leakage: how well a probe reads a domain, on which clips it learns, and what chance is."""

import warnings
from dataclasses import dataclass

import torch
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from torch import Tensor

from ..labels import UNKNOWN
from ..runtime.hardware import random_state_kept
from ..tasks.classes import mean_recall
from .probes import Probe

_FOLDS = 5


@dataclass(frozen=True)
class ProbeFolds:
    """The clips that a probe learns from and is scored on, as rows of the training and the evaluated split."""

    folds: list[tuple[Tensor, Tensor]]
    learning_codes: Tensor
    scored_codes: Tensor
    chance: float
    within_split: bool
    by_group: bool = False

    @property
    def scored_rows(self) -> Tensor:
        return torch.cat([rows for _, rows in self.folds])

    def guesses(self, probe: Probe, train: Tensor | None, evaluated: Tensor, seed: int) -> Tensor:
        """The probe's answer for each of `scored_rows`."""
        learning = evaluated if self.within_split else train
        assert learning is not None
        with random_state_kept():
            torch.manual_seed(seed)
            readers = probe([(learning[rows], self.learning_codes[rows].to(learning.device)) for rows, _ in self.folds])
        answers = [read(evaluated[rows]).argmax(-1) for read, (_, rows) in zip(readers, self.folds, strict=True)]
        return torch.cat(answers).cpu()

    def leakage(self, probe: Probe, train: Tensor | None, evaluated: Tensor, seed: int) -> float:
        """Balanced accuracy."""
        return mean_recall(self.guesses(probe, train, evaluated, seed), self.scored_codes[self.scored_rows])


def choose_folds(train_codes: Tensor | None, codes: Tensor, groups: Tensor | None, seed: int) -> ProbeFolds | None:
    """Learn on the training split and score the values that both have, or cross-validate if they share under two.

    None if not even that is possible.
    """
    if train_codes is not None:
        shared = _values(codes)[torch.isin(_values(codes), train_codes)]
        if len(shared) >= 2:
            learning, scored = _renumbered(train_codes, shared), _renumbered(codes, shared)
            return ProbeFolds([(_known_rows(learning), _known_rows(scored))], learning, scored, 1 / len(shared), False)
    values = _values(codes, at_least=2)
    if len(values) < 2:
        return None
    codes = _renumbered(codes, values)
    rows = _known_rows(codes)
    # A probe cannot be scored on a value that it never met, so folds follow groups only if each value has several.
    by_group = groups is not None and all(len(groups[codes == code].unique()) > 1 for code in range(len(values)))
    units = groups[rows] if groups is not None and by_group else rows
    folds = min(_FOLDS, len(units.unique()), int(torch.bincount(codes[rows]).max()))
    splitter = (StratifiedGroupKFold if by_group else StratifiedKFold)(folds, shuffle=True, random_state=seed % 2**32)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # a rare value is still scored once a clip
        parts = splitter.split(rows.numpy(), codes[rows].numpy(), units.numpy() if by_group else None)
        pairs = [(rows[taught], rows[scored]) for taught, scored in parts if len(scored)]
    return ProbeFolds(pairs, codes, codes, 1 / len(values), True, by_group)


def _values(codes: Tensor, at_least: int = 1) -> Tensor:
    values, counts = codes[codes >= 0].unique(return_counts=True)
    return values[counts >= at_least]


def _renumbered(codes: Tensor, values: Tensor) -> Tensor:
    return torch.where(torch.isin(codes, values), torch.searchsorted(values, codes), UNKNOWN)


def _known_rows(codes: Tensor) -> Tensor:
    return (codes != UNKNOWN).nonzero()[:, 0]


def share_removed(before: float, after: float, chance: float) -> float:
    """The share of the above-chance leakage that is gone: 0 for none, 1 for all, NaN if there was none to remove."""
    return (before - after) / (before - chance) if before - chance > 0.01 else float("nan")
