"""The paper's gates on full-size PaSST with random weights, beside the method as published.

On a GPU everything runs in bfloat16, eager and compiled.
"""

import copy
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import soundfile
import torch
from published import Published
from study import Study
from tables import print_table
from timing import DEVICE, ON_GPU, Work, compare_times, now
from torch import Tensor, nn

import congater_audio as congater

# The sizes of the TAU recipe.
CLASSES = 10
VALUES = {"device": 6, "location": 10}
PATCHOUT_ROWS = 6
RECIPE_BATCH = 100
RECIPE_EPOCHS = 25
TAU_CLIPS = 139_620
TAU_SAMPLE_RATE = 44_100

WARM_UP_BATCHES = 10
TIMED_BATCHES = 60


def random_batch(clips: int) -> dict[str, Tensor]:
    """Spectrograms of one second, with labels and domains."""
    batch = {"mel": torch.randn(clips, 1, 128, 100, device=DEVICE)}
    for name, count in {"label": CLASSES, **VALUES}.items():
        batch[name] = torch.arange(clips, device=DEVICE) % count
    return batch


def with_gates(model: nn.Module, omega: float, rank: int | None = None) -> nn.Module:
    """A copy with a gate behind every block. It shares the model's weights, and so their place in the caches."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    congater.wrap_transformer(twin, list(VALUES), rank=rank)
    for weight in congater.gate_parameters(twin):
        nn.init.normal_(weight, std=0.02)
    congater.set_omega(twin, device=omega)
    return twin


def paper_inference(study: Study) -> None:
    """Inference with the paper's gates behind all twelve blocks of PaSST."""
    bare = congater.load_passt(None, CLASSES).to(DEVICE)
    models: dict[str, Any] = {
        "Bare PaSST": bare,
        "ω = 0": with_gates(bare, 0.0),
        "One full-rank gate on": with_gates(bare, 0.9),
        "One rank-64 gate on": with_gates(bare, 0.9, rank=64),
    }
    if ON_GPU:
        models |= {f"{name}, compiled": torch.compile(model, fullgraph=True) for name, model in models.items()}
    published = Published(CLASSES, VALUES).to(DEVICE).eval()
    published.omega["device"] = 0.9
    models["As published, one gate on"] = published

    clips = RECIPE_BATCH if ON_GPU else 2
    mel = random_batch(clips)["mel"]
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
        works: dict[str, Work] = {name: partial(model, mel) for name, model in models.items()}
        compare_times(f"PaSST: inference on {clips} clips", works, rounds=21)


def paper_training(study: Study) -> None:
    """The TAU recipe's joint training, from generated files in TAU's format. It is meant for a GPU."""
    with tempfile.TemporaryDirectory() as folder:
        manifest = congater.read_manifest(write_like_tau(Path(folder)), list(VALUES))
        vocabulary = congater.Vocabulary.of(manifest)
        loader = congater.clip_loader(manifest, vocabulary, 32_000, seconds=1, batch_size=RECIPE_BATCH, workers=8)
        starts = {
            "As published, from one batch in memory": published_step_starts(),
            "`fit`": fit_step_starts(loader, compiled=False),
            "`fit`, compiled": fit_step_starts(loader, compiled=True),
        }

    rows = []
    for name, times in starts.items():
        clips_a_second = RECIPE_BATCH / np.diff(times[-TIMED_BATCHES:]).mean()
        hours = RECIPE_EPOCHS * TAU_CLIPS / clips_a_second / 3600
        rows.append({"Training": name, "Clips a second": f"{clips_a_second:.0f}", "Hours for TAU": f"{hours:.1f}"})
    print_table(f"The paper's three steps, projected to {RECIPE_EPOCHS} epochs", rows)


def write_like_tau(folder: Path) -> Path:
    """Write seconds of noise in TAU's format, and return their table's path."""
    rng = np.random.default_rng(0)
    rows = []
    for number in range(RECIPE_BATCH * (WARM_UP_BATCHES + TIMED_BATCHES)):
        soundfile.write(folder / f"{number}.wav", rng.normal(0, 0.1, TAU_SAMPLE_RATE), TAU_SAMPLE_RATE, "PCM_24")
        row = {"path": f"{number}.wav", "split": "train"}
        for name, count in {"label": CLASSES, **VALUES}.items():
            row[name] = f"{name}{rng.integers(count)}"
        rows.append(row)
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


def published_step_starts() -> list[float]:
    """The time at which each batch of the published training began."""
    model = Published(CLASSES, VALUES, PATCHOUT_ROWS).to(DEVICE)
    batch = random_batch(RECIPE_BATCH)
    starts = []
    for _ in range(WARM_UP_BATCHES + TIMED_BATCHES):
        starts.append(now())
        model.three_steps(batch)
    return starts


def fit_step_starts(loader: Any, *, compiled: bool) -> list[float]:
    """The time at which each batch of one epoch of `fit` began."""
    frontend = congater.PaSSTMel().to(DEVICE)
    starts = []

    def to_mel(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        starts.append(now())
        codes = {name: batch[name] for name in ("label", *VALUES)}
        return {"mel": frontend(batch["waveforms"]), **codes}

    model = congater.load_passt(None, CLASSES, patchout_freq=PATCHOUT_ROWS)
    congater.wrap_transformer(model, list(VALUES))
    congater.fit(
        model,
        loader,
        mode="joint",
        epochs=1,
        transform=to_mel,
        mixed_precision="bf16",
        compile=compiled,
        progress=False,
    )
    return starts
