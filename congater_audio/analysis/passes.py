"""One pass over a loader for many ω, with the work below the first gate done once a batch."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from ..errors import InputError
from ..gating.activation import check_omega
from ..gating.controls import controller_of
from ..gating.prefix import shared_prefix
from ..training.batches import GROUP, Batch, Loader, to_device, training_mode
from ..training.census import column, domain_codes
from ..training.engine import random_state_kept
from ..training.job import Job

Omega: TypeAlias = dict[str, float]

_POSITION, _LOGITS, _EMBEDDINGS = "(batch number)", "(logits)", "(embeddings)"
MAX_SETTINGS = 2_601
TENTHS = tuple(step / 10 for step in range(11))


def checked_values(values: Iterable[float]) -> list[float]:
    """Sorted and with 0, against which everything is compared."""
    checked = {0.0}
    for value in values:
        checked.add(float(check_omega(value)))
        check_size(len(checked))
    return sorted(checked)


def check_size(settings: int) -> None:
    if settings > MAX_SETTINGS:
        raise InputError(
            f"That asks for more than {MAX_SETTINGS:,} settings of ω (a grid of 51 × 51). Use fewer values or domains."
        )


def grid_of(base: Mapping[str, float], domains: Sequence[str], values: Sequence[float]) -> list[Omega]:
    check_size(len(values) ** len(domains))
    points = itertools.product(values, repeat=len(domains))
    return [{**base, **dict(zip(domains, point, strict=True))} for point in points]


@dataclass(frozen=True)
class Outputs:
    """For each setting the logits and embeddings of all clips, and the clips' annotations in the same order."""

    logits: list[Tensor]
    embeddings: list[Tensor]
    annotations: dict[str, Tensor]

    def groups(self) -> Tensor:
        """Without groups, and for a clip whose group is unknown, each clip stands alone."""
        clips = len(self.annotations[_POSITION])
        given = self.annotations.get(GROUP, torch.full((clips,), -1))
        return torch.where(given >= 0, given, -1 - torch.arange(clips))


def run_passes(
    job: Job,
    loader: Loader,
    settings: Sequence[Omega],
    keys: Sequence[str],
    *,
    logits: bool = True,
    embeddings: bool = True,
) -> Outputs:
    """Run every clip once at each setting. With several processes each takes a share, and all get the whole."""
    controller, engine = controller_of(job.model), job.engine
    rows: list[dict[str, Tensor]] = []
    with (
        torch.no_grad(),
        random_state_kept(),
        training_mode(job.model, False),
        engine.autocast(),
        shared_prefix(job.model, controller.blocks) as tape,
    ):
        for number, batch in enumerate(engine.batches(loader, 0, equal=False)):
            moved = to_device(batch, engine.device)
            tape.clear()
            results = []
            for omega in settings:
                tape.rewind()
                with controller.dial.use(omega):
                    results.append(job.call(moved))
            position = number * engine.processes + engine.accelerator.process_index
            row = {_POSITION: torch.full((len(results[0][1]),), position), **_annotations(job, batch, keys)}
            # Stacked, so that they leave the device in one copy and hold on to no larger tensor.
            if logits and job.classes is not None:
                row[_LOGITS] = torch.stack([result[0] for result in results if result[0] is not None], 1).cpu()
            if embeddings:
                row[_EMBEDDINGS] = torch.stack([result[1] for result in results], 1).cpu()
            rows.append(row)
    rows = sorted(itertools.chain.from_iterable(engine.from_all(rows)), key=lambda row: int(row[_POSITION][0]))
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
    return Outputs(found_logits, found_embeddings, joined)


def _annotations(job: Job, batch: Batch, keys: Sequence[str]) -> dict[str, Tensor]:
    found = {key: domain_codes(batch, key) for key in keys}
    if job.task is not None and job.task.key in batch:
        found[job.task.key] = job.task.targets(column(batch, job.task.key)).cpu().clone()
    if GROUP in batch:
        found[GROUP] = column(batch, GROUP).to("cpu", torch.long, copy=True)
    return found
