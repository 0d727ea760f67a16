"""An adapted dial: an equaliser from all of a new recorder's clips, and a realignment from the labelled ones."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError
from ...gates import Gate
from ...gates.equalizer import BandShift, Filter
from ...gates.shrinkage import Realignment, ShrinkageGate
from ...hooks.places import Place
from ...runtime.batches import Loader
from ...runtime.clips import Clips
from ...runtime.collected import Collected, Omega
from ...runtime.runner import Runner
from ...solvers.equalizing import equalizer
from ...solvers.realigning import LabelModel
from ...tasks import Task
from ...training.loop import History, LoopOptions
from ...wrapper.controls import controller_of
from ..base import METHODS, Method
from ..checking import FEWEST_HELD_OUT, change, cross_validated, folds_of, head_score, labelled_rows
from .reference import Reference

MOST_CLIPS = 2048


def blind_setting(model: nn.Module) -> Omega:
    """Every blind dial at 1. An adapted dial is fitted and checked beside them, since they work best together."""
    return dict.fromkeys(controller_of(model).dials("compensating"), 1.0)


def collect(runner: Runner, loader: Loader, omega: Omega, frequency_axis: int | None) -> Collected:
    logits = runner.example_outputs.logits
    has_row = logits is not None and logits.ndim == 2
    options: dict[str, Any] = {"most": MOST_CLIPS, "frequency_axis": frequency_axis, "title": "Spectra"}
    columns = [runner.task.key] * has_row
    return runner.collect(loader, [omega], ["embedding", "spectrum"], columns, logits=has_row, **options)


@METHODS.register("adapt")
@dataclass(frozen=True, kw_only=True)
class AdaptMethod(Method):
    role = "adapted"
    gate_order: ClassVar[Mapping[str, int]] = {BandShift.kind: 10, Filter.kind: 10, Realignment.kind: 35}

    reference: Reference | None = None
    frequency_axis: int | None = None

    def check(self, domains: Sequence[str]) -> None:
        if self.reference is None:
            raise InputError("An adapted dial needs the clips of a new recorder. Add it with adapt, after training.")

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        assert self.reference is not None
        (name,), model, blind = clips.domains, self.reference.labels, blind_setting(runner.model)
        plain = collect(runner, clips.loader, blind, self.frequency_axis)
        spectra, found = self.reference.spectra(plain, task), labelled_rows(runner, plain)
        if doubt := self.reference.spectrum.doubt(spectra):
            warnings.warn(
                f"These {len(spectra.means)} clips may not do for {name!r}: {doubt}, so their sounds can pass for the "
                "recorder's colour and cost accuracy. Give about a minute of varied clips.",
                stacklevel=2,
            )
        curve = -self.reference.spectrum.response(spectra)
        self.install(runner, name, [("input", equalizer(curve, plain.frequency_axis))])
        if found is None:
            unknown = f"What {name} gains or loses on these {plain.count:,} clips could not be measured"
            options.notes.append(f"{unknown}: that needs their labels, and a head that predicts them.")
            return []

        (rows, labels), targets = found, plain.columns[task.key][found[0]]
        equalized = collect(runner, clips.loader, blind | {name: 1.0}, self.frequency_axis)
        trial = _Trial(runner, targets, plain.embeddings[0][rows], equalized.embeddings[0][rows])
        if trial.merit(trial.x) < trial.merit(trial.plain):
            curve, trial = 0 * curve, replace(trial, x=trial.plain)
            options.notes.append(f"An equaliser lowered the labelled clips' score, so {name} has none.")
        gates: list[tuple[Place, Gate]] = [("input", equalizer(curve, plain.frequency_axis))]
        if model is None:
            outcome = trial.outcome(trial.x) + " Learning from labels needs labelled training data (--train)."
        else:
            gate, outcome = trial.realigned(model, labels, folds_of(plain.groups()[rows], labels))
            gates.append(("embedding", gate))
        self.install(runner, name, gates)
        beside = "".join(f" beside {domain} at 1" for domain in blind)
        options.notes.append(f"The dial {name} was checked{beside}. {outcome}")
        return []


@dataclass(frozen=True)
class _Trial:
    """The labelled clips' embeddings, as they are and behind the equaliser, which no label has shaped."""

    runner: Runner
    targets: Tensor
    plain: Tensor
    x: Tensor

    def merit(self, x: Tensor) -> float:
        return head_score(self.runner, x, self.targets) * (1 if self.runner.task.higher_is_better else -1)

    def outcome(self, x: Tensor) -> str:
        scores = (head_score(self.runner, one, self.targets) for one in (self.plain, x))
        return f"On {len(x):,} clips whose labels its fit did not see, ω = 1 took {change(self.runner.task, *scores)}."

    def realigned(self, model: LabelModel, labels: Tensor, folds: Tensor) -> tuple[ShrinkageGate, str]:
        # A clip can try the gate only if another fold has its labels.
        counts = F.one_hot(folds).double().T @ (labels != 0).double()
        held = ((labels != 0) <= (counts.sum(0) > counts[folds])).all(1)
        if held.sum() < FEWEST_HELD_OUT or len(folds.unique()) < 2:
            unknown = "What it gains by learning from them could not be measured: that takes two clips a class."
            return model.realignment(self.x.double(), labels), f"{self.outcome(self.x)} {unknown}"
        tried = replace(self, targets=self.targets[held], plain=self.plain[held])
        gate, strength, gated = cross_validated(
            lambda rows: [model.realignment(self.x[rows].double(), labels[rows])],
            self.x,
            folds,
            lambda gated: tried.merit(gated[held]),
        )
        return gate, tried.outcome(gated[held]) + " Learning from the labels did not help, and is off." * (not strength)
