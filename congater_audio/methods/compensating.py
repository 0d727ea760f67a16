"""A blind dial, for a domain of which training has one value: augmented copies stand in for the other recorders."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..errors import InputError
from ..gates import Gate
from ..gates.shrinkage import BandShrinkage, ShrinkageGate
from ..hooks.places import Place
from ..runtime.clips import SAMPLED_CLIPS, Clips
from ..runtime.collected import Augmentation, Collected, Omega, Setting, Tap
from ..runtime.runner import Runner
from ..solvers.compensating import read_directions, wiener_filters
from ..tasks.base import LabelTask, Task
from ..tasks.numbers import Regression
from ..tasks.unlabelled import NoTask
from ..training.loop import History, LoopOptions
from .base import METHODS, FittedPlace, Method, place_of
from .checking import FEWEST_HELD_OUT, change, cross_validated, folds_of, head_score, labelled_rows

_NEARLY_ALL = 0.9
_COPIED_CLIPS, _MOST_COPIES = 2048, 8  # the noise's covariance needs several times as many clips as dimensions
_RIDGES = (1.0, 0.1, 0.01)
# The band filter takes a third of each copy's change for noise. All of it suits the copies better, and real recorders
# worse: it takes the sounds' own colour from a backbone that needs it.
_BAND_SHARE, _BAND_RIDGE = 1 / 3, 0.1


def has_one_recorder(clips: Clips, domain: str) -> bool:
    """A few clips of a second one would show a gate their sounds as much as their recorder."""
    counts = clips.counts(domain)
    return len(counts) == 0 or bool(counts.max() >= _NEARLY_ALL * counts.sum())


@METHODS.register("blind")
@dataclass(frozen=True, kw_only=True)
class BlindMethod(Method):
    role = "compensating"
    gate_order: ClassVar[Mapping[str, int]] = {BandShrinkage.kind: 20, ShrinkageGate.kind: 30}

    augment: Mapping[str, Augmentation] = field(default_factory=dict)
    on_frames: bool | None = None

    def check(self, domains: Sequence[str]) -> None:
        if lacking := [domain for domain in domains if callable(self.augment) or domain not in self.augment]:
            raise InputError(f"A blind dial needs copies, as from augment={{{lacking[0]!r}: Recolouring(rate)}}.")

    def check_clips(self, runner: Runner, task: Task, clips: Clips) -> None:
        if runner.main_input is None:
            raise InputError("augment= found no signal in the batch to change: a float tensor such as the waveforms.")

    def blocks_to_gate(self, depth: int) -> int:
        return 1

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        place = place_of(runner, self.on_frames)
        for domain in clips.domains:
            self.install(runner, domain, [])
            outcome = self._fit_dial(runner, clips, domain, place)
            options.notes.append(f"With one {domain} in training, its dial makes up for other recorders, {outcome}")
        return []

    def _fit_dial(self, runner: Runner, clips: Clips, domain: str, place: FittedPlace) -> str:
        """One filter acts on a spectrogram's band means, and one behind it at `place`. Returns the outcome in words."""
        augment, copies = self.augment[domain], min(math.ceil(_COPIED_CLIPS / clips.count), _MOST_COPIES)
        spread: Tap = "frame_scatter" if place == "frames" else "embedding_scatter"
        # A user's own features are known to be spectrograms only if their augmentation says where the bands are.
        axis, signal = getattr(augment, "frequency_axis", None), runner.example[str(runner.main_input)]
        gates: list[tuple[Place, Gate]] = []
        if axis in (-1, -2) or (signal.ndim == 2 and hasattr(runner.model, "frontend")):
            before = _sample(runner, clips, {}, [augment], [place, "spectrum"], axis)
            spectra = torch.stack(before.taps["spectrum"])
            if before.frequency_axis and (audible := spectra.isfinite().all(2).all(0)).any():
                bands = wiener_filters(spectra[:1].lerp(spectra, _BAND_SHARE)[:, audible], [_BAND_RIDGE])[0]
                gates = [("input", BandShrinkage.of(bands, before.frequency_axis))]
                self.install(runner, domain, gates)
        sample = _sample(runner, clips, {domain: 1.0} if gates else {}, [augment] * copies, [place, spread])
        gate, outcome = _solved(runner, before if gates else sample, sample, place, sample.taps.get(spread, [None])[0])
        idle = ShrinkageGate(sample.taps[place][0].shape[1])
        self.install(runner, domain, [(place, idle)] if gate is None else [*gates, (place, gate)])
        return outcome


def _sample(
    runner: Runner, clips: Clips, omega: Omega, augments: list[Augmentation], taps: list[Tap], axis: int | None = None
) -> Collected:
    settings = [Setting(omega, augment) for augment in (None, *augments)]
    logits = clips.targets is not None and isinstance(runner.task, LabelTask | Regression)
    options: dict[str, Any] = {"most": SAMPLED_CLIPS, "transform": clips.transform, "title": "Recoloured clips"}
    columns = [runner.task.key] * logits
    return runner.collect(clips.loader, settings, taps, columns, logits=logits, frequency_axis=axis, **options)


def _solved(
    runner: Runner, before: Collected, sample: Collected, place: str, frames: Tensor | None
) -> tuple[ShrinkageGate | None, str]:
    """The filter that does best on held-out clips' copies, if it beats `before`.

    The clean clips are only reported. The head has learnt them by heart, so on them any gate looks like a loss.
    """
    if sample.count < FEWEST_HELD_OUT:
        return None, f"where it can. {sample.count} clips are too few to tell, so ω does nothing."
    plain, x = (torch.stack(one.taps[place]).double() for one in (before, sample))
    groups, task, found = sample.groups(), runner.task, labelled_rows(runner, sample) if place == "embedding" else None
    if found is None or len(found[0]) < FEWEST_HELD_OUT:
        task, labels, reads, targets = NoTask(), None, None, plain[0].float()
    else:
        (rows, labels), reads, frames = found, read_directions(x.flatten(0, 1), torch.cat(sample.logits)), None
        plain, x, groups, targets = plain[:, rows], x[:, rows], groups[rows], sample.columns[task.key][rows]

    def solve(rows: Tensor) -> list[ShrinkageGate]:
        known = None if labels is None else labels[rows]
        return wiener_filters(x[:, rows], _RIDGES, wanted=plain[0, rows], labels=known, reads=reads, frames=frames)

    def scores(gated: Tensor) -> list[float]:
        parts = [
            (gated[0].float(), targets),
            (gated[1:].flatten(0, 1).float(), torch.cat([targets] * (len(gated) - 1))),
        ]
        return [float(task.metric(*part)) if labels is None else head_score(runner, *part) for part in parts]

    def merit(gated: Tensor) -> float:
        return scores(gated)[1] * (1 if task.higher_is_better else -1)

    folds = folds_of(groups if len(groups.unique()) > 1 else torch.arange(len(groups)), labels)
    gate, _, gated = cross_validated(solve, x, folds, merit)
    tried = f"On {x.shape[1]:,} training clips, each held out from the embedding's filter,"
    if not merit(gated) > merit(plain):
        return None, f"where it can. {tried} no setting helped, so ω does nothing."
    own, copied = (change(task, *pair) for pair in zip(scores(plain), scores(gated), strict=True))
    outcome = f"ω = 1 took {copied} on simulated recorders, and {own} as they are. A real recorder may differ."
    return gate, f"and hides nothing. {tried} {outcome}"
