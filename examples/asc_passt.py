"""The paper's recipe: PaSST with device and location gates on TAU Urban Acoustic Scenes 2022 Mobile.

    python examples/asc_passt.py DATA_DIR --out runs/tau
    torchrun --nproc-per-node 4 examples/asc_passt.py DATA_DIR --out runs/tau

The same command resumes an interrupted run and keeps what is finished. See docs/recipe.md.
"""

import argparse
import io
import json
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.utils.data import DataLoader

import congater_audio as ca

COLUMNS = ["A", "B", "C", "S1", "S2", "S3", "S4", "S5", "S6", "Unseen", "Overall"]
# Accuracy in % by (ω device, ω location): Masoudian et al., EUSIPCO 2023, Table I.
PUBLISHED = {
    (0.0, 0.0): [72.6, 63.5, 67.5, 58.0, 55.6, 58.2, 56.9, 57.3, 50.9, 55.1, 60.1],
    (0.9, 0.0): [72.8, 63.6, 67.5, 59.7, 56.6, 59.2, 57.5, 57.9, 52.7, 56.1, 60.8],
    (1.0, 0.1): [72.8, 63.7, 67.3, 59.4, 56.1, 59.3, 57.7, 58.1, 53.0, 56.3, 60.8],
}
BACKBONES = {"passt": ("audioset", "base"), "passt-random": (None, "base"), "passt-mini": (None, "mini")}
TRAINING_OPTIONS = ("backbone", "epochs", "batch_size", "seconds", "gate_reads", "mixstyle", "responses")
# Both as in the authors' TAU configurations.
TOP_MEL_HERTZ = 15_500
PATCHOUT_ROWS = 6
ADAPTING_CLIPS = 60  # a minute of each new device


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Read the command line. The defaults are the paper's."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, help="the folder that the TAU archives were unpacked into")
    add("--out", type=Path, required=True, help="the folder for runs, figures and the table")
    add("--backbone", default="passt", help=f"{', '.join(BACKBONES)}, or a PaSST checkpoint file (default: passt)")
    add("--epochs", type=int, default=25, help="default: 25")
    add("--runs", type=int, default=3, help="how many seeds to train (default: 3)")
    add("--batch-size", type=int, default=100, help="clips a step, over all processes together (default: 100)")
    add("--seconds", type=float, default=1.0, help="clip length; 10 for the 2020 edition (default: 1)")
    add("--gate-reads", choices=["output", "input"], default="output", help="input is the authors' code's variant")
    add("--mixstyle", action="store_true", help="add Freq-MixStyle")
    add("--responses", metavar="DIR", help="convolve device A's clips with the microphone responses in this folder")
    add("--step", type=float, default=0.1, help="spacing of the ω grid (default: 0.1)")
    add("--probe", choices=["converged", "paper", "none"], default="converged", help="how leakage is measured")
    add("--precision", choices=["bf16", "fp16", "no"], default="bf16" if torch.cuda.is_available() else "no")
    add("--compile", action="store_true", help="train through torch.compile, which pays on a GPU")
    add("--workers", type=int, default=8, help="audio readers for each process (default: 8)")
    add("--log-with", metavar="TRACKER", help="one of accelerate's trackers, such as tensorboard or wandb")
    add("--overwrite", action="store_true", help="delete the runs in --out and start again")
    args = parser.parse_args(argv)
    if min(args.epochs, args.runs, args.batch_size) < 1 or args.workers < 0 or not 0.025 <= args.step <= 1:
        parser.error("--epochs, --runs and --batch-size start at 1, --workers at 0, and --step is from 0.025 to 1")
    return args


