"""A loader with the targets and domain codes of all its clips, and readying a model for it."""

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

SAMPLED_CLIPS = sample_size(0)
"""How many clips a solver reads, unless there are many classes or values of a domain."""
TAPED_BYTES = 2**31
"""How much of the frozen model's work a replay keeps. It should fit beside a model on a small GPU."""
MAX_CELLS = 2**31
"""The most numbers in one dense table. AudioSet's two million clips by 527 tags come to half of it."""
# A sample keeps logits up to this width, which covers AudioSet's tags.
# Wider ones would outweigh the embeddings.
_MOST_SAMPLED_LOGITS = 1024


def check_cells(rows: int, columns: int, what: str, fix: str) -> None:
    """Refuse a table before it is allocated, if it is too large.

    In the message, `what` names the table and `fix` gives advice.
    """
    if rows * columns > MAX_CELLS:
        raise InputError(f"{what} need {rows:,} × {columns:,} numbers, above the limit of {MAX_CELLS:,}. {fix}")


def check_targets_fit(clips: int, tags: int) -> None:
    """Refuse more clips and tags than one table of targets can hold."""
    check_cells(clips, tags, "The clips' targets", "Use fewer clips or fewer tags.")


@dataclass(frozen=True)
class Clips:
    """A loader, and what is known of its `count` clips without running a model.

    `targets`, `codes` and `groups` are in one order, which need not be the loader's.
    """

    loader: Loader
    count: int
    targets: Tensor | None
    codes: dict[str, Tensor]
    """For each domain that is being fitted or measured."""
    transform: Transform | None = None
    """It is applied to each batch before the model runs."""
    groups: Tensor | None = None
    other_domains: tuple[str, ...] = ()
    """The model's other domains, if every batch has their codes."""
    keep: tuple[str, ...] = ()
    """The keys of further columns that a sample should have."""
    collected: Collected | None = None
    """These clips at ω = 0, if they have been through the model already."""

    @property
    def domains(self) -> tuple[str, ...]:
        """The domains that are being fitted or measured."""
        return tuple(self.codes)

    def of(self, domains: Sequence[str]) -> "Clips":
        """Return these clips for fitting only `domains`. The rest join the other domains."""
        codes = {domain: self.codes[domain] for domain in domains}
        left_out = [domain for domain in self.domains if domain not in domains]
        return replace(self, codes=codes, other_domains=(*self.other_domains, *left_out))

    def counts(self, domain: str) -> Tensor:
        """Return how many clips have each code of the domain."""
        codes = self.codes[domain]
        return torch.bincount(codes[codes != UNKNOWN])

    def values_seen(self, domain: str) -> list[int]:
        """Return the domain's codes that some clip has."""
        return self.counts(domain).nonzero()[:, 0].tolist()

    def chances(self) -> dict[str, float]:
        """Return the balanced accuracy with which each domain can be guessed blindly."""
        return {domain: 1 / len(self.values_seen(domain)) for domain in self.domains}

    def sample(self, runner: Runner, taps: Sequence[Tap], augments: Sequence[Augmentation] = ()) -> Collected:
        """Collect a bounded sample at ω = 0, which is the same for every seed.

        Setting 0 holds the clips as they are, and a setting for each augmentation follows. What has
        been collected already is not run again.
        """
        value_counts = [len(self.values_seen(domain)) for domain in self.domains]
        most = sample_size(max([runner.task.outputs or 0, *value_counts]))
        copy_settings = [Setting({}, augment) for augment in augments]
        originals = self._collected_sample(taps, most)
        if originals is None:
            return self.collect(runner, [Setting({}), *copy_settings], taps, most)
        if not copy_settings:
            return originals
        copies = self.collect(runner, copy_settings, taps, most)
        joined_taps = {tap: originals.taps[tap] + copies.taps[tap] for tap in copies.taps}
        logits = originals.logits + copies.logits if copies.logits else []
        return replace(copies, taps=joined_taps, logits=logits)

    def _collected_sample(self, taps: Sequence[Tap], most: int) -> Collected | None:
        """Return `collected` if a sample of `most` clips would give the same."""
        if self.collected is None or self.collected.count != self.count or self.count > most:
            return None
        # A scatter may be absent although it was asked for.
        lacking = set(taps) - set(self.collected.taps) - set(SCATTERS)
        return None if lacking else self.collected

    def collect(
        self,
        runner: Runner,
        settings: Sequence[Setting | Omega],
        taps: Sequence[Tap],
        most: int | None,
        frequency_axis: int | None = None,
    ) -> Collected:
        """Collect about `most` clips, or all, with their targets, domains and the columns in `keep`.

        The logits are kept if a clip has one short row of them.
        """
        logits = runner.example_outputs.logits
        keeps_logits = logits is not None and logits.ndim == 2 and logits.shape[1] <= _MOST_SAMPLED_LOGITS
        columns = [*self.keep, *self.other_domains, *self.domains]
        if self.targets is not None:
            columns.insert(0, runner.task.key)
        return runner.collect(
            self.loader,
            settings,
            taps,
            columns,
            logits=keeps_logits,
            most=most,
            transform=self.transform,
            frequency_axis=frequency_axis,
            title="Embeddings",
        )

    def replay(self, runner: Runner, most: int) -> Replay:
        """Return about `most` clips for many passes.

        They remember the frozen model's work on them, up to `TAPED_BYTES`.
        """
        hardware = runner.hardware
        budget = Budget(TAPED_BYTES)
        with random_state_kept():
            loader = hardware.spread(self.loader, most)
            batches = hardware.batches(loader, 0, equal=True, transform=self.transform)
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
    """Check every target and domain code, try the model on one batch, and work out its task."""
    with random_state_kept():
        example = to_device(first_batch(loader), hardware.device)
        target = _target_key(model, example, options, forward)
        clips = read_clips(loader, target, domains, domains_of(model))
        clips = replace(clips, transform=transform, keep=tuple(keep))
        batch = example if transform is None else transform(example)
        runner = Runner(model, hardware, batch, [target, *domains, *keep], forward)

    logits, embedding = runner.example_outputs
    annotations = [key for key in (target, *domains) if key is not None and key in batch]
    for key in (*keep, *annotations):
        clip_count = len(column(batch, key))
        if clip_count != len(embedding):
            raise InputError(
                f"The model gives {len(embedding)} embeddings for {clip_count} clips. "
                "Pass a forward= that returns (logits, embedding) with one row a clip."
            )
    task = make_task(target, clips.targets, logits, options, getattr(model, "readout", None))
    return runner.for_task(task), task, clips


