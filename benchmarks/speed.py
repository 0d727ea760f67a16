"""What gates cost, beside the bare model and the method as published.

    python benchmarks/speed.py [PART...] [--corpus FOLDER]

The parts `inference`, `training`, `sweep` and `recipe` run full-size PaSST on one-second clips. `default-dial`,
`lengths`, `start` and `memory` measure what users run, and so does `commands`, on the corpus of that name.
The rows of a table take turns within each round, so that a slow spell of the machine meets them all.
On a GPU everything runs in bfloat16 autocast, eager and compiled. The part `recipe` needs one.
"""

import argparse
import copy
import gc
import itertools
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
import speed_of_runs
import torch
from published import WIDTH, Published, authors_passt
from timing import DEVICE, ON_GPU, Work, compare, hardware, seconds_of
from torch import Tensor, nn

import congater_audio as congater
from congater_audio.defaults import OMEGAS
from congater_audio.evaluation.settings import grid_of
from congater_audio.methods.paper import PaperMethod, PaperObjective
from congater_audio.runtime.clips import prepare
from congater_audio.runtime.hardware import Hardware
from congater_audio.tasks.choice import TaskOptions
from congater_audio.training.freezing import let_learn
from congater_audio.training.loop import Objective, Step
from congater_audio.training.updates import parameters_of

CLASSES, VALUES = 10, {"device": 6, "location": 10}
DOMAINS, LAST_FOUR = list(VALUES), range(-4, 0)
TAU_CLIPS = 139_620


def random_batch(clips: int) -> dict[str, Tensor]:
    codes = {name: torch.arange(clips) % count for name, count in {"label": CLASSES, **VALUES}.items()}
    return {name: value.to(DEVICE) for name, value in {"mel": torch.randn(clips, 1, 128, 100), **codes}.items()}


def passt(patchout: int = 0) -> Any:
    return congater.load_passt(None, CLASSES, patchout_freq=patchout).to(DEVICE)


