"""One pass over a loader for many ω, with the work below the first gate done once a batch."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from rich.progress import Progress
from torch import Tensor

from ..errors import InputError
from ..hooks.prefix import Tape, shared_prefix
from ..tasks import Task
from ..tasks.transcripts import Transcription
from ..wrapper.controls import controller_of
from .batches import GROUP, Batch, Loader, column, domain_codes
from .hardware import random_state_kept
from .progress import counted, length_of
from .runner import Runner, training_mode

Omega: TypeAlias = dict[str, float]

_POSITION, _LOGITS, _EMBEDDINGS = "(batch number)", "(logits)", "(embeddings)"


@dataclass(frozen=True)
class Passes:
    """For each setting the logits and embeddings of all clips, and the clips' annotations in the same order."""

    logits: list[Tensor]
    embeddings: list[Tensor]
    annotations: dict[str, Tensor]
    deviations: list[Tensor]
    """Of the frames behind each embedding, if the runner gives them."""

    def groups(self) -> Tensor:
        """Without groups, and for a clip whose group is unknown, each clip stands alone."""
        clips = len(self.annotations[_POSITION])
        given = self.annotations.get(GROUP, torch.full((clips,), -1))
        return torch.where(given >= 0, given, -1 - torch.arange(clips))


def run_passes(
    runner: Runner,
    task: Task,
    loader: Loader,
    settings: Sequence[Omega],
    keys: Sequence[str],
    *,
    logits: bool = True,
    embeddings: bool = True,
    bar: Progress | None = None,
) -> Passes:
    """Run every clip once at each setting. With several processes each takes a share, and all get the whole."""
    model, hardware = runner.model, runner.hardware
    hooks = {} if runner.dial is None else dict(controller_of(model).hooks)
    on_input = hooks.pop("input").layer.domains if "input" in hooks else ()
    taping: Any = shared_prefix(model, list(hooks.values())) if hooks else nullcontext(Tape())
    rows: list[dict[str, Tensor]] = []
    batches = hardware.batches(loader, 0, equal=False)
    if bar is not None:
        batches = counted(batches, bar, "Batches", length_of(hardware.share_of(loader, equal=False)))
    with torch.no_grad(), random_state_kept(), training_mode(model, False), taping as tape:
        for number, batch in enumerate(batches):
            results = []
            for _, same_input in itertools.groupby(settings, lambda omega: [omega.get(name, 0) for name in on_input]):
                tape.clear()
                for omega in same_input:
                    tape.rewind()
                    results.append(runner(batch, omega))
            position = number * hardware.processes + hardware.rank
            row = {_POSITION: torch.full((len(results[0][1]),), position), **_annotations(task, batch, keys)}
            # Stacked, so that they leave the device in one copy and hold on to no larger tensor.
            if logits and results[0].logits is not None:
                row[_LOGITS] = torch.stack([result[0] for result in results if result[0] is not None], 1).cpu()
            if embeddings:
                row[_EMBEDDINGS] = torch.stack([result[1] for result in results], 1).cpu()
            rows.append(row)
    rows = sorted(itertools.chain.from_iterable(hardware.from_all(rows)), key=lambda row: int(row[_POSITION][0]))
    if isinstance(task, Transcription) and _LOGITS in rows[0]:
        frames = max(row[_LOGITS].shape[-2] for row in rows)
        for row in rows:
            row[_LOGITS] = task.alphabet.padded(row[_LOGITS], frames)
    if len({tuple((key, part.shape[1:]) for key, part in row.items()) for row in rows}) > 1:
        raise InputError(
            "The batches differ in their keys, or in the shape of a clip's logits or targets. "
            "Give all the same keys, and pad sequences to one length."
        )
    joined = {key: torch.cat([row.pop(key) for row in rows]) for key in list(rows[0])}
    outputs = [joined.pop(key, None) for key in (_LOGITS, _EMBEDDINGS)]
    if not all(output is None or bool(output.isfinite().all()) for output in outputs):
        raise InputError("The model's outputs are not finite. Check the inputs for NaN, and avoid float16.")
    found_logits, found_embeddings = ([] if output is None else list(output.unbind(1)) for output in outputs)
    if not runner.deviations:
        return Passes(found_logits, found_embeddings, joined, [])
    halves = [embedding.chunk(2, 1) for embedding in found_embeddings]
    return Passes(found_logits, [means for means, _ in halves], joined, [deviations for _, deviations in halves])


def _annotations(task: Task, batch: Batch, keys: Sequence[str]) -> dict[str, Tensor]:
    found = {key: domain_codes(batch, key) for key in keys}
    if task.key in batch:
        found[task.key] = task.targets(column(batch, task.key)).cpu().clone()
    if GROUP in batch:
        found[GROUP] = column(batch, GROUP).to("cpu", torch.long, copy=True)
    return found
