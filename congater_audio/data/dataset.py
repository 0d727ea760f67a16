"""A manifest's clips as batches of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from ..errors import InputError
from ..labels import UNKNOWN
from .audio import read_crop
from .cache import ClipCache
from .limits import check_clip_seconds
from .manifest import Manifest
from .report import name_cells, quoted
from .tags import each_label, tags_of

_ANNOTATIONS_AT_ONCE = 4096


@dataclass(frozen=True)
class Vocabulary:
    """The names behind the numbers in a batch: a label's or domain value's code is its position here."""

    labels: tuple[str, ...]
    domains: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(cls, manifest: Manifest, labels: Sequence[str] | None = None) -> "Vocabulary":
        """Train's sorted labels unless given; for each domain, train's values and then those of other splits."""
        table = manifest.table
        train = table[table["split"] == "train"]
        if labels is None:
            labels = sorted(each_label(train["label"], manifest.multi_label).unique())
        _refuse_unknown("label", each_label(table["label"], manifest.multi_label), labels)
        domains = {}
        for domain in manifest.domains:
            seen = set(train[domain].unique()) - {""}
            domains[domain] = (*sorted(seen), *sorted(set(table[domain].unique()) - seen - {""}))
        return cls(tuple(labels), domains)


class ClipDataset(Dataset[dict[str, Tensor]]):
    """Clips read from their files on demand. An item has a batch's keys, without the batch axis.

    A clip longer than `seconds` is cropped, in the middle or at random; a shorter one is not padded.
    With `cache`, clips that need no crop are decoded once and then read from a temporary folder.
    """

    def __init__(
        self,
        manifest: Manifest,
        vocabulary: Vocabulary,
        sample_rate: int,
        *,
        seconds: float,
        random_crop: bool = False,
        cache: bool = False,
    ) -> None:
        check_clip_seconds(seconds)
        table = manifest.table
        self.sample_rate = sample_rate
        self.samples = max(1, round(seconds * sample_rate))
        self.random_crop = random_crop
        self._paths = table["path"].tolist()
        self._codes: dict[str, np.ndarray] = {}
        self._tag_cells: list[str] | None = None
        self._tag_positions = {tag: position for position, tag in enumerate(vocabulary.labels)}
        self._transcripts = manifest.transcripts()
        self._letters = max(map(len, self._transcripts), default=0)
        if vocabulary.labels and manifest.multi_label:
            # Kept as text, since a dense matrix of clips by tags can take gigabytes.
            _refuse_unknown("label", each_label(table["label"], multi_label=True), vocabulary.labels)
            self._tag_cells = table["label"].tolist()
        elif vocabulary.labels:
            self._codes["label"] = _encode("label", table["label"], vocabulary.labels)
        for domain in manifest.domains:
            self._codes[domain] = _encode(domain, table[domain], vocabulary.domains.get(domain, ()))
        if (groups := manifest.group_codes()) is not None:
            self._codes["group"] = groups.to_numpy()
        self._cache = ClipCache() if cache else None

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        waveform = self._waveform(index)
        item = {"waveforms": waveform, "lengths": torch.tensor(len(waveform))}
        if self._tag_cells is not None:
            item["label"] = self._tag_targets(self._tag_cells[index])
        if self._letters:
            item["label"] = self._code_points(self._transcripts[index])
        return item | {name: torch.tensor(int(codes[index])) for name, codes in self._codes.items()}

    def annotations(self) -> Iterator[dict[str, Tensor]]:
        """Batches of everything but the audio, from which training counts labels and domains without decoding."""
        for start in range(0, len(self), _ANNOTATIONS_AT_ONCE):
            rows = slice(start, start + _ANNOTATIONS_AT_ONCE)
            batch = {name: torch.tensor(codes[rows]) for name, codes in self._codes.items()}
            if self._tag_cells is not None:
                batch["label"] = torch.stack([self._tag_targets(cell) for cell in self._tag_cells[rows]])
            if self._letters:
                batch["label"] = torch.stack([self._code_points(text) for text in self._transcripts[rows]])
            yield batch

    def _code_points(self, text: str) -> Tensor:
        return torch.tensor([*map(ord, text), *[UNKNOWN] * (self._letters - len(text))], dtype=torch.int32)

    def _waveform(self, index: int) -> Tensor:
        if self._cache is not None and (stored := self._cache.get(index)) is not None:
            return stored
        waveform, cropped = read_crop(self._paths[index], self.sample_rate, self.samples, random=self.random_crop)
        if self._cache is not None and not cropped:
            self._cache.put(index, waveform)
        return waveform

    def _tag_targets(self, cell: str) -> Tensor:
        targets = torch.full((len(self._tag_positions),), 0 if cell else UNKNOWN, dtype=torch.float32)
        targets[[self._tag_positions[tag] for tag in tags_of(cell)]] = 1
        return targets


def collate_clips(items: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Stack items, padding the waveforms with zeros to the longest."""
    batch = {"waveforms": pad_sequence([item["waveforms"] for item in items], batch_first=True)}
    return batch | {key: torch.stack([item[key] for item in items]) for key in items[0] if key != "waveforms"}


def clip_loader(
    manifest: Manifest,
    vocabulary: Vocabulary,
    sample_rate: int,
    *,
    seconds: float,
    batch_size: int,
    shuffle: bool = False,
    workers: int = 0,
    cache: bool = False,
) -> DataLoader[dict[str, Tensor]]:
    """Batches of `waveforms` `[B, T]`, `lengths`, `label`, each domain and `group`, with -1 for what is unknown.

    Multi-label targets are float `[B, labels]`, and transcripts are their code points, padded with -1.

    `shuffle` also makes crops random. Order and crops follow torch's
    global generator alone, so seeding it before an epoch repeats that epoch.
    """
    dataset = ClipDataset(manifest, vocabulary, sample_rate, seconds=seconds, random_crop=shuffle, cache=cache)
    return DataLoader(
        dataset,
        batch_size=batch_size,
        shuffle=shuffle,
        num_workers=workers,
        collate_fn=collate_clips,
        pin_memory=torch.cuda.is_available(),
    )


def _encode(column: str, cells: pd.Series, known: Sequence[str]) -> np.ndarray:
    _refuse_unknown(column, cells[cells != ""], known)
    return cells.map({"": UNKNOWN} | {value: code for code, value in enumerate(known)}).to_numpy(dtype=np.int64)


def _refuse_unknown(column: str, cells: pd.Series, known: Sequence[str]) -> None:
    unknown = cells[~cells.isin(known)]
    if len(unknown):
        raise InputError(
            f"The manifest has a {column} that the model does not know: {name_cells(unknown)}. "
            f"The known ones are {quoted(known)}. Correct or remove these rows."
        )
