"""A loader with the targets and domain codes of all its clips, read before any model runs."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError
from ..labels import UNKNOWN
from .batches import Batch, Loader, Transform, column, domain_codes

MAX_CELLS = 2**31
"""The most numbers in one dense table. AudioSet's two million clips by 527 tags come to half of it."""


def check_cells(rows: int, columns: int, what: str, fix: str) -> None:
    """Refuse a table before it is allocated."""
    if rows * columns > MAX_CELLS:
        raise InputError(f"{what} need {rows:,} × {columns:,} numbers, above the limit of {MAX_CELLS:,}. {fix}")


def check_targets_fit(clips: int, tags: int) -> None:
    check_cells(clips, tags, "The clips' targets", "Use fewer clips or fewer tags.")


@dataclass(frozen=True)
class Clips:
    """`targets` and `codes` are in one order, which need not be the loader's. `transform` is for each batch."""

    loader: Loader
    count: int
    targets: Tensor | None
    codes: dict[str, Tensor]
    transform: Transform | None = None

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(self.codes)

    def of(self, domains: Sequence[str]) -> "Clips":
        return replace(self, codes={domain: self.codes[domain] for domain in domains})

    def counts(self, domain: str) -> Tensor:
        codes = self.codes[domain]
        return torch.bincount(codes[codes != UNKNOWN])

    def values_seen(self, domain: str) -> list[int]:
        return self.counts(domain).nonzero()[:, 0].tolist()


def read_clips(loader: Loader, target: str | None, domains: Sequence[str], transform: Transform | None = None) -> Clips:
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
    return Clips(loader, clips, torch.cat(targets) if same_shape else None, joined, transform)


def _reads_everything(loader: Loader) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return type(sampler) in (torch.utils.data.SequentialSampler, torch.utils.data.RandomSampler)
