"""The dial for a domain of which training has one value. Augmented copies stand in for other recorders."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ..gates.depth import DepthGate
from ..gates.shrinkage import BandShrinkage, ShrinkageGate
from ..measures.scores import r_squared
from ..runtime.clips import SAMPLED_CLIPS, Clips
from ..runtime.collected import Augmentation, Collected, Omega, Setting, Tap
from ..runtime.hardware import solving_on_cpu
from ..runtime.runner import Runner
from ..solvers.compensating import wiener_filters
from ..tasks.base import Task
from ..training.loop import History, LoopOptions
from .base import METHODS, FittedPlace, Method, PlacedGates, place_of
from .depths.examples import folds_of_groups, has_enough_labels
from .depths.gate import Trial, can_read_depths, copies_of_each, fit_depth_gate, keep_for_adapt

# A few clips of a second recorder would show a gate their sounds as much as their recorder.
_NEARLY_ALL = 0.9
# The band filter takes a third of each copy's change for noise. All of it suits the copies better
# and real recorders worse, since it takes the sounds' own colour from a backbone that needs it.
_BAND_SHARE = 1 / 3
_BAND_RIDGE = 0.1
# Before a depth gate, the band filter has to halve the held-out loss. Copies flatter it, since their
# colour is just what it undoes, and a smaller gain on them is none on real microphones.
_BAND_LOSS_LEFT = 0.5

# Held-out clips choose the Wiener filter among these. The first strength wins a tie, so a filter
# that gains nothing does nothing.
_RIDGES = (1.0, 0.1, 0.01)
_STRENGTHS = (0.0, 1.0, 0.75, 0.5, 0.25)
_FEWEST_CLIPS = 5


def has_one_recorder(clips: Clips, domain: str) -> bool:
    """Say whether nearly all clips have the same value of the domain, or none has a value."""
    counts = clips.counts(domain)
    return len(counts) == 0 or bool(counts.max() >= _NEARLY_ALL * counts.sum())


class _Samples(NamedTuple):
    """The same clips and copies at ω = 0, and behind the band filter. Without a filter, both are one."""

    plain: Collected
    filtered: Collected
    band_filter: PlacedGates


@METHODS.register("blind")
@dataclass(frozen=True, kw_only=True)
class BlindMethod(Method):
    """Makes up for recorders that it has never heard, and hides nothing.

    With labels and a head, it fits a depth gate. Otherwise it fits a Wiener filter, which restores
    the embedding itself. A second Wiener filter may act before either, on a spectrogram's bands.
    """

    role = "compensating"
    gate_order: ClassVar[Mapping[str, int]] = {BandShrinkage.kind: 20, ShrinkageGate.kind: 30, DepthGate.kind: 30}

    augment: Mapping[str, Augmentation] = field(default_factory=dict)
    conditional: Collection[str] = ()
    on_frames: bool | None = None

    def check(self, domains: Sequence[str]) -> None:
        for domain in domains:
            if callable(self.augment) or domain not in self.augment:
                raise InputError(f"A blind dial needs copies, as from augment={{{domain!r}: Recolouring(rate)}}.")

    def check_clips(self, runner: Runner, task: Task, clips: Clips) -> None:
        if runner.main_input is None:
            raise InputError("augment= found no signal in the batch to change: a float tensor such as the waveforms.")

    def blocks_to_gate(self, depth: int) -> int:
        return 1

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        place = place_of(runner, self.on_frames)
        for domain in clips.domains:
            self.install(runner, domain, [])
            if place == "embedding" and can_read_depths(runner, clips):
                gates, sentence = self._fit_depth_gate(runner, clips, domain)
            else:
                gates, sentence = self._fit_wiener_filter(runner, clips, domain, place)
            self.install(runner, domain, gates)
            outcome = "makes up for other recorders, and hides nothing" if gates else "does nothing"
            options.notes.append(f"With one {domain} in training, its dial {outcome}. {sentence}")
        return []

    def _fit_depth_gate(self, runner: Runner, clips: Clips, domain: str) -> tuple[PlacedGates, str]:
        samples = self._sample(runner, clips, domain, ["embedding", "depths"])
        if not has_enough_labels(runner.task, samples.plain.columns[runner.task.key]):
            self.install(runner, domain, [])
            return self._fit_wiener_filter(runner, clips, domain, "embedding")
        settings = range(len(samples.plain.embeddings))
        plain_trial = Trial.on(runner.task, samples.plain, settings, [domain], self.conditional)
        if samples.band_filter:
            trial = Trial.on(runner.task, samples.filtered, settings, [domain], self.conditional)
            if trial.choice.losses.mean() < _BAND_LOSS_LEFT * plain_trial.choice.losses.mean():
                fit = fit_depth_gate(runner, clips, trial, plain_trial.embeddings, dials_on=[domain])
                if fit.gate is not None:
                    keep_for_adapt(runner, fit.statistics)
                    gates: PlacedGates = [*samples.band_filter, ("embedding", fit.gate)]
                    return gates, f"It {fit.finding}. It also evens out the colour of the spectrogram."

        fit = fit_depth_gate(runner, clips, plain_trial, plain_trial.embeddings)
        keep_for_adapt(runner, fit.statistics)
        if fit.gate is None:
            return [], f"It {fit.finding}."
        return [("embedding", fit.gate)], f"It {fit.finding}."

    def _fit_wiener_filter(
        self, runner: Runner, clips: Clips, domain: str, place: FittedPlace
    ) -> tuple[PlacedGates, str]:
        scatter: Tap = "frame_scatter" if place == "frames" else "embedding_scatter"
        samples = self._sample(runner, clips, domain, [place, scatter])
        count = samples.plain.count
        if count < _FEWEST_CLIPS:
            return [], f"{count} clips are too few to tell what would help."

        plain = torch.stack(samples.plain.taps[place]).double()
        gate, gated = _best_wiener_filter(samples.filtered, place, scatter, plain[0])
        before = _likeness(plain[1:], plain[0])
        after = _likeness(gated[1:], plain[0])
        if after <= before:
            return [], f"No filter helped on {count:,} held-out training clips."
        sentence = (
            f"On {count:,} held-out training clips, ω = 1 took the R² between a clip's embedding and that on "
            f"simulated recorders from {before:.3f} to {after:.3f}. A real recorder may differ."
        )
        return [*samples.band_filter, (place, gate)], sentence

    def _sample(self, runner: Runner, clips: Clips, domain: str, taps: list[Tap]) -> _Samples:
        """Read the taps without and with a band filter, which stays installed."""
        augment = self.augment[domain]
        # A user's own features are known to be spectrograms only if their augmentation says where the bands are.
        axis = getattr(augment, "frequency_axis", None)
        signal = runner.example[str(runner.main_input)]
        may_have_bands = axis in (-1, -2) or (signal.ndim == 2 and hasattr(runner.model, "frontend"))

        def collect(omega: Omega, taps: list[Tap]) -> Collected:
            settings = [Setting(omega), *[Setting(omega, augment)] * copies_of_each(clips)]
            return clips.collect(runner, settings, taps, SAMPLED_CLIPS, frequency_axis=axis)

        plain = collect({}, [*taps, "spectrum"] if may_have_bands else taps)
        band_filter = _band_filter(plain)
        if not band_filter:
            return _Samples(plain, plain, [])
        self.install(runner, domain, band_filter)
        return _Samples(plain, collect({domain: 1.0}, taps), band_filter)


@solving_on_cpu()
def _band_filter(sample: Collected) -> PlacedGates:
    """Return the Wiener filter of the mean spectrum, unless the model reads waveforms or all clips are silent."""
    if sample.frequency_axis is None:
        return []
    spectra = torch.stack(sample.taps["spectrum"])
    is_audible = spectra.isfinite().all(2).all(0)
    if not is_audible.any():
        return []
    milder_copies = spectra[:1].lerp(spectra, _BAND_SHARE)
    (on_means,) = wiener_filters(milder_copies[:, is_audible], [_BAND_RIDGE])
    return [("input", BandShrinkage.of(on_means, sample.frequency_axis))]


@solving_on_cpu()
def _best_wiener_filter(
    sample: Collected, place: FittedPlace, scatter: Tap, wanted: Tensor
) -> tuple[ShrinkageGate, Tensor]:
    """Return the filter that best restores held-out copies, and the sample as the folds' filters leave it."""
    views = torch.stack(sample.taps[place]).double()
    frame_scatter = sample.taps[scatter][0] if scatter in sample.taps else None
    groups = sample.groups()
    if len(groups.unique()) < 2:
        groups = torch.arange(sample.count)
    folds = folds_of_groups(groups)

    def solve(rows: Tensor | slice) -> list[ShrinkageGate]:
        return wiener_filters(views[:, rows], _RIDGES, wanted=wanted[rows], frame_scatter=frame_scatter)

    shifts = views.new_zeros(len(_RIDGES), *views.shape)
    for fold in folds.unique():
        is_held_out = folds == fold
        held_out = views[:, is_held_out].float()
        for shift, gate in zip(shifts, solve(~is_held_out), strict=True):
            shift[:, is_held_out] = (gate(held_out, torch.ones(())) - held_out).double()

    likenesses = {}
    for strength in _STRENGTHS:
        for number, shift in enumerate(shifts):
            likenesses[strength, number] = _likeness(views[1:] + strength * shift[1:], wanted)
    strength, number = max(likenesses, key=likenesses.__getitem__)
    best = solve(slice(None))[number]
    gate = ShrinkageGate.of(best.mean, strength * best.matrix, strength * best.offset)
    return gate, views + strength * shifts[number]


def _likeness(copies: Tensor, clean: Tensor) -> float:
    """Return the R² with which `copies` `[copies, clips, dim]` give the clean clips' embeddings."""
    return r_squared(copies.flatten(0, 1), clean.repeat(len(copies), 1))
