"""A manifest's clips as batches of tensors."""

import shutil
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, RandomSampler, SequentialSampler

from ..errors import InputError
from ..labels import UNKNOWN
from .audio import iter_windows, read_crop
from .clips import Manifest, codes_of
from .decoder import AudioFileError
from .limits import check_clip_seconds
from .numeric import from_cells
from .report import name_cells, quoted
from .tags import each_label, tags_of

Batch: TypeAlias = dict[str, Tensor]

FILE_KEY = "group:file"
"""The key in batches that numbers each clip's file. Folds keep files whole even where they cannot keep groups whole."""

_ANNOTATIONS_AT_ONCE = 4096  # as a dense matrix of tags, this many rows stay small
_WINDOW_BATCH_SECONDS = 32  # this much audio at once fits the memory of a laptop


@dataclass(frozen=True)
class Vocabulary:
    """The names behind the codes in a batch. The code of a label or of a value is its position here.

    A label that is a number has one name, that of its column. A kept column of numbers has none.
    """

    labels: tuple[str, ...]
    domains: Mapping[str, tuple[str, ...]]
    keep: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, manifest: Manifest, labels: Sequence[str] | None = None) -> "Vocabulary":
        """Collect a manifest's names. The labels are those of train, sorted, unless they are given.

        Each other column lists the values of train first, so its codes do not depend on the held-out rows.
        """
        table = manifest.table
        train = table[table["split"] == "train"]

        def values_of(key: str) -> tuple[str, ...]:
            in_train = set(train[key].unique()) - {""}
            held_out = set(table[key].unique()) - in_train - {""}
            return (*sorted(in_train), *sorted(held_out))

        if manifest.regression:
            labels = [manifest.numeric["label"]]
        else:
            if labels is None:
                labels = sorted(each_label(train["label"], manifest.multi_label).unique())
            _refuse_unknown("label", each_label(table["label"], manifest.multi_label), labels)
        domains = {domain: values_of(domain) for domain in manifest.domains}
        keep = {key: values_of(key) for key in manifest.keep if key not in manifest.numeric}
        return cls(tuple(labels), domains, keep)


class Annotations:
    """Everything of a batch but the audio. Slice it by positions of rows: `Annotations(...)[:]` gives all."""

    def __init__(self, manifest: Manifest, vocabulary: Vocabulary) -> None:
        table = manifest.table
        self._arrays = {key: from_cells(table[key]).to_numpy(np.float32)[:, None] for key in manifest.numeric}
        self._transcripts = manifest.transcripts()
        self._longest_transcript = max(map(len, self._transcripts), default=0)

        # Tags stay text until a batch needs them, since a dense matrix of clips by tags can take gigabytes.
        self._tag_cells: list[str] = []
        self._position_of_tag = {tag: position for position, tag in enumerate(vocabulary.labels)}
        if vocabulary.labels and manifest.multi_label:
            _refuse_unknown("label", each_label(table["label"], multi_label=True), vocabulary.labels)
            self._tag_cells = table["label"].tolist()
        elif vocabulary.labels and not manifest.regression:
            self._arrays["label"] = _encode("label", table["label"], vocabulary.labels)

        names = {**vocabulary.domains, **vocabulary.keep}
        for key in (*manifest.domains, *manifest.keep):
            if key not in manifest.numeric:
                self._arrays[key] = _encode(key, table[key], names.get(key, ()))
        for key, codes in (("group", manifest.unit_codes), (FILE_KEY, manifest.file_codes)):
            if codes is not None:
                self._arrays[key] = codes.loc[table.index].to_numpy(np.int64)

    def __getitem__(self, rows: slice) -> Batch:
        batch = {key: torch.tensor(array[rows]) for key, array in self._arrays.items()}
        if self._tag_cells:
            batch["label"] = torch.stack([self._tag_targets(cell) for cell in self._tag_cells[rows]])
        if self._longest_transcript:
            batch["label"] = torch.stack([self._code_points(text) for text in self._transcripts[rows]])
        return batch

    def item(self, row: int, waveform: Tensor) -> Batch:
        """Return the row at this position with a waveform, as an item that `collate_clips` takes."""
        item = {"waveforms": waveform, "lengths": torch.tensor(len(waveform))}
        for key, values in self[row : row + 1].items():
            item[key] = values[0]
        return item

    def _code_points(self, text: str) -> Tensor:
        padding = [UNKNOWN] * (self._longest_transcript - len(text))
        return torch.tensor([*map(ord, text), *padding], dtype=torch.int32)

    def _tag_targets(self, cell: str) -> Tensor:
        targets = torch.zeros(len(self._position_of_tag), dtype=torch.float32)
        if not cell:
            return targets.fill_(UNKNOWN)
        targets[[self._position_of_tag[tag] for tag in tags_of(cell)]] = 1
        return targets