class Recipe:
    """Trains and scores one seed at a time. Every process runs all of it, and the main one writes the files."""

    def __init__(self, args: argparse.Namespace, accelerator: Accelerator) -> None:
        if args.batch_size % accelerator.num_processes:
            raise ca.InputError(f"Give a --batch-size that {accelerator.num_processes} processes can share equally.")
        self.args = args
        self.accelerator = accelerator
        self.hardware = {"mixed_precision": args.precision, "accelerator": accelerator}
        self.scoring = {"metric": "accuracy", **self.hardware}  # the paper's metric, however skewed the scenes
        self.settings = {name: getattr(args, name) for name in TRAINING_OPTIONS}
        self.tau = ca.read_tau(args.data)
        self.names = ca.Vocabulary.of(self.tau)
        self.mel = ca.PaSSTMel(fmax=TOP_MEL_HERTZ).to(accelerator.device)
        # Both augmentations have the settings of Morocutti et al. (arXiv 2305.07499).
        self.mixstyle = None
        if args.mixstyle:
            self.mixstyle = ca.FreqMixStyle(p=0.4, alpha=0.4)
        self.responses = None
        if args.responses:
            self.responses = ca.ImpulseResponses(args.responses, self.mel.sample_rate, p=0.6)

    def scores(self, seed: int) -> pd.DataFrame:
        """Return one seed's rows of the table, doing only the work whose results are not there yet."""
        run = self.args.out / f"seed-{seed}"
        folder = run / f"sweep-{self.args.step:g}-{self.args.probe}"
        if (run / "run.json").exists():
            self.claim_folder()
            self.accelerator.print(f"{run} is already trained.")
        else:
            self.train(seed, run)
        if not (folder / "scores.csv").exists():
            self.evaluate(run, folder)
        self.accelerator.print(f"Seed {seed}'s sweep and figures are in {folder}.")
        return pd.read_csv(folder / "scores.csv", index_col=0)

    def loader(self, clips: ca.Manifest, *, training: bool = False) -> DataLoader[dict[str, Tensor]]:
        """Batch the clips. In training they are shuffled, and the processes share each batch."""
        batch_size = self.args.batch_size
        if training:
            batch_size //= self.accelerator.num_processes
        return ca.clip_loader(
            clips,
            self.names,
            self.mel.sample_rate,
            shuffle=training,
            seconds=self.args.seconds,
            batch_size=batch_size,
            workers=self.args.workers,
        )

    def features(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Augment and make the spectrogram once, for all three steps of a batch."""
        waveforms = batch["waveforms"]
        if self.responses is not None:
            is_device_a = batch["device"] == self.names.domains["device"].index("a")
            waveforms = torch.where(is_device_a[:, None], self.responses(waveforms), waveforms)
        mel = self.mel(waveforms)
        if self.mixstyle is not None:
            mel = self.mixstyle(mel)
        return {"mel": mel, "label": batch["label"], "device": batch["device"], "location": batch["location"]}

    def backbone(self, seed: int) -> ca.PaSST:
        """Load PaSST with a new head, and put the paper's gates behind every block."""
        torch.manual_seed(seed)
        weights, size = BACKBONES.get(self.args.backbone, (self.args.backbone, "base"))
        passt = ca.load_passt(weights, len(self.names.labels), size=size, patchout_freq=PATCHOUT_ROWS)
        return ca.wrap_transformer(passt, ["device", "location"], reads=self.args.gate_reads)

    def train(self, seed: int, run: Path) -> None:
        """Train one seed with the paper's three steps, and store it in the folder `run`."""
        passt = self.backbone(seed)
        self.claim_folder()
        tracking = ca.make_accelerator(log_with=self.args.log_with, project_dir=run / "logs")
        tracking.init_trackers("asc_passt", self.settings | {"seed": seed})
        # The optimisers, the schedule and the three adversaries of joint mode are the paper's.
        history = ca.fit(
            passt,
            self.loader(self.tau.select("train"), training=True),
            mode="joint",
            epochs=self.args.epochs,
            transform=self.features,
            checkpoint=run / "checkpoint",
            seed=seed,
            mixed_precision=self.args.precision,
            compile=self.args.compile,
            accelerator=tracking,
        )
        for tracker in tracking.trackers:
            tracker.finish()
        metadata = self.settings | {"seed": seed, "history": history}
        model = ca.AudioClassifier(
            self.mel, passt, self.names.labels, window_seconds=self.args.seconds, metadata=metadata
        )
        self.on_main(model.save_pretrained, run)
        self.on_main(shutil.rmtree, run / "checkpoint")

    def evaluate(self, run: Path, folder: Path) -> None:
        """Write the sweep, its figures, each device's own ω and, last of all, this seed's rows of the table."""
        model = ca.AudioClassifier.from_pretrained(run)
        test = self.tau.select("test")
        rows = self.rows_at_fixed_omega(model, test, folder)
        rows["device-specific ω"] = self.row_at_tuned_omega(model, test, folder)
        rows |= self.rows_of_our_dials(model, test)
        scores = 100 * pd.DataFrame(rows).T.reindex(columns=COLUMNS)
        self.on_main(write_whole, folder / "scores.csv", scores.to_csv())

    def omegas(self) -> set[float]:
        """Return the grid of ω, which always has the published settings."""
        steps = np.arange(0, 1, self.args.step).round(6).tolist()
        published = [omega for setting in PUBLISHED for omega in setting]
        return {*steps, *published}

    def rows_at_fixed_omega(self, model: ca.AudioClassifier, test: ca.Manifest, folder: Path) -> dict[str, pd.Series]:
        """Sweep both dials, save the sweep, and return the accuracies at the published settings."""
        result = ca.sweep(
            model,
            self.loader(test),
            self.loader(self.tau.select("train")),
            grid=True,
            omegas=self.omegas(),
            names=self.names.domains,
            probe=None if self.args.probe == "none" else self.args.probe,
            probe_within=False,  # as in the paper, probes learn on the training clips
            **self.scoring,
        )
        self.on_main(result.save, folder)
        grid = result.table.set_index(["omega[device]", "omega[location]"]).rename(columns=column_names(test))
        return {row_name(*setting): grid.loc[[setting]].iloc[0] for setting in PUBLISHED}

    def row_at_tuned_omega(self, model: ca.AudioClassifier, test: ca.Manifest, folder: Path) -> pd.Series:
        """Score each clip at the ω that was chosen on the other recording places of its device."""
        tunings = {}
        for device in sorted(test.table["device"].unique()):
            clips = self.loader(test.select(where={"device": device}))
            tunings[device] = ca.tune_omega(model, clips, apply=False, omegas=self.omegas(), **self.scoring)
        text = json.dumps({device: vars(tuning) for device, tuning in tunings.items()}, indent=2)
        self.on_main(write_whole, folder / "tuning.json", text)

        accuracies = {device: tuning.score_after for device, tuning in tunings.items()}
        by_clip = test.table["device"].map(accuracies)
        row = {device.upper(): accuracy for device, accuracy in accuracies.items()}
        return pd.Series(row | {"Unseen": by_clip[self.is_unseen(test)].mean(), "Overall": by_clip.mean()})

    def rows_of_our_dials(self, model: ca.AudioClassifier, test: ca.Manifest) -> dict[str, pd.Series]:
        """These are not in the paper. The model at ω = 0 gets our dial for unknown recorders, with its depth gate.

        Then each unseen device gets an adapted dial from some of its clips, without their labels.
        """
        ca.wrap_transformer(ca.unwrap(model.backbone), ["device"], blocks=[-1])
        train = self.tau.select("train")
        as_one_recorder = replace(train, table=train.table.assign(device=""))
        augment = {"device": ca.Recolouring(model.sample_rate)}
        ca.fit(model, self.loader(as_one_recorder), augment=augment, seed=0, **self.hardware)
        rows = {"ours, blind": self.row_with_all_dials_on(model, test)}

        for device, clips in test.table[self.is_unseen(test)].groupby("device"):
            some_clips = replace(test, table=clips.sample(min(ADAPTING_CLIPS, len(clips)), random_state=0))
            ca.adapt(model, self.loader(some_clips), name=device, target=None, accelerator=self.accelerator)
        rows["ours, adapted"] = self.row_with_all_dials_on(model, test)
        return rows

    def row_with_all_dials_on(self, model: ca.AudioClassifier, test: ca.Manifest) -> pd.Series:
        """Score the model with `device` at 1. A sweep leaves adapted dials where they are, which is at 1."""
        train = self.loader(self.tau.select("train"))
        options = {"omegas": [1], "probe": None, "names": self.names.domains, **self.scoring}
        result = ca.sweep(model, self.loader(test), train, **options)
        return result.table.iloc[-1].rename(column_names(test))

    def is_unseen(self, test: ca.Manifest) -> pd.Series:
        """Say for each clip whether training lacks its device."""
        return ~test.table["device"].isin(self.tau.select("train").table["device"])

    def claim_folder(self) -> None:
        """Refuse to mix runs of different settings in one folder."""
        path = self.args.out / "settings.json"
        stored = json.loads(path.read_bytes()) if path.exists() else self.settings
        changes = [f"{name} was {stored[name]}" for name in self.settings if stored[name] != self.settings[name]]
        if changes:
            raise ca.InputError(
                f"{self.args.out} holds runs with other settings ({', '.join(changes)}). "
                "Repeat those, name another --out, or pass --overwrite."
            )
        self.on_main(write_whole, path, json.dumps(self.settings, indent=2))

    def on_main(self, action: Callable[..., object], *arguments: Any) -> None:
        """Change files in one process, while no other is looking at them."""
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            action(*arguments)
        self.accelerator.wait_for_everyone()


def row_name(device: float, location: float) -> str:
    """Name the table's row for a setting of ω."""
    return f"ω device {device:g}, location {location:g}"


def column_names(test: ca.Manifest) -> dict[str, str]:
    """Map a sweep's columns to those of the paper's table."""
    names = {f"accuracy[device={device}]": device.upper() for device in test.table["device"].unique()}
    return names | {"accuracy[device unseen]": "Unseen", "accuracy": "Overall"}


def write_whole(path: Path, text: str) -> None:
    """Write a file so that an interruption cannot leave half of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def delete_runs(out: Path) -> None:
    """Delete what this script has written into `out`, and nothing else."""
    for run in out.glob("seed-*"):
        if run.name.removeprefix("seed-").isdigit():
            shutil.rmtree(run)
    for name in ("table.csv", "settings.json"):
        (out / name).unlink(missing_ok=True)


def summarise(runs: list[pd.DataFrame]) -> pd.DataFrame:
    """Return, for each setting of ω, the runs' mean and standard deviation above the published figures."""
    by_setting = pd.concat(runs).groupby(level=0, sort=False)
    published = pd.DataFrame({row_name(*omega): row for omega, row in PUBLISHED.items()}, index=COLUMNS).T
    table = pd.concat({"mean": by_setting.mean(), "deviation": by_setting.std(), "published": published})
    in_order = table.swaplevel().loc[runs[0].index]
    return in_order.dropna(how="all").rename_axis(["setting", "figure"])


def main(argv: Sequence[str] | None = None) -> None:
    """Train and score every seed, and print the table."""
    args = parse_arguments(argv)
    recipe = Recipe(args, ca.make_accelerator())
    if args.overwrite:
        recipe.backbone(seed=0)  # weights that cannot be loaded must not cost the old runs
        recipe.on_main(delete_runs, args.out)
    table = summarise([recipe.scores(seed) for seed in range(args.runs)])
    recipe.on_main(write_whole, args.out / "table.csv", table.to_csv(float_format="%.2f"))
    recipe.accelerator.print(f"\nAccuracy in %, runs: {args.runs}\n{table.to_string(float_format='{:.1f}'.format)}")
    recipe.accelerator.end_training()


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every console has an ω
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except ca.CongaterError as error:
        sys.exit(f"Error: {error}")