def _target_key(model: nn.Module, example: Batch, options: TaskOptions, forward: Forward | None) -> str | None:
    key = find_target(example, options.target, needed=has_head(model))
    if key is None or options.target != AUTO or forward is not None:
        return key
    # Beside a decoder, rows of labels are its tokens. The decoder has no gates, so they are no task.
    has_decoder = speech_encoder(core_of(model)) is not None
    if has_decoder and example[key].ndim > 1:
        return None
    return key


def read_clips(loader: Loader, target: str | None, domains: Sequence[str], others: Sequence[str] = ()) -> Clips:
    """Read the target and the domains' codes of every clip, and check them.

    Those of the domains `others` for which every batch has codes become `Clips.other_domains`.
    """
    targets: list[Tensor] = []
    groups: list[Tensor] = []
    codes: dict[str, list[Tensor]] = {domain: [] for domain in domains}
    other_domains = [domain for domain in others if domain not in domains]
    clip_count = 0
    for batch in _annotated_batches(loader):
        batch_size = 0
        if target is not None:
            cells = column(batch, target).cpu().clone()
            if not targets and _reads_everything(loader):
                check_targets_fit(length_of(getattr(loader, "dataset", None)) or 0, cells[:1].numel())
            targets.append(cells)
            batch_size = len(cells)
        for domain in domains:
            codes[domain].append(domain_codes(batch, domain))
            batch_size = len(codes[domain][-1])
        other_domains = [domain for domain in other_domains if holds_codes(batch, domain)]
        groups.append(group_codes(batch, batch_size))
        clip_count += batch_size

    # Sequences, as for CTC, differ in length from batch to batch, and so are not kept.
    target_shapes = {cells.shape[1:] for cells in targets}
    has_groups = any((cells >= 0).any() for cells in groups)
    return Clips(
        loader,
        clip_count,
        targets=torch.cat(targets) if len(target_shapes) == 1 else None,
        codes={domain: torch.cat(parts) for domain, parts in codes.items()},
        groups=torch.cat(groups) if has_groups else None,
        other_domains=tuple(other_domains),
    )


def _annotated_batches(loader: Loader) -> Iterable[Batch]:
    """A dataset of ours can list its annotations without decoding any audio."""
    annotations = getattr(getattr(loader, "dataset", None), "annotations", None)
    if callable(annotations) and _reads_everything(loader):
        return annotations()
    return loader


def _reads_everything(loader: Loader) -> bool:
    """Say whether the loader takes each row of its dataset once."""
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    if isinstance(sampler, RandomSampler):
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return isinstance(sampler, SequentialSampler)
