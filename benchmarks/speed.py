"""What the commands and their gates cost with whisper-tiny, beside the bare backbone.

A pass is one plain run of the whole backbone over a command's clips, which are already decoded.
"""

import copy
import multiprocessing
import resource
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch
from clips import BATCH_SIZE, SAMPLE_RATE
from study import WHISPER_TINY, Study, command
from tables import print_table
from timing import DEVICE, Work, compare_times
from torch import Tensor, nn
from user_model import UserModel, logistic_head, outputs_for

import congater_audio as congater

INFERENCE_ROUNDS = 21
MANY_RECORDERS = 20

# Both are above the few thousand clips that solvers sample. The clips are short, so that the passes are quick.
MEMORY_CLIPS = (5_000, 20_000)
MEMORY_CLIP_SAMPLES = 1_600


@torch.no_grad()
def one_pass(model: nn.Module, waveforms: Tensor) -> None:
    """Run the model over the clips, in batches."""
    for batch in waveforms.split(BATCH_SIZE):
        model(batch.to(DEVICE))


def inference(study: Study) -> None:
    """The time of a `drums` run, of the gates on a user's head, and of twenty adapted recorders."""
    draw = study.draw("drums")
    corpus = draw.corpus
    own = UserModel(draw.backbone)
    own.head = logistic_head(outputs_for(own, corpus.train), corpus.train.labels)
    bare = own.as_classifier(corpus.labels)

    gated = copy.deepcopy(bare)
    congater.wrap_transformer(gated.backbone, ["device"], head="head")
    congater.fit(gated, corpus.manifest, group="source", seed=0, progress=False)
    gated.set_omega(device=1)

    run, _ = draw.trained()
    adapted, _ = draw.trained()
    test = corpus.rows("test")
    for number in range(MANY_RECORDERS):  # only the count of dials matters here, not whose clips they learn
        rows = test.groupby("label").sample(1, random_state=number)
        adapted.adapt(corpus.files(rows), name=f"recorder{number}", labels=rows["label"].tolist())

    batch = torch.stack(corpus.train.waveforms[:BATCH_SIZE])

    def on_the_batch(models: dict[str, nn.Module]) -> dict[str, Work]:
        return {name: partial(one_pass, model.to(DEVICE), batch) for name, model in models.items()}

    works = on_the_batch({"The bare model": bare, "With its gates at ω = 1": gated, "The run of `train`": run})
    compare_times(f"drums: inference on {BATCH_SIZE} clips", works, INFERENCE_ROUNDS)
    works = on_the_batch({"The run of `train`": run, f"With {MANY_RECORDERS} recorders adapted": adapted})
    compare_times(f"drums: inference on {BATCH_SIZE} clips", works, INFERENCE_ROUNDS)


def commands(study: Study) -> None:
    """The time of `train`, `sweep` and `adapt`, in passes."""
    bare = UserModel(WHISPER_TINY).to(DEVICE)
    for name in study.among("drums", "commands"):
        draw = study.draw(name)
        corpus = draw.corpus
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder, "run")
            draw.train(run)  # so that nothing is loaded for the first time below

            works: dict[str, Work] = {
                "A pass": partial(one_pass, bare, torch.stack(corpus.train.waveforms)),
                "`train`": partial(draw.train, run),
            }
            compare_times(f"{name}: {len(corpus.train.waveforms):,} training clips", works, 1, warm_up=False)

            classifier = congater.AudioClassifier.from_pretrained(run)
            works = {
                "A pass": partial(one_pass, bare, torch.stack(corpus.test.waveforms)),
                "`sweep`": partial(command, "sweep", run, corpus.manifest),
                "`adapt`, without labels": partial(classifier.adapt, corpus.files(corpus.test.table), name="new"),
            }
            compare_times(f"{name}: {len(corpus.test.waveforms):,} test clips", works, 1, warm_up=False)


def memory(study: Study) -> None:
    """The peak memory of `train` for two counts of clips, which are noise. It needs Linux."""
    rows = []
    for count in MEMORY_CLIPS:
        # A direct child would inherit this process's peak.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            megabytes = pool.apply(peak_of_training, [count])
        rows.append({"Clips": f"{count:,}", "Peak memory, MB": f"{megabytes:,.0f}"})
    print_table("`train --objective linear` in a new process", rows)


def peak_of_training(count: int) -> float:
    """Train on so many clips, and return this process's peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_noise(Path(folder), count)
        options = ["--domain", "device", "--backbone", WHISPER_TINY, "--objective", "linear", "--workers", "0"]
        command("train", manifest, *options, "--out", Path(folder, "run"))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def write_noise(folder: Path, count: int) -> Path:
    """Write training clips of ten classes and three devices, and return their table's path."""
    rng = np.random.default_rng(0)
    rows = []
    for number in range(count):
        soundfile.write(folder / f"{number}.wav", rng.normal(0, 0.1, MEMORY_CLIP_SAMPLES), SAMPLE_RATE)
        rows.append({"path": f"{number}.wav", "label": f"c{number % 10}", "device": f"d{number % 3}", "split": "train"})
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"
