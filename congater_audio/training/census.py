"""One look at the targets and domains of a loader, before any model runs."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import InputError
from ..gating.reversal import UNKNOWN
from .batches import Batch, Loader

MAX_CODE = 100_000
MAX_CELLS = 2**31
"""The most numbers in one dense table. AudioSet's two million clips by 527 tags come to half of it."""


def check_cells(rows: int, columns: int, what: str, fix: str) -> None:
    """Refuse a table before it is allocated."""
    if rows * columns > MAX_CELLS:
        raise InputError(f"{what} need {rows:,} × {columns:,} numbers, above the limit of {MAX_CELLS:,}. {fix}")


def check_targets_fit(clips: int, tags: int) -> None:
    check_cells(clips, tags, "The clips' targets", "Use fewer clips or fewer tags.")


@dataclass(frozen=True)
class Census:
    """Every clip's target and domain codes, in one order."""

    clips: int
    targets: Tensor | None
    codes: dict[str, Tensor]

    def counts(self, domain: str) -> Tensor:
        codes = self.codes[domain]
        return torch.bincount(codes[codes != UNKNOWN])

    def values_seen(self, domain: str) -> list[int]:
        return self.counts(domain).nonzero()[:, 0].tolist()


def take_census(loader: Loader, target: str | None, domains: Sequence[str]) -> Census:
    # A dataset of ours can list its annotations without decoding any audio.
    dataset = getattr(loader, "dataset", None)
    annotations = getattr(dataset, "annotations", None)
    batches: Iterable[Batch] = annotations() if callable(annotations) and _reads_everything(loader) else loader
    targets: list[Tensor] = []
    codes: dict[str, list[Tensor]] = {domain: [] for domain in domains}
    for batch in batches:
        if target is not None:
            targets.append(column(batch, target).cpu().clone())
            if len(targets) == 1 and isinstance(dataset, Sized) and _reads_everything(loader):
                check_targets_fit(len(dataset), targets[0][:1].numel())
        for domain in domains:
            codes[domain].append(domain_codes(batch, domain))
    joined = {domain: torch.cat(parts) for domain, parts in codes.items()}
    clips = max(sum(map(len, parts)) for parts in (targets, *codes.values()))
    same_shape = len({part.shape[1:] for part in targets}) == 1  # sequences, as for CTC, differ from batch to batch
    return Census(clips, torch.cat(targets) if same_shape else None, joined)


def _reads_everything(loader: Loader) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return type(sampler) in (torch.utils.data.SequentialSampler, torch.utils.data.RandomSampler)


def column(batch: Batch, key: str) -> Tensor:
    if key not in batch:
        raise InputError(
            f"A batch has no entry {key!r}; its keys are: {', '.join(batch)}. Add it, with -1 where it is unknown."
        )
    if not isinstance(batch[key], Tensor):
        raise InputError(f"The batch's {key!r} is not a tensor. Number its values from 0, with -1 for unknown.")
    if batch[key].ndim == 0:
        raise InputError(f"The batch's {key!r} is a single number. Batch the clips, as DataLoader(batch_size=32) does.")
    return batch[key]


def domain_codes(batch: Batch, domain: str) -> Tensor:
    codes = column(batch, domain).cpu()
    if codes.ndim != 1 or codes.is_floating_point() or codes.long().min() < UNKNOWN or codes.long().max() >= MAX_CODE:
        raise InputError(
            f"The batch's {domain!r} must hold one whole number a clip, from 0 to {MAX_CODE - 1}, or -1 for unknown."
        )
    return codes.to(torch.long, copy=True)


def balancing_weights(counts: Tensor) -> Tensor:
    """Weights that give every class that occurs the same total, and average 1 over the clips."""
    present = counts > 0
    return torch.where(present, counts.sum() / present.sum() / counts.clamp(min=1), 0.0)
