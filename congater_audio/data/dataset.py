"""A manifest's clips as batches of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, RandomSampler

from ..errors import InputError
from ..labels import UNKNOWN
from .audio import read_crop
from .cache import ClipCache
from .limits import check_clip_seconds
from .manifest import Manifest
from .numeric import from_cells
from .report import name_cells, quoted
from .tags import each_label, tags_of

_ANNOTATIONS_AT_ONCE = 4096
FILE_KEY = "group:file"
"""In batches beside `group`: what folds must keep whole even where they cannot keep the user's groups whole."""


@dataclass(frozen=True)
class Vocabulary:
    """The names behind the numbers in a batch: a label's or a value's code is its position here.

    A label that is a number has one name, its column's. A kept column of numbers has none.
    """

    labels: tuple[str, ...]
    domains: Mapping[str, tuple[str, ...]]
    keep: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest, labels: Sequence[str] | None = None) -> "Vocabulary":
        """Train's sorted labels unless given; for each other column, train's values and then those of other splits."""
        table = manifest.table
        train = table[table["split"] == "train"]

        def values(key: str) -> tuple[str, ...]:
            seen = set(train[key].unique()) - {""}
            return (*sorted(seen), *sorted(set(table[key].unique()) - seen - {""}))

        if manifest.regression:
            labels = [manifest.numeric["label"]]
        else:
            labels = sorted(each_label(train["label"], manifest.multi_label).unique()) if labels is None else labels
            _refuse_unknown("label", each_label(table["label"], manifest.multi_label), labels)
        keep = {key: values(key) for key in manifest.keep if key not in manifest.numeric}
        return cls(tuple(labels), {domain: values(domain) for domain in manifest.domains}, keep)


class Annotations:
    """Everything of a batch but the audio, for a slice of a manifest's rows: `Annotations(...)[:]` gives all."""

    def __init__(self, manifest: Manifest, vocabulary: Vocabulary) -> None:
        table = manifest.table
        self._arrays = {key: from_cells(table[key]).to_numpy(np.float32)[:, None] for key in manifest.numeric}
        self._transcripts = manifest.transcripts()
        self._letters = max(map(len, self._transcripts), default=0)
        self._tag_cells: list[str] = []
        self._tag_positions = {tag: position for position, tag in enumerate(vocabulary.labels)}
        classes = [*manifest.domains, *manifest.keep]
        if vocabulary.labels and manifest.multi_label:
            # Kept as text, since a dense matrix of clips by tags can take gigabytes.
            _refuse_unknown("label", each_label(table["label"], multi_label=True), vocabulary.labels)
            self._tag_cells = table["label"].tolist()
        elif vocabulary.labels:
            classes.insert(0, "label")
        names = {"label": vocabulary.labels, **vocabulary.domains, **vocabulary.keep}
        self._arrays |= {
            key: _encode(key, table[key], names.get(key, ())) for key in classes if key not in self._arrays
        }
        for key, codes in (("group", manifest.group_codes()), (FILE_KEY, manifest.file_codes)):
            if codes is not None:
                self._arrays[key] = codes.loc[table.index].to_numpy(np.int64)

    def __getitem__(self, rows: slice) -> dict[str, Tensor]:
        batch = {key: torch.tensor(array[rows]) for key, array in self._arrays.items()}
        if self._tag_cells:
            batch["label"] = torch.stack([self._tag_targets(cell) for cell in self._tag_cells[rows]])
        if self._letters:
            batch["label"] = torch.stack([self._code_points(text) for text in self._transcripts[rows]])
        return batch

    def _code_points(self, text: str) -> Tensor:
        return torch.tensor([*map(ord, text), *[UNKNOWN] * (self._letters - len(text))], dtype=torch.int32)

    def _tag_targets(self, cell: str) -> Tensor:
        targets = torch.full((len(self._tag_positions),), 0 if cell else UNKNOWN, dtype=torch.float32)
        targets[[self._tag_positions[tag] for tag in tags_of(cell)]] = 1
        return targets


class ClipDataset(Dataset[dict[str, Tensor]]):
    """Clips read from their files on demand. An item has a batch's keys, without the batch axis.

    A clip longer than `seconds` is cropped at its entry of `places`, at first its middle; a shorter one is not padded.
    With `cache`, clips that need no crop are decoded once and then read from a temporary folder.
    """

    def __init__(
        self,
        manifest: Manifest,
        vocabulary: Vocabulary,
        sample_rate: int,
        *,
        seconds: float,
        cache: bool = False,
    ) -> None:
        check_clip_seconds(seconds)
        self.sample_rate = sample_rate
        self.samples = max(1, round(seconds * sample_rate))
        self._recordings = manifest.recordings()
        self.places = torch.full((len(manifest),), 0.5, dtype=torch.float64)
        self._annotations = Annotations(manifest, vocabulary)
        self._cache = ClipCache() if cache else None

    def __len__(self) -> int:
        return len(self._recordings)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        index = range(len(self))[index]
        waveform, annotations = self._waveform(index), self._annotations[index : index + 1]
        item = {"waveforms": waveform, "lengths": torch.tensor(len(waveform))}
        return item | {key: values[0] for key, values in annotations.items()}

    def annotations(self) -> Iterator[dict[str, Tensor]]:
        """Batches of everything but the audio, from which training counts labels and domains without decoding."""
        for start in range(0, len(self), _ANNOTATIONS_AT_ONCE):
            yield self._annotations[start : start + _ANNOTATIONS_AT_ONCE]

    def _waveform(self, index: int) -> Tensor:
        if self._cache is not None and (stored := self._cache.get(index)) is not None:
            return stored
        waveform, cropped = read_crop(
            self._recordings[index], self.sample_rate, self.samples, self.places[index].item()
        )
        if self._cache is not None and not cropped:
            self._cache.put(index, waveform)
        return waveform


class CroppingSampler(RandomSampler):
    """Draws each pass's crops with its order, in the main process, so that workers can live on from pass to pass."""

    data_source: ClipDataset

    def __iter__(self) -> Iterator[int]:
        self.data_source.places.uniform_()
        yield from super().__iter__()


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
    """Batches of `waveforms` `[B, T]`, `lengths`, `label`, each domain and kept column, and `group`; -1 is unknown.

    Numbers are float `[B, 1]` with NaN for unknown, tags float `[B, labels]`, and transcripts their code points,
    padded with -1.

    `shuffle` also makes crops random. Order and crops follow torch's
    global generator alone, so seeding it before an epoch repeats that epoch.
    """
    dataset = ClipDataset(manifest, vocabulary, sample_rate, seconds=seconds, cache=cache)
    if workers:
        dataset.places.share_memory_()
    return DataLoader(
        dataset,
        batch_size=batch_size,
        sampler=CroppingSampler(dataset) if shuffle else None,
        num_workers=workers,
        persistent_workers=workers > 0,  # on Windows and macOS each new one imports torch again
        generator=torch.Generator(),  # or starting them would draw from the global one, in the first pass only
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