class _ClipCache:
    """Decoded clips in a temporary folder that goes with this object. With a file for each, workers need no lock."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="congater-audio-clips-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def get(self, row: int) -> Tensor | None:
        try:
            return torch.from_numpy(np.fromfile(self.folder / str(row), dtype=np.float32))
        except FileNotFoundError:
            return None

    def put(self, row: int, waveform: Tensor) -> None:
        # Renamed into place so that no reader sees half a clip. A cache needs none of atomic_path's slow syncing.
        scratch = self.folder / uuid.uuid4().hex
        scratch.write_bytes(waveform.numpy().tobytes())
        scratch.replace(self.folder / str(row))


class ClipDataset(Dataset[Batch]):
    """Clips that are read from their files on demand. An item has a batch's keys, without the batch axis.

    A clip longer than `seconds` is cropped, and a shorter one is not padded. `places` says where each crop lies, from
    0 at the clip's start to 1 at its end; at first that is the middle. With `cache`, clips that need no crop are
    decoded once and then read from a temporary folder.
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
        self.manifest = manifest
        self.sample_rate = sample_rate
        self.samples = max(1, round(seconds * sample_rate))
        self.places = torch.full((len(manifest),), 0.5, dtype=torch.float64)
        self._recordings = manifest.recordings()
        self._annotations = Annotations(manifest, vocabulary)
        self._cache = _ClipCache() if cache else None

    def __len__(self) -> int:
        return len(self._recordings)

    def __getitem__(self, index: int) -> Batch:
        row = range(len(self))[index]  # a negative index counts from the end
        return self._annotations.item(row, self._waveform(row))

    def annotations(self) -> Iterator[Batch]:
        """Yield batches of everything but the audio, from which training counts labels and domains without decoding."""
        for start in range(0, len(self), _ANNOTATIONS_AT_ONCE):
            yield self._annotations[start : start + _ANNOTATIONS_AT_ONCE]

    def _waveform(self, row: int) -> Tensor:
        if self._cache is not None:
            cached = self._cache.get(row)
            if cached is not None:
                return cached
        place = self.places[row].item()
        waveform, was_cropped = read_crop(self._recordings[row], self.sample_rate, self.samples, place)
        if self._cache is not None and not was_cropped:
            self._cache.put(row, waveform)
        return waveform


class CroppingSampler(RandomSampler):
    """Draws each pass's crops with its order, in the main process, so that workers can live on from pass to pass."""

    data_source: ClipDataset

    def __iter__(self) -> Iterator[int]:
        self.data_source.places.uniform_()
        yield from super().__iter__()


def collate_clips(items: list[Batch]) -> Batch:
    """Stack items into a batch, and pad the waveforms with zeros to the longest."""
    batch = {"waveforms": pad_sequence([item["waveforms"] for item in items], batch_first=True)}
    for key in items[0]:
        if key != "waveforms":
            batch[key] = torch.stack([item[key] for item in items])
    return batch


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
    crop: Literal["anywhere", "start"] = "anywhere",
) -> DataLoader[Batch]:
    """Load one clip for each row, in batches.

    A batch holds `waveforms` `[batch, samples]`, `lengths`, `label`, each domain and kept column, and `group` where
    there are groups. Classes are codes, with −1 for unknown. Numbers are float `[batch, 1]`, with NaN for unknown.
    Tags are float `[batch, labels]`. Transcripts are their code points, padded with −1.

    A clip longer than `seconds` is cropped in its middle, or at a random place with `shuffle`. With `crop="start"`
    it always keeps its beginning, as with the feature extractors of transformers. Order and crops follow torch's
    global generator alone, so seeding it before an epoch repeats that epoch.
    """
    if crop not in ("anywhere", "start"):
        raise InputError(f"crop is {crop!r}. Give 'anywhere' or 'start'.")
    dataset = ClipDataset(manifest, vocabulary, sample_rate, seconds=seconds, cache=cache)
    sampler_class: type[RandomSampler] = CroppingSampler
    if crop == "start":
        dataset.places.zero_()
        sampler_class = RandomSampler
    if workers:
        dataset.places.share_memory_()
    return DataLoader(
        dataset,
        batch_size=batch_size,
        sampler=sampler_class(dataset) if shuffle else None,
        num_workers=workers,
        persistent_workers=workers > 0,  # on Windows and macOS, each new one imports torch again
        generator=torch.Generator(),  # or starting them would draw from the global one, in the first pass only
        collate_fn=collate_clips,
        pin_memory=torch.cuda.is_available(),
    )


