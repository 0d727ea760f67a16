"""A blind dial, for a domain of which training has one value: augmented copies stand in for the other recorders."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import InputError
from ..gates.shrinkage import BandShrinkage, ShrinkageGate
from ..runtime.clips import Clips
from ..runtime.collected import Augmentation, Collected, Tap
from ..runtime.runner import Runner
from ..solvers.compensating import read_directions, wiener_filters
from ..tasks import Task
from ..tasks.unlabelled import NoTask
from ..training.loop import History, LoopOptions
from .base import METHODS, Method, place_of
from .checking import FEWEST_HELD_OUT, change, cross_validated, folds_of, head_score, labelled_rows

_NEARLY_ALL = 0.9
_COPIED_CLIPS, _MOST_COPIES = 2048, 8  # the noise's covariance needs several times as many clips as dimensions
_RIDGES = (1.0, 0.1, 0.01)


def has_one_recorder(clips: Clips, domain: str) -> bool:
    """A few clips of a second one would show a gate their sounds as much as their recorder."""
    counts = clips.counts(domain)
    return len(counts) == 0 or bool(counts.max() >= _NEARLY_ALL * counts.sum())


@METHODS.register("blind")
@dataclass(frozen=True, kw_only=True)
class BlindMethod(Method):
    gate_order: ClassVar[Mapping[str, int]] = {BandShrinkage.kind: 20, ShrinkageGate.kind: 30}

    augment: Mapping[str, Augmentation] = field(default_factory=dict)
    on_frames: bool | None = None

    def check(self, domains: Sequence[str]) -> None:
        if lacking := [domain for domain in domains if callable(self.augment) or domain not in self.augment]:
            raise InputError(
                f"A blind dial needs copies, as from augment={{{lacking[0]!r}: Recolouring(rate)}}."
            )

    def check_clips(self, runner: Runner, task: Task, clips: Clips) -> None:
        if runner.main_input is None:
            raise InputError("augment= found no signal in the batch to change: a float tensor such as the waveforms.")

    def blocks_to_gate(self, depth: int) -> int:
        return 1

    def fit(self, runner: Runner, task: Task, clips: Clips, options: LoopOptions) -> History:
        place, copies = place_of(runner, self.on_frames), min(math.ceil(_COPIED_CLIPS / clips.count), _MOST_COPIES)
        spread: Tap = "frame_scatter" if place == "frames" else "embedding_scatter"
        for domain in clips.domains:
            sample = clips.sample(runner, [place, spread], [self.augment[domain]] * copies)
            gate, outcome = _solved(runner, sample, place, sample.taps.get(spread, [None])[0])
            self.install(runner, domain, [(place, gate)])
            options.notes.append(f"With one {domain} in training, its dial makes up for other recorders, {outcome}")
        return []


def _solved(runner: Runner, sample: Collected, place: str, frames: Tensor | None) -> tuple[ShrinkageGate, str]:
    """The filter that does best on held-out clips and on their copies, which count half each, and how well that is."""
    x, groups, task = torch.stack(sample.taps[place]).double(), sample.groups(), runner.task
    if sample.count < FEWEST_HELD_OUT:
        return ShrinkageGate(x.shape[2]), f"where it can. {sample.count} clips are too few to tell, so ω does nothing."
    found = labelled_rows(runner, sample) if place == "embedding" else None
    if found is None or len(found[0]) < FEWEST_HELD_OUT:
        task, labels, reads, targets = NoTask(), None, None, x[0].float()
    else:
        (rows, labels), reads = found, read_directions(x.flatten(0, 1), torch.cat(sample.logits))
        x, groups, targets, frames = x[:, rows], groups[rows], sample.columns[task.key][rows], None

    def scores(gated: Tensor) -> list[float]:
        parts = [(gated[0], targets), (gated[1:].flatten(0, 1), torch.cat([targets] * (len(x) - 1)))]
        return [float(task.metric(*part)) if labels is None else head_score(runner, *part, {}) for part in parts]

    gate, strength, gated = cross_validated(
        lambda rows: wiener_filters(x[:, rows], _RIDGES, None if labels is None else labels[rows], reads, frames),
        x,
        folds_of(groups if len(groups.unique()) > 1 else torch.arange(len(groups)), labels),
        lambda gated: sum(scores(gated)) * (1 if task.higher_is_better else -1),
    )
    tried = f"On {x.shape[1]:,} training clips, each held out from the gate's fit,"
    if not strength:
        return gate, f"where it can. {tried} no setting helped, so ω does nothing."
    own, copied = (change(task, *pair) for pair in zip(scores(x.float()), scores(gated), strict=True))
    outcome = f"ω = 1 took {copied} on simulated recorders, and {own} as they are. A real new recorder may differ."
    return gate, f"and hides nothing. {tried} {outcome}"
