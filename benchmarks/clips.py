"""A rendered corpus, with its splits as waveforms and codes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import congater_audio as congater

SAMPLE_RATE = 16_000
BATCH_SIZE = 32


@dataclass
class Clips:
    """Some rows of a corpus, decoded. The domain's values are numbered in the order in which they appear."""

    table: pd.DataFrame
    waveforms: list[Tensor]
    labels: Tensor
    domain_codes: Tensor


class Corpus:
    """A folder that corpora.py wrote.

    Its table has one more column, `seen`, which says whether `train` has the clip's device or speaker.
    """

    def __init__(self, folder: Path, table_name: str = "manifest.csv") -> None:
        self.folder = folder
        self.manifest = folder / table_name
        self.table = pd.read_csv(self.manifest, dtype=str)
        self.domain = "speaker" if "speaker" in self.table else "device"
        train = self.rows("train")
        self.table["seen"] = self.table[self.domain].isin(train[self.domain])

    @cached_property
    def labels(self) -> list[str]:
        """The classes. A label's code is its position here."""
        return sorted(self.table["label"].unique())

    def rows(self, split: str) -> pd.DataFrame:
        """The table's rows of one split."""
        return self.table[self.table["split"] == split]

    def files(self, rows: pd.DataFrame) -> list[Path]:
        """The audio files of those rows."""
        return [self.folder / path for path in rows["path"]]

    def decoded(self, rows: pd.DataFrame) -> Clips:
        """Read those rows' audio."""
        waveforms = [congater.read_audio(file, SAMPLE_RATE) for file in self.files(rows)]
        labels = [self.labels.index(label) for label in rows["label"]]
        domain_codes, _ = rows[self.domain].factorize()
        return Clips(rows, waveforms, torch.tensor(labels), torch.tensor(domain_codes))

    @cached_property
    def train(self) -> Clips:
        """The clips of `train`."""
        return self.decoded(self.rows("train"))

    @cached_property
    def valid(self) -> Clips:
        """The clips of `valid` from unseen devices, or all of them if there are none of those."""
        rows = self.rows("valid")
        if not rows["seen"].all():
            rows = rows[~rows["seen"]]
        return self.decoded(rows)

    @cached_property
    def test(self) -> Clips:
        """The clips of `test`."""
        return self.decoded(self.rows("test"))


def batches_of(waveforms: list[Tensor], **columns: Tensor) -> list[dict[str, Tensor]]:
    """Batches as an `AudioClassifier` takes them, with an entry for each of `columns`."""
    batches = []
    for rows in torch.arange(len(waveforms)).split(BATCH_SIZE):
        clips = [waveforms[row] for row in rows]
        batch = {name: column[rows] for name, column in columns.items()}
        batch["waveforms"] = pad_sequence(clips, batch_first=True)
        batch["lengths"] = torch.tensor([len(clip) for clip in clips])
        batches.append(batch)
    return batches
