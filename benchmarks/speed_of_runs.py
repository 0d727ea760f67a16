"""The parts of speed.py that time what users run: the commands, and the models that they give."""

import copy
import io
import multiprocessing
import platform
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import DEVICE, ON_GPU, Work, compare
from torch import Tensor, nn

import congater_audio as congater
from congater_audio.cli.app import app
from congater_audio.data.dataset import collate_clips
from congater_audio.data.synthetic import write_demo_corpus
from congater_audio.hooks.discovery import discover_blocks
from congater_audio.methods.block_gates import RobustMethod
from congater_audio.workflows.corpus import loader_for

WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"
LABELS = list("abcdefghij")


def command(*words: object) -> None:
    """In this process, so that Python's imports do not count."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
        app([str(word) for word in words], standalone_mode=False)


def commands(corpus: Path, rounds: int) -> None:
    table, bare = corpus / "manifest.csv", classifier(WHISPER)
    manifest = congater.read_manifest(table, ["speaker"])
    loaders = {split: manifest.select(split) for split in ("train", "test")}
    batches = {
        split: list(loader_for(bare, clips, congater.Vocabulary.of(manifest), seconds=1))
        for split, clips in loaders.items()
    }

    @torch.no_grad()
    def plain_pass(split: str) -> None:
        for batch in batches[split]:
            bare(batch["waveforms"].to(DEVICE), batch["lengths"])

    with tempfile.TemporaryDirectory() as folder:
        train = partial(command, "train", table, "--domain", "speaker", "--backbone", WHISPER, "--overwrite", "--out")
        train(f"{folder}/linear", "--objective", "linear")  # warms up
        rows: dict[str, Work] = {
            "A pass over the decoded train clips": partial(plain_pass, "train"),
            "train": partial(train, f"{folder}/run"),
            "train --objective linear": partial(train, f"{folder}/linear", "--objective", "linear"),
        }
        compare("Training whisper-tiny", rows, len(loaders["train"]), rounds, warm_up=0)
        rows = {
            "A pass over the decoded test clips": partial(plain_pass, "test"),
            "sweep": partial(command, "sweep", f"{folder}/run", table),
            "sweep --probe linear": partial(command, "sweep", f"{folder}/run", table, "--probe", "linear"),
        }
        compare("Sweeping that run", rows, len(loaders["test"]), rounds, warm_up=0)


def classifier(name: str) -> Any:
    if name == "passt":  # with random weights
        parts = congater.PaSSTMel(), congater.load_passt(None, len(LABELS)).eval()
    else:
        backbone = congater.load_backbone(name, LABELS)
        parts = backbone.frontend, backbone.model.eval()
    return congater.AudioClassifier(*parts, LABELS).to(DEVICE)


def batches_of(clips: list[Tensor], size: int) -> list[dict[str, Tensor]]:
    items = [
        {"waveforms": clip, "lengths": len(clip), "label": number % len(LABELS), "speaker": number % 3}
        for number, clip in enumerate(clips)
    ]
    tensors = [{key: torch.as_tensor(value) for key, value in item.items()} for item in items]
    return [collate_clips(tensors[start : start + size]) for start in range(0, len(tensors), size)]


def fitted(bare: Any, batches: list[dict[str, Tensor]], **options: Any) -> Any:
    """With the gates that `train` gives, at ω = 1, on a copy that shares the blocks' weights."""
    twin = copy.deepcopy(bare, {id(weight): weight for weight in bare.parameters()})
    depth = len(discover_blocks(twin.backbone))
    congater.wrap_transformer(twin.backbone, ["speaker"], blocks=range(-RobustMethod().blocks_to_gate(depth), 0))
    congater.fit(twin, batches, progress=False, **options)
    twin.set_omega(speaker=1)
    return twin


def default_dial(rounds: int) -> None:
    for name, clips in {"passt": 100 if ON_GPU else 2, WHISPER: 100 if ON_GPU else 16}.items():
        bare = classifier(name)
        bare.backbone.head = nn.Linear(bare.backbone.head[1].in_features, len(LABELS)).to(DEVICE)  # so that it merges
        batches = batches_of(list(0.1 * torch.randn(6, bare.sample_rate)), 6)
        models = {"Bare": bare, "Default gates at ω = 1": fitted(bare, batches, epochs=1)}
        models["Linear gate at ω = 1"] = fitted(bare, batches, objective="linear")
        models["Linear gate, merged"] = congater.merge(fitted(bare, batches, objective="linear"))
        waveforms = 0.1 * torch.randn(clips, bare.sample_rate, device=DEVICE)
        with torch.inference_mode():
            rows: dict[str, Work] = {row: partial(model, waveforms) for row, model in models.items()}
            compare(f"{name}, from waveforms", rows, clips, 15 * rounds, repeats=5 if ON_GPU else 1)


def lengths(rounds: int) -> None:
    for name in (WHISPER, "passt-mini", WAV2VEC2):
        bare, count = classifier(name), 40 if name == WAV2VEC2 else 200
        sizes = (torch.linspace(0.5, 1.5, count)[torch.randperm(count)] * bare.sample_rate).long().tolist()
        corpora = {"One length": [bare.sample_rate] * count, "As many lengths as clips": sizes}
        clips = {row: [0.1 * torch.randn(size) for size in sizes] for row, sizes in corpora.items()}
        rows: dict[str, Work] = {
            row: partial(bare.predict, own, sample_rate=bare.sample_rate) for row, own in clips.items()
        }
        compare(f"{name}: predict, 1 s against 0.5 to 1.5 s", rows, count, rounds)
        if name != WAV2VEC2:
            rows = {row: partial(fitted, bare, batches_of(own, 32), epochs=4) for row, own in clips.items()}
            compare(f"{name}: four epochs of the default gates", rows, count, rounds, warm_up=0)


def start(rounds: int) -> None:
    def run(*words: str) -> Work:
        return partial(subprocess.run, [sys.executable, *words], capture_output=True)

    rows = {"import torch": run("-c", "import torch")}
    rows |= {flag: run("-m", "congater_audio", *flag.split()) for flag in ("--help", "--version", "train --domian x")}
    compare("Starting a new process", rows, 1, 2 * rounds)


def fit_linear(path: Path) -> tuple[int, float, float]:
    """Clips, seconds and this process's peak memory in MB."""
    manifest = congater.read_manifest(path, ["device"])
    vocabulary = congater.Vocabulary.of(manifest)
    model = congater.wrap_transformer(congater.load_passt(None, len(vocabulary.labels), size="mini"), ["device"])
    gated = congater.AudioClassifier(congater.PaSSTMel(), model, vocabulary.labels)
    loader = congater.clip_loader(manifest, vocabulary, gated.sample_rate, seconds=1, batch_size=32)
    fit, began = congater.fit, time.perf_counter()
    fit(gated, loader, objective="linear", progress=False)
    unit = 1e6 if platform.system() == "Darwin" else 1e3
    return len(manifest), time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def memory() -> None:
    print("\nFitting the linear gate from files, passt-mini, each in a new process\n")
    print("| Clips | Seconds | Peak memory, MB |\n| --- | --- | --- |")
    for clips in (4000, 40_000):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("forkserver").Pool(1) as pool:
            count, seconds, peak = pool.apply(fit_linear, [write_demo_corpus(folder, clips=clips)])
        print(f"| {count} | {seconds:.1f} | {peak:.0f} |", flush=True)