def with_gates(model: nn.Module, **options: Any) -> Any:
    """Gates as `fit` leaves them, on a copy that shares the model's weights and so its place in the caches."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    congater.wrap_transformer(twin, DOMAINS, normalize=True, **options)
    for weight in congater.gate_parameters(twin):
        nn.init.normal_(weight, std=0.02)
    return twin


def half_precision() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU)


def inference(clips: int, rounds: int) -> None:
    bare, published = passt(), Published(CLASSES, VALUES).to(DEVICE).eval()
    models = {"Bare PaSST": bare, "ω = 0": with_gates(bare)}
    for name, rank in {"One full-rank gate on": None, "One rank-64 gate on": 64}.items():
        models[name] = with_gates(bare, rank=rank)
        models[name].set_omega(device=0.9)
    if ON_GPU:
        models |= {f"{name}, compiled": torch.compile(model, fullgraph=True) for name, model in models.items()}
    published.omega["device"] = 0.9
    models |= {"hear21passt, no gates": authors_passt(CLASSES).to(DEVICE), "As published, one gate on": published}
    mel = random_batch(clips)["mel"]
    with torch.inference_mode(), half_precision():
        rows: dict[str, Work] = {name: partial(model, mel) for name, model in models.items()}
        compare("Inference", rows, clips, (5 if ON_GPU else 15) * rounds, repeats=5 if ON_GPU else 1)
        if ON_GPU:
            print("\nKernels of one compiled gate:", *gate_kernels(clips), sep="\n- ")


def gate_kernels(clips: int) -> list[str]:
    layer = congater.ConGaterLayer(WIDTH, DOMAINS, normalize=True).to(DEVICE)
    x, omega = torch.randn(clips, 110, WIDTH, device=DEVICE), {"device": torch.tensor(0.9)}
    gate = partial(torch.compile(layer.run_gates, fullgraph=True), x, omega, source=x)
    gate()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_of(gate, 1)
    return [event.name[:90] for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def prepared(model: nn.Module, batch: dict[str, Tensor]) -> Any:
    return prepare(model, [batch], DOMAINS, TaskOptions("label"), Hardware(mixed_precision="bf16" if ON_GPU else "no"))


def stepper(model: nn.Module, objective: Objective, batch: dict[str, Tensor]) -> Work:
    """Each call is one step of `fit`, without its loader."""
    model.train(objective.changes_backbone)
    let_learn(model.parameters(), set(parameters_of(*objective.optimizers)))
    objective.start([batch])
    steps = (Step(0, step, step, 1000) for step in itertools.count())
    return lambda: objective.step(batch, next(steps))


def training(clips: int, rounds: int, patchout: int) -> None:
    batch = random_batch(clips)
    rows: dict[str, Work] = {
        "As published": partial(Published(CLASSES, VALUES, patchout).to(DEVICE).three_steps, batch)
    }
    for name in ("Three steps", "Three steps, compiled") if ON_GPU else ("Three steps",):
        model = congater.wrap_transformer(passt(patchout), DOMAINS)
        rows[name] = stepper(model, PaperObjective(*prepared(model, batch), PaperMethod(mode="joint")), batch)
        if name.endswith("compiled"):
            model.compile()
    title = f"Training, two domains, patchout of {patchout} rows in the three steps"
    compare(
        title, rows, clips, 3 * rounds if ON_GPU else rounds, repeats=6 if ON_GPU else 1, warm_up=3 if ON_GPU else 1
    )


def sweep(clips: int, rounds: int) -> None:
    model, batch = with_gates(passt(), blocks=LAST_FOUR), random_batch(clips)
    settings, (runner, *_) = grid_of({}, DOMAINS, OMEGAS), prepared(model, batch)

    def plain() -> None:
        for omega in settings:
            with torch.no_grad(), half_precision(), model.use_omega(omega):
                model(batch["mel"])

    rows = {
        "121 plain passes": plain,
        "The sweep's passes": partial(runner.collect, [batch], settings),
    }
    compare("An 11 × 11 sweep, gates in the last four blocks", rows, clips, rounds, warm_up=int(ON_GPU))


def recipe(clips: int, steps: int) -> None:
    """The TAU recipe's training through `fit`, from generated files in TAU's format."""
    print("\nThe recipe's training from files\n")
    print("| Model | Clips a second | Peak GPU memory, GB | 25 epochs of TAU, hours |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        rows = ["path,label,split,device,location"]
        for number in range(clips * steps):
            if number < 1000:
                soundfile.write(Path(folder, f"{number}.wav"), torch.randn(44_100).numpy() / 10, 44_100, "PCM_24")
            rows.append(f"{number % 1000}.wav,{number % CLASSES},train,{number % 6},{number // 7 % 10}")
        Path(folder, "manifest.csv").write_text("\n".join(rows))
        manifest = congater.read_manifest(Path(folder, "manifest.csv"), DOMAINS)
        options: dict[str, Any] = {"seconds": 1, "batch_size": clips, "shuffle": True, "workers": 8}
        loader = congater.clip_loader(manifest, congater.Vocabulary.of(manifest), 32_000, **options)
        for compiled in (False, True):
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            speed, peak = clips / seconds_a_batch(loader, compiled), torch.cuda.max_memory_allocated() / 1e9
            name, hours = "compiled" if compiled else "eager", PaperMethod.epochs * TAU_CLIPS / speed / 3600
            print(f"| {name} | {speed:.0f} | {peak:.1f} | {hours:.2f} |", flush=True)


def seconds_a_batch(loader: Any, compiled: bool) -> float:
    mel, starts = congater.PaSSTMel(15_500).to(DEVICE), []

    def to_mel(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        starts.append(time.perf_counter())
        return {"mel": mel(batch["waveforms"])} | {name: batch[name] for name in ("label", *DOMAINS)}

    model = congater.wrap_transformer(passt(patchout=6), DOMAINS)
    options: dict[str, Any] = {"mixed_precision": "bf16", "compile": compiled, "progress": False}
    congater.fit(model, loader, mode="joint", epochs=1, transform=to_mel, **options)
    steady = starts[10:]
    return (steady[-1] - steady[0]) / (len(steady) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="by default all")
    parser.add_argument("--corpus", type=Path, help="the folder of `commands`, from corpora.py")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch", type=int, help="clips in a training batch; 100 on a GPU and 16 on a CPU")
    parser.add_argument("--patchout", type=int, default=6 if ON_GPU else 0, help="rows dropped in the three steps")
    args = parser.parse_args()
    parts: dict[str, Work] = {
        "inference": partial(inference, 100 if ON_GPU else 2, args.rounds),
        "training": partial(training, args.batch or (100 if ON_GPU else 16), args.rounds, args.patchout),
        "sweep": partial(sweep, 100 if ON_GPU else 2, args.rounds),
        "default-dial": partial(speed_of_runs.default_dial, args.rounds),
        "lengths": partial(speed_of_runs.lengths, args.rounds),
        "start": partial(speed_of_runs.start, args.rounds),
        "memory": speed_of_runs.memory,
    }
    if args.corpus:
        parts["commands"] = partial(speed_of_runs.commands, args.corpus, args.rounds)
    if ON_GPU:
        parts["recipe"] = partial(recipe, 100, 70)
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)}; choose among {', '.join(parts)}")
    torch.manual_seed(0)
    print(f"{hardware()}; torch {torch.__version__}")
    for name in args.parts or parts:
        parts[name]()
        gc.collect()  # a wrapped model is a reference cycle
        torch.compiler.reset()


if __name__ == "__main__":
    main()
