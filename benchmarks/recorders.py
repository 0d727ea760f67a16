"""Accuracy on microphones that training never had: the dials, beside what a user could do instead.

    python benchmarks/recorders.py CORPUS... --backbone NAME --out FOLDER [--methods ...]

Each CORPUS is the folder of one seed of `drums-one-pair`, `drums`, `one-mic` or `sounds`, from corpora.py.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from harness import Corpus, kept, mean_and_range, passes, print_table
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torch import Tensor

import congater_audio as congater
from congater_audio.measures.intervals import bootstrap_interval
from congater_audio.measures.leakage import leakage, share_removed
from congater_audio.methods.adaptation.recordings import adapt_to_files
from congater_audio.methods.adaptation.reference import Reference
from congater_audio.methods.fitting import make_method
from congater_audio.runtime.clips import prepare
from congater_audio.runtime.collected import Collected, Setting
from congater_audio.runtime.hardware import Hardware
from congater_audio.solvers.equalizing import equalizer
from congater_audio.solvers.scatter import isotropic, scatter
from congater_audio.tasks.choice import TaskOptions
from congater_audio.workflows.columns import Columns
from congater_audio.workflows.corpus import loader_for
from congater_audio.workflows.options import TrainOptions
from congater_audio.wrapper.controls import controller_of

TRAININGS: dict[str, dict[str, Any]] = {
    "default": {},
    "blind": {"one_recorder": True, "method": make_method(objective="blind")},
    "joint": {"method": make_method(mode="joint", epochs=8)},
}
BLIND = ["default", "lda-head", "augmented-head", "augmented-lda-head"]
UNLABELLED = ["adapted", "mean", "coral", "band-means"]
LABELLED = ["adapted-labelled", "labelled-head", "labelled-augmented-lda-head"]
OFFERED, COPIED_CLIPS = 60, 2048


class Trial:
    """Each method gives 1 or 0 for every clip that it classified, right or wrong, and NaN for the others."""

    def __init__(self, corpus: Corpus, split: str, every: int) -> None:
        self.corpus, self.split, table = corpus, split, corpus.manifest.select(split).table
        self.table = table[table.groupby("device").cumcount() % every == 0].reset_index(drop=True)
        self.table["seen"] = self.table["device"].isin(corpus.manifest.select("train").table["device"])
        self.labels = torch.tensor(self.table["label"].map(corpus.vocabulary.labels.index).to_numpy())

    def collect(self, classifier: Any, rows: pd.DataFrame, settings: list[Any]) -> tuple[Any, Collected]:
        loader = loader_for(classifier, congater.Manifest(rows), self.corpus.vocabulary, workers=0)
        runner, _, clips = prepare(classifier, loader, (), TaskOptions("label"), Hardware())
        return runner, clips.collect(runner, settings, ["embedding", "spectrum"], None)

    @cached_property
    def plain(self) -> congater.AudioClassifier:
        return self.corpus.without_gates()

    @cached_property
    def data(self) -> dict[str, Any]:
        """Without gates: the training clips with as many copies as a blind dial gets, and the scored clips."""

        def training() -> dict[str, Any]:
            rows = self.corpus.manifest.select("train").table
            copies = [Setting({}, congater.Recolouring(self.plain.sample_rate))] * -(-COPIED_CLIPS // len(rows))
            runner, own = self.collect(self.plain, rows, [{}, *copies])
            reference = Reference.of(runner, own).stored()
            found = {"train": torch.stack(own.embeddings), "labels": own.columns["label"], "axis": own.frequency_axis}
            return found | {"train bands": own.taps["spectrum"][0].mean(0), "reference": reference}

        def scored() -> dict[str, Any]:
            new = self.collect(self.plain, self.table, [{}])[1]
            return {"new": new.embeddings[0], "bands": new.taps["spectrum"][0]}

        out = self.corpus.out
        return kept(out / "training.pt", training) | kept(out / f"{self.split}-{len(self.table)}.pt", scored)

    @cached_property
    def gated(self) -> congater.AudioClassifier:
        classifier = self.corpus.with_gates("default")
        classifier.training_spectra = self.data["reference"]
        return classifier

    def guesses(self, classifier: Any, rows: pd.DataFrame, **omega: float) -> Tensor:
        return self.collect(classifier, rows, [omega])[1].logits[0].argmax(1)

    @torch.no_grad()
    def by_head(self, x: Tensor) -> Tensor:
        controller = controller_of(self.plain)
        return controller.model.get_submodule(controller.head_path)(x.float()).argmax(1)

    def retrained(self, method: str, scored: pd.DataFrame, offered: pd.DataFrame | None = None) -> Tensor:
        """A new head. Labelled clips of the new microphone weigh a fifth of all."""
        train = self.data["train"] if "augmented" in method else self.data["train"][:1]
        x, y, new = train.flatten(0, 1), self.data["labels"].repeat(len(train)), self.data["new"]
        if offered is not None:
            rows = offered.index.tolist() * max(1, len(x) // 4 // len(offered))
            x, y = torch.cat([x, new[rows]]), torch.cat([y, self.labels[rows]])
        x, new = ((one - x.mean(0)) / x.std(0) for one in (x, new[scored.index]))
        lda = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1)
        head = lda if "lda" in method else LogisticRegression(max_iter=1000)
        return torch.tensor(head.fit(x.numpy(), y.numpy()).predict(new.numpy()))

    def for_microphone(self, method: str, offered: pd.DataFrame, scored: pd.DataFrame) -> Tensor:
        own, (new, x) = self.data["train"][0].double(), (self.data["new"][r.index].double() for r in (offered, scored))
        if method.startswith("adapted"):
            labels = offered["label"].tolist() if method in LABELLED else None
            with warnings.catch_warnings(action="ignore"):
                adapt_to_files(self.gated, offered["path"].tolist(), "new", labels=labels)
            return self.guesses(self.gated, scored, device=1.0, new=1.0)
        if method == "band-means":
            curve = self.data["train bands"] - self.data["bands"][offered.index].mean(0)
            controller_of(self.plain).add_gate("new", equalizer(curve, self.data["axis"]), "input")
            return self.guesses(self.plain, scored, new=1.0)
        if method in LABELLED:
            return self.retrained(method, scored, offered)
        x = x - new.mean(0)
        return self.by_head(own.mean(0) + (x if method == "mean" else x @ _root(new, -0.5) @ _root(own, 0.5)))

    def measure(self, method: str) -> Tensor:
        parts: list[tuple[pd.DataFrame, Tensor]] = []
        if method == "none":
            parts = [(self.table, self.by_head(self.data["new"]))]
        elif method.removesuffix("-at-0") in TRAININGS:
            name, omega = method.removesuffix("-at-0"), float(method in TRAININGS)
            gated = self.corpus.with_gates(name, **TRAININGS[name])
            parts = [(self.table, self.guesses(gated, self.table, device=omega))]
        elif method in BLIND:
            parts = [(self.table, self.retrained(method, self.table))]
        else:
            for draw, (_, own) in enumerate(self.table[~self.table["seen"]].groupby("device")):
                shuffled = own.sample(frac=1, random_state=draw)
                offered = shuffled.drop_duplicates("label") if method in LABELLED else shuffled[:OFFERED]
                scored = own[~own["group"].isin(offered["group"])] if method in LABELLED else own
                parts.append((scored, self.for_microphone(method, offered, scored)))
        right = torch.full((len(self.table),), torch.nan)
        for rows, guesses in parts:
            right[rows.index] = (guesses == self.labels[rows.index]).float()
        return right

    def removed(self, name: str) -> Tensor:
        """The share of the training's microphones' leakage at ω = 0.5 and 1, by probes that learn on `valid`."""
        manifest, gated = self.corpus.manifest, self.corpus.with_gates(name, **TRAININGS[name])
        known = manifest.table[manifest.table["device"].isin(manifest.select("train").table["device"])]
        parts = (congater.Manifest(known[known["split"] == split], manifest.domains) for split in ("valid", "test"))
        valid, test = (
            passes(gated, one, self.corpus.vocabulary, [{"device": w} for w in (0, 0.5, 1)]) for one in parts
        )
        start, *later = (
            leakage(scored, test.columns["device"], learn=(learnt, valid.columns["device"]))
            for learnt, scored in zip(valid.embeddings, test.embeddings, strict=True)
        )
        return torch.tensor([share_removed(start.value, one.value, start.chance) for one in later])


def _root(x: Tensor, power: float) -> Tensor:
    """Of the covariance, with the identity that CORAL adds scaled to it."""
    covariance = scatter(x - x.mean(0))
    values, vectors = torch.linalg.eigh(covariance + isotropic(covariance))
    return vectors * values**power @ vectors.T


def figures(trials: list[Trial], rights: list[Tensor], plain: list[Tensor]) -> dict[str, str]:
    """Over all corpora. They share their sources, which the intervals resample."""
    table = pd.concat(trial.table.assign(corpus=number) for number, trial in enumerate(trials))
    table = table.assign(right=100 * torch.cat(rights).numpy(), before=100 * torch.cat(plain).numpy()).dropna()
    table["gain"] = table["right"] - table["before"]
    seen, unseen = table[table["seen"]], table[~table["seen"]]
    gain, sources = torch.tensor(unseen["gain"].to_numpy()), torch.tensor(pd.factorize(unseen["group"])[0])
    low, high = bootstrap_interval(lambda rows: gain[rows].mean().item(), sources, 0)

    def by_draw(rows: pd.DataFrame) -> str:
        return ", ".join(f"{value:+.1f}" for value in rows.groupby("corpus")["gain"].mean())

    return {
        "Unseen, %": f"{unseen['right'].mean():.1f}",
        "Gain": f"{gain.mean():+.1f} ({low:+.1f} to {high:+.1f})",
        "By draw": by_draw(unseen),
        "Least of any microphone": f"{unseen.groupby(['corpus', 'device'])['gain'].mean().min():+.1f}",
        "Seen, %": f"{seen['right'].mean():.1f}" if len(seen) else "",
        "Gain on seen, by draw": by_draw(seen),
    }


def main() -> None:
    usual = [*BLIND, *UNLABELLED, *LABELLED]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--out", type=Path, required=True, help="a folder for this backbone's runs and results")
    parser.add_argument("--methods", nargs="*", choices=[*usual, "blind", "joint", "joint-at-0"], default=usual)
    parser.add_argument(
        "--leakage", nargs="+", choices=TRAININGS, default=[], help="needs several microphones in train"
    )
    parser.add_argument("--split", default="test")
    parser.add_argument("--every", type=int, default=1, help="2 uses every second clip; ESC-10's overlap by half")
    args = parser.parse_args()
    options = TrainOptions(domains=("device",), backbone=args.backbone, columns=Columns(group="source"))
    trials = [Trial(Corpus(folder, args.out, options), args.split, args.every) for folder in args.corpora]

    def of_each(measure: Callable[[Trial, str], Tensor], name: str) -> list[Tensor]:
        file = f"{measure.__name__}-{name}-{args.split}-{args.every}.pt"
        return [kept(trial.corpus.out / file, partial(measure, trial, name)) for trial in trials]

    results = {method: of_each(Trial.measure, method) for method in ["none", *args.methods]}
    rows = {method: figures(trials, rights, results["none"]) for method, rights in results.items()}
    print_table(f"{args.backbone}, {len(trials)} corpora; gains in points, with 95% intervals", rows)
    for name in args.leakage:
        half, full = (mean_and_range(one) for one in torch.stack(of_each(Trial.removed, name)).T.tolist())
        print(f"\n{name} removes {half}% of the device's leakage at ω = 0.5, and {full}% at 1")


if __name__ == "__main__":
    main()
