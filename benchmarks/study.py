"""Where the corpora and the results lie, and how a result is computed only once."""

import io
import json
import runpy
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from clips import Corpus

import congater_audio as congater

WHISPER_TINY = "openai/whisper-tiny"
WHISPER_BASE = "openai/whisper-base"
WAV2VEC2_BASE = "facebook/wav2vec2-base-960h"

PIANO_MICROPHONES = 2  # a seed picks the one that trains, so later seeds only repeat


@dataclass(frozen=True)
class Draw:
    """One seed's rendering of a corpus, and the backbone that is tried on it."""

    corpus: Corpus
    backbone: str
    results: Path

    def file(self, owner: str, name: str) -> Path:
        """The place of one result. `owner` is "rivals", or "congater" for all that depends on our methods."""
        model = self.backbone.rpartition("/")[2]
        return self.results / owner / self.corpus.folder.name / f"{model}-{name}"

    def stored(self, owner: str, name: str, compute: Callable[[], Any]) -> Any:
        """Read a result's JSON file, after computing it if it is missing."""
        file = self.file(owner, f"{name}.json")
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(compute(), indent=1))
        return json.loads(file.read_text())

    def train(self, out: Path, *options: str) -> None:
        """Run `congater-audio train`, with its defaults apart from `options`."""
        data = [self.corpus.manifest, "--domain", self.corpus.domain, "--group", "source"]
        command("train", *data, "--backbone", self.backbone, "--out", out, "--overwrite", *options)

    def trained(self, *options: str) -> tuple[congater.AudioClassifier, float]:
        """The run as `congater-audio train` stores it, and the processor seconds that the command took."""
        name = "".join(["run", *options])
        folder = self.file("congater", name)

        def timed_training() -> float:
            began = time.process_time()
            self.train(folder, *options)
            return time.process_time() - began

        seconds = self.stored("congater", f"{name}-seconds", timed_training)
        return congater.AudioClassifier.from_pretrained(folder), seconds


@dataclass(frozen=True)
class Study:
    """The folders, and the corpora and seeds that the user asked for."""

    corpora: Path
    results: Path
    seeds: list[int]
    chosen_corpora: list[str] | None

    def among(self, *names: str) -> list[str]:
        """Those of these corpora that were asked for."""
        return [name for name in names if name in (self.chosen_corpora or names)]

    def draw(self, name: str, seed: int = 0, backbone: str = WHISPER_TINY) -> Draw:
        """One seed of a corpus."""
        return Draw(Corpus(self.corpora / f"{name}-{seed}"), backbone, self.results)

    def draws(self, name: str) -> list[Draw]:
        """Each seed of a corpus, with whisper-tiny."""
        seeds = [seed for seed in self.seeds if name != "piano" or seed < PIANO_MICROPHONES]
        return [self.draw(name, seed) for seed in seeds]


def command(*words: object) -> None:
    """Run `congater-audio` in this process, so that importing torch does not count towards its time."""
    arguments = ["congater-audio", *map(str, words)]
    with patch("sys.argv", arguments), redirect_stdout(io.StringIO()):
        try:
            runpy.run_module("congater_audio", run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
