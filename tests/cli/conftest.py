import shutil
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

from congater_audio.measures.probes import PROBES
from tests.backbones.tiny_models import save_classifier
from tests.cli.program import RATE, saved, succeed, write_clips
from tests.evaluation.conftest import rough_intervals as rough_intervals


@dataclass
class Site:
    """A corpus, a fine-tuned model, and a run with two domains trained from them."""

    folder: Path
    table: pd.DataFrame
    model: nn.Module
    shown: str = ""

    def __post_init__(self):
        self.manifest = saved(self.table, self.folder / "manifest.csv")
        self.run = self.folder / "run"

    def train(self, out, *more, manifest=None, domain="device"):
        """The words of a `train` command. An option in `more` replaces the same one before it."""
        options = ["--domain", domain, "--backbone", self.folder / "model", "--epochs", 2, "--out", out]
        return ["train", manifest or self.manifest, *options, *more]

    def variant(self, table, folder):
        """Another manifest of the same audio."""
        return saved(table.assign(path=f"{self.folder}/" + table["path"]), folder / "variant.csv")


def fine_tune(model):
    """Teach a classifier the pitches of `write_clips`, on tones that the corpus does not hold."""
    labels = torch.arange(24) % 3
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(40):
        hertz = 400 * 2**labels + 50 * torch.rand(24)
        tones = torch.sin(2 * torch.pi * hertz[:, None] * torch.arange(1600) / RATE)
        waveforms = 1.4 * tones + 0.4 * torch.rand(24, 1) * torch.randn(24, 1600)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(waveforms).logits, labels).backward()
        optimizer.step()
    model.zero_grad()


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    model = save_classifier(folder / "model", "wav2vec2")
    fine_tune(model)
    model.save_pretrained(folder / "model")
    made = Site(folder, write_clips(folder), model)
    made.shown = succeed(*made.train(made.run, "--domain", "place", "--group", "patient")).out
    return made


@pytest.fixture
def run(site, tmp_path):
    """A copy of the site's run, to change freely."""
    return Path(shutil.copytree(site.run, tmp_path / "run"))


@pytest.fixture
def quick(monkeypatch):
    """Leave out what has tests of its own: the two-layer probe and the figures."""
    monkeypatch.setattr("congater_audio.evaluation.results.draw_panels", lambda rows: Figure((1, 1)))
    monkeypatch.setitem(PROBES, "all", {"linear": PROBES["all"]["linear"]})