def manifest_behind(loader: object) -> Manifest | None:
    """Return the rows that a loader from `clip_loader` yields. Any other loader does not say what its files are."""
    if not isinstance(loader, DataLoader) or not isinstance(loader.dataset, ClipDataset):
        return None
    if loader.batch_size is None or type(loader.sampler) not in (SequentialSampler, RandomSampler, CroppingSampler):
        return None  # a user's sampler may leave rows out
    return loader.dataset.manifest


def _warn_of_skipped(problem: str) -> None:
    warnings.warn(f"Skipped: {problem}", stacklevel=2)


class WindowLoader:
    """Batches of consecutive windows from each row's recording, for when a few long files must serve as many clips.

    The batches are those of `clip_loader` and always hold `group`, so the windows of one recording stay together.
    Each pass yields the same windows, and at most `most_windows`. If there are more rows than that, a fixed random
    sample is read in which labelled rows come first. A file that turns out to be damaged is told to `on_skipped` once.
    """

    def __init__(
        self,
        manifest: Manifest,
        vocabulary: Vocabulary,
        sample_rate: int,
        window_samples: int,
        most_windows: int = 512,
        on_skipped: Callable[[str], None] = _warn_of_skipped,
    ) -> None:
        if len(manifest) > most_windows:
            labels = manifest.table["label"].sample(frac=1, random_state=0)
            labelled_first = (labels == "").sort_values(kind="stable").index
            manifest = manifest.take(labelled_first[:most_windows])
        if manifest.unit_codes is None:
            manifest = replace(manifest, unit_codes=codes_of(manifest.table["path"]))
        self.manifest = manifest
        self.sample_rate = sample_rate
        self.window_samples = window_samples
        self._windows_per_row = most_windows // max(1, len(manifest))
        self._annotations = Annotations(manifest, vocabulary)
        self._on_skipped = on_skipped
        self._skipped_rows: set[int] = set()

    def __iter__(self) -> Iterator[Batch]:
        batch_size = max(1, _WINDOW_BATCH_SECONDS * self.sample_rate // self.window_samples)
        items = self._items()
        while batch := list(islice(items, batch_size)):
            yield collate_clips(batch)

    def _items(self) -> Iterator[Batch]:
        for row, recording in enumerate(self.manifest.recordings()):
            windows = iter_windows(recording, self.sample_rate, self.window_samples)
            try:
                for number, window in enumerate(islice(windows, self._windows_per_row)):
                    is_last_scrap = number > 0 and len(window) < self.window_samples / 2
                    if not is_last_scrap:
                        yield self._annotations.item(row, window)
            except AudioFileError as error:
                if row not in self._skipped_rows:
                    self._skipped_rows.add(row)
                    self._on_skipped(self.manifest.problem(self.manifest.table.index[row], error))


def _encode(column: str, cells: pd.Series, names: Sequence[str]) -> np.ndarray:
    _refuse_unknown(column, cells[cells != ""], names)
    code_of_name = {name: code for code, name in enumerate(names)}
    return cells.map({"": UNKNOWN} | code_of_name).to_numpy(dtype=np.int64)


def _refuse_unknown(column: str, cells: pd.Series, names: Sequence[str]) -> None:
    unknown = cells[~cells.isin(names)]
    if len(unknown):
        raise InputError(
            f"The manifest has a {column} that the model does not know: {name_cells(unknown)}. "
            f"The known ones are {quoted(names)}. Correct or remove these rows."
        )
