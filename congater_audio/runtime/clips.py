"""A loader with the targets and domain codes of all its clips, and `prepare`, which readies a model for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.data import RandomSampler, SequentialSampler

from ..errors import InputError
from ..hooks.discovery import speech_encoder
from ..hooks.prefix import Budget
from ..labels import UNKNOWN
from ..solvers.erasing import sample_size
from ..tasks import Task
from ..tasks.choice import AUTO, TaskOptions, make_task
from ..wrapper.controls import domains_of
from ..wrapper.embedding import core_of
from .batches import (
    Batch,
    Loader,
    Replay,
    TapedBatch,
    Transform,
    column,
    domain_codes,
    find_target,
    first_batch,
    group_codes,
    holds_codes,
    length_of,
    to_device,
)
from .calling import Forward, has_head
from .collected import SCATTERS, Augmentation, Collected, Omega, Setting, Tap
from .hardware import Hardware, random_state_kept
from .runner import Runner

SAMPLED_CLIPS, _MOST_SAMPLED_LOGITS = sample_size(0), 1024
TAPED_BYTES = 2**31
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
    """`targets`, `codes` and `groups` are in one order, which need not be the loader's."""

    loader: Loader
    count: int
    targets: Tensor | None
    codes: dict[str, Tensor]
    transform: Transform | None = None
    """For each batch."""
    groups: Tensor | None = None
    other_domains: tuple[str, ...] = ()
    """Those of the model that are not being fitted, and of which every batch has codes."""
    keep: tuple[str, ...] = ()
    """The keys of further columns that a sample has."""
    collected: Collected | None = None
    """These clips at ω = 0, if they have been through the model already."""

    @property
    def domains(self) -> tuple[str, ...]:
        return tuple(self.codes)

    def of(self, domains: Sequence[str]) -> "Clips":
        others = (*self.other_domains, *(domain for domain in self.domains if domain not in domains))
        return replace(self, codes={domain: self.codes[domain] for domain in domains}, other_domains=others)

    def counts(self, domain: str) -> Tensor:
        codes = self.codes[domain]
        return torch.bincount(codes[codes != UNKNOWN])

    def values_seen(self, domain: str) -> list[int]:
        return self.counts(domain).nonzero()[:, 0].tolist()

    def chances(self) -> dict[str, float]:
        return {domain: 1 / len(self.values_seen(domain)) for domain in self.domains}

    def sample(self, runner: Runner, taps: Sequence[Tap], augments: Sequence[Augmentation] = ()) -> Collected:
        """A bounded sample at ω = 0, the same for every seed. Setting 0 is clean, and each augmentation follows."""
        values = max([runner.task.outputs or 0, *(len(self.values_seen(domain)) for domain in self.domains)])
        most = sample_size(values)
        copies, known = [Setting({}, augment) for augment in augments], self.collected
        if known is None or not known.count == self.count <= most or not {*taps} <= {*known.taps, *SCATTERS}:
            return self.collect(runner, [Setting({}), *copies], taps, most)
        if not copies:
            return known
        new = self.collect(runner, copies, taps, most)
        joined = {tap: known.taps[tap] + new.taps[tap] for tap in new.taps}
        return replace(new, taps=joined, logits=known.logits + new.logits if new.logits else [])

    def collect(
        self, runner: Runner, settings: Sequence[Setting | Omega], taps: Sequence[Tap], most: int | None
    ) -> Collected:
        """With the target, `keep`, the domains, and logits if they are a row."""
        example = runner.example_outputs.logits
        logits = example is not None and example.ndim == 2 and example.shape[1] <= _MOST_SAMPLED_LOGITS
        columns = [*([] if self.targets is None else [runner.task.key]), *self.keep, *self.other_domains]
        columns += self.domains
        return runner.collect(
            self.loader, settings, taps, columns, logits=logits, most=most, transform=self.transform, title="Embeddings"
        )

    def replay(self, runner: Runner, most: int) -> Replay:
        """About `most` clips for many passes. The frozen model's work on them is kept while it fits in 2 GB."""
        hardware, budget = runner.hardware, Budget(TAPED_BYTES)
        with random_state_kept():
            batches = hardware.batches(hardware.spread(self.loader, most), 0, equal=True, transform=self.transform)
            return Replay(TapedBatch(batch, budget) for batch in batches)


def prepare(
    model: nn.Module,
    loader: Loader,
    domains: Sequence[str],
    options: TaskOptions,
    hardware: Hardware,
    forward: Forward | None = None,
    transform: Transform | None = None,
    keep: Sequence[str] = (),
) -> tuple[Runner, Task, Clips]:
    """Check every target and domain code, and try the model on one batch."""
    with random_state_kept():
        moved = to_device(first_batch(loader), hardware.device)
        key = find_target(moved, options.target, needed=has_head(model))
        if options.target == AUTO and not forward and key and speech_encoder(core_of(model)) and moved[key].ndim > 1:
            key = None  # tokens for the decoder, which has no gates
        clips = replace(read_clips(loader, key, domains, domains_of(model)), transform=transform, keep=tuple(keep))
        batch = moved if transform is None else transform(moved)
        runner = Runner(model, hardware, batch, [key, *domains, *keep], forward)
    logits, embedding = runner.example_outputs
    for name in (*keep, *(name for name in (key, *domains) if name in batch)):
        if len(column(batch, str(name))) != len(embedding):
            raise InputError(
                f"The model gives {len(embedding)} embeddings for {len(batch[str(name)])} clips. "
                "Pass a forward= that returns (logits, embedding) with one row a clip."
            )
    task = make_task(key, clips.targets, logits, options, getattr(model, "readout", None))
    return runner.for_task(task), task, clips


def read_clips(loader: Loader, target: str | None, domains: Sequence[str], others: Sequence[str] = ()) -> Clips:
    # A dataset of ours can list its annotations without decoding any audio.
    dataset = getattr(loader, "dataset", None)
    annotations = getattr(dataset, "annotations", None)
    batches: Iterable[Batch] = annotations() if callable(annotations) and _reads_everything(loader) else loader
    targets: list[Tensor] = []
    groups: list[Tensor] = []
    codes: dict[str, list[Tensor]] = {domain: [] for domain in domains}
    for batch in batches:
        if target is not None:
            targets.append(column(batch, target).cpu().clone())
            if len(targets) == 1 and _reads_everything(loader):
                check_targets_fit(length_of(dataset) or 0, targets[0][:1].numel())
        for domain in domains:
            codes[domain].append(domain_codes(batch, domain))
        others = [name for name in others if name not in domains and holds_codes(batch, name)]
        groups += [group_codes(batch, len(parts[-1])) for parts in (*codes.values(), targets) if parts][:1]
    joined = {domain: torch.cat(parts) for domain, parts in codes.items()}
    clips = max(sum(map(len, parts)) for parts in (targets, *codes.values()))
    same_shape = len({part.shape[1:] for part in targets}) == 1  # sequences, as for CTC, differ from batch to batch
    grouped = torch.cat(groups) if any((part >= 0).any() for part in groups) else None
    return Clips(loader, clips, torch.cat(targets) if same_shape else None, joined, None, grouped, tuple(others))


def _reads_everything(loader: Loader) -> bool:
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if isinstance(sampler, RandomSampler):
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return isinstance(sampler, SequentialSampler)
