"""Accuracy on microphones that training never heard: without gates, blind, adapted, and retrained.

    python benchmarks/recorders.py CORPUS... --backbone NAME --out FOLDER [--methods ...]

Each CORPUS is the folder of one seed of `one-mic` or `sounds`, from corpora.py.
"""

import argparse
import warnings
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from harness import Corpus, kept, passes, print_table
from torch import Tensor

import congater_audio as congater
from congater_audio.measures.intervals import bootstrap_interval
from congater_audio.methods.adaptation.recordings import reference_of
from congater_audio.workflows.columns import Columns
from congater_audio.workflows.options import TrainOptions
from congater_audio.workflows.stages import train_task

ADAPTED = ["adapted-10", "adapted-60", "adapted-300", "adapted-other-sources", "adapted-two-classes"]
METHODS = ["none", "paper", "default", "blind", *ADAPTED, "augmented"]
AUGMENTED_COPIES = 2


class Trial:
    """Each method gives, for every clip of the split, whether it was classified right, and how often it warned."""

    def __init__(self, corpus: Corpus, split: str, every: int) -> None:
        self.corpus, self.clips = corpus, corpus.manifest.select(split)
        self.table = self.clips.table[self.clips.table.groupby("device").cumcount() % every == 0]

    def right(self, classifier: Any, omega: dict[str, float], rows: pd.DataFrame | None = None) -> pd.Series:
        rows = self.table if rows is None else rows
        clips = congater.Manifest(rows, self.clips.domains)
        found = passes(classifier, clips, self.corpus.vocabulary, [omega])
        return pd.Series((found.logits[0].argmax(1) == found.annotations["label"]).numpy(), rows.index)

    @cached_property
    def blind(self) -> congater.AudioClassifier:
        return self.corpus.with_gates("blind", one_recorder=True)

    @cached_property
    def adaptable(self) -> congater.AudioClassifier:
        self.blind.training_spectra = vars(reference_of(self.blind, self.corpus.manifest))
        return self.blind

    def adapted(self, kind: str) -> tuple[pd.Series, list[bool]]:
        """On top of the blind dial, with one draw of clips for each microphone."""
        parts, warned = [], []
        for draw, (_, own) in enumerate(self.table.groupby("device")):
            if kind == "other-sources":
                half = own["group"].isin(own["group"].drop_duplicates().sample(frac=0.5, random_state=draw))
                offers = [(own[half].sample(60, random_state=draw), own[~half])]
                offers += [(own[~half].sample(60, random_state=draw), own[half])]
            elif kind == "two-classes":
                two = own[own["label"].isin(own["label"].drop_duplicates().sample(2, random_state=draw))]
                offers = [(two.sample(min(60, len(two)), random_state=draw), own)]
            else:
                offers = [(own.sample(min(int(kind), len(own)), random_state=draw), own)]
            for offered, scored in offers:
                with warnings.catch_warnings(record=True, action="always") as caught:
                    self.adaptable.adapt(offered["path"].tolist(), name="new")
                warned.append(any("may not do" in str(warning.message) for warning in caught))
                parts.append(self.right(self.adaptable, {"device": 1.0, "new": 1.0}, scored))
        return pd.concat(parts)[self.table.index], warned

    def augmented(self) -> congater.AudioClassifier:
        """The task trained anew with the blind dial's augmentation: the head, or all of passt-mini."""
        corpus = self.corpus
        classifier = corpus.untrained(corpus.options)
        recolour, clips = congater.Recolouring(classifier.sample_rate), corpus.training_clips(classifier)
        copies = [batch | {"waveforms": recolour(batch["waveforms"])} for batch in AUGMENTED_COPIES * list(clips)]
        train_task(
            classifier, [*clips, *copies], None, corpus.options, pretrained=corpus.options.backbone != "passt-mini"
        )
        return classifier

    def measure(self, method: str) -> dict[str, Tensor]:
        warned: list[bool] = []
        if method in ADAPTED:
            right, warned = self.adapted(method.removeprefix("adapted-"))
        elif method in ("none", "augmented"):
            right = self.right(self.corpus.without_gates() if method == "none" else self.augmented(), {})
        else:
            # Like the default, the paper's objective gets the top two blocks here.
            changes = {"objective": "paper", "last_blocks": 2} if method == "paper" else {}
            gated = self.blind if method == "blind" else self.corpus.with_gates(method, **changes)
            right = self.right(gated, {"device": 1.0})
        return {"right": torch.tensor(right.to_numpy()).double(), "warned": torch.tensor(warned).double()}


def figures(trials: list[Trial], results: list[dict[str, Tensor]], plain: list[Tensor]) -> dict[str, str]:
    """Means over the corpora. They share their sources, which the intervals resample."""
    table = pd.concat(trial.table.assign(corpus=number) for number, trial in enumerate(trials))
    seen = torch.tensor(table["device"].isin(trials[0].corpus.manifest.select("train").table["device"]).to_numpy())
    sources = torch.tensor(pd.factorize(table["group"])[0])
    right, before = torch.cat([result["right"] for result in results]), torch.cat(plain)
    gain, row = right - before, {}
    for name, rows in {"Seen": seen, "Unseen": ~seen}.items():
        low, high = bootstrap_interval(lambda drawn, rows=rows: gain[rows][drawn].mean().item(), sources[rows], 0)
        row[f"{name}, %"] = f"{100 * right[rows].mean():.1f}"
        row[f"{name}, gain"] = f"{100 * gain[rows].mean():+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"
    row["Gap closed, %"] = f"{100 * gain[~seen].mean() / (before[seen].mean() - before[~seen].mean()):.0f}"
    by_microphone = table.assign(before=before, gain=gain).groupby(["corpus", "device"])[["before", "gain"]].mean()
    worst = by_microphone.loc[by_microphone.groupby("corpus")["before"].idxmin()].mean()
    row["Worst microphone's gap closed, %"] = f"{100 * worst['gain'] / (before[seen].mean() - worst['before']):.0f}"
    row["Least gain of any"] = f"{100 * by_microphone['gain'].min():+.1f}"
    warned = torch.cat([result["warned"] for result in results])
    return row | {"Warned": f"{int(warned.sum())} of {len(warned)}" if len(warned) else ""}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--backbone", required=True)
    parser.add_argument("--out", type=Path, required=True, help="a folder for this backbone's runs and results")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["blind", *ADAPTED, "augmented"])
    parser.add_argument("--split", default="test")
    parser.add_argument("--every", type=int, default=1, help="2 uses every second clip; neighbours overlap by half")
    args = parser.parse_args()
    suffix = args.split + (f"-{args.every}" if args.every > 1 else "")
    options = TrainOptions(domains=("device",), backbone=args.backbone, columns=Columns(group="source"))
    trials = [Trial(Corpus(folder, args.out, options), args.split, args.every) for folder in args.corpora]
    results = {
        method: [kept(one.corpus.out / f"{method}-{suffix}.pt", partial(one.measure, method)) for one in trials]
        for method in dict.fromkeys(["none", *args.methods])
    }
    plain = [result["right"] for result in results["none"]]
    rows = {method: figures(trials, found, plain) for method, found in results.items()}
    print_table(f"{args.backbone}, {len(trials)} corpora; gains in points, with 95% intervals", rows)


if __name__ == "__main__":
    main()
