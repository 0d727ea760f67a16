"""How much the dial removes, how evenly, and what it keeps.

    python benchmarks/dial.py commands|emotions|digits CORPUS... --out FOLDER [--variants ...]

Each CORPUS is the folder of one seed, from corpora.py. Leakage is that of the best of four probes, and no probe for a
domain learns on a clip that the gates were fitted on. A variant that ends in "linear" is `DomainEraser` on the
embeddings at ω = 0, which equals `--objective linear`; the others are runs of `train`.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from concept_erasure import LeaceEraser
from harness import kept, mean_and_range, passes, print_table
from torch import Tensor

import congater_audio as congater
from congater_audio.measures.leakage import leakage
from congater_audio.workflows.columns import Columns
from congater_audio.workflows.options import TrainOptions
from congater_audio.workflows.train import train_run

OMEGAS = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)
COLUMNS = {
    "label": Columns(group="source"),
    "coarse": Columns("coarse", "source"),
    "keep": Columns("sentence", "source", keep=("label",)),
    "sentence": Columns("sentence", "source"),
    "no-labels": Columns(None, "source"),
}
Part = dict[str, Tensor]
"""The embeddings `x` of some clips at one setting, and their columns."""
Parts = dict[str, Part]
Figures = dict[str, float]


def read(learning: Part, scored: Part, key: str, probe: str | list[str] = "all") -> float:
    """Balanced accuracy above chance."""
    reading = leakage(scored["x"], scored[key], learn=(learning["x"], learning[key]), probe=probe)
    return reading.value - reading.chance


def some(part: Part, rows: Tensor) -> Part:
    return {key: column[rows] for key, column in part.items()}


def accuracy(part: Part) -> float:
    return (part["guess"] == part["label"]).double().mean().item()


def commands(parts: Parts, at_end: bool) -> Figures:
    found = {"new speakers removed": read(parts["test"], parts["other test"], "speaker")}
    found["other words, test"] = read(parts["other train"], parts["other test"], "label", ["linear"])
    found["accuracy"] = accuracy(parts["test"])
    if at_end:
        found["known speakers removed"] = read(parts["other train"], parts["other valid"], "speaker")
        found["other words, valid"] = read(parts["other train"], parts["other valid"], "label", ["linear"])
    return found


def emotions(parts: Parts, at_end: bool) -> Figures:
    if not at_end:
        return {}
    a, b = (some(parts["test"], (parts["test"]["sentence"] < 5) == first) for first in (True, False))
    found = {
        f"{name} removed": (read(a, b, "speaker", probe) + read(b, a, "speaker", probe)) / 2
        for name, probe in {"new speakers": "all", "for linear probes,": "linear"}.items()
    }
    return found | {"emotion kept": read(parts["train"], parts["test"], "label", ["linear"])}


def digits(parts: Parts, at_end: bool) -> Figures:
    valid, test = parts["valid"], parts["test"]
    found = {f"{key} removed": (read(valid, test, key) + read(test, valid, key)) / 2 for key in ("device", "speaker")}
    return found | {"accuracy": accuracy(test)}


@dataclass(frozen=True)
class Kind:
    figures: Callable[[Parts, bool], Figures]
    variants: tuple[str, ...]
    domains: tuple[str, ...] = ("speaker",)
    backbone: str = "openai/whisper-tiny"

    def settings(self) -> dict[str, dict[str, float]]:
        """Along one dial, or each of two dials alone and both."""
        if len(self.domains) == 1:
            return {f"ω = {omega:g}": {self.domains[0]: omega} for omega in OMEGAS}
        return {"off": {}, **{name: {name: 1.0} for name in self.domains}, "both": dict.fromkeys(self.domains, 1.0)}


KINDS = {
    "commands": Kind(commands, ("label", "label linear", "coarse linear", "no-labels linear", "leace")),
    "emotions": Kind(emotions, ("label", "label linear", "keep linear", "sentence linear", "no-labels linear")),
    "digits": Kind(digits, ("label",), ("device", "speaker"), "passt-mini"),
}


@cache
def trained(kind: Kind, folder: Path, out: Path, columns: str) -> congater.AudioClassifier:
    if not (out / columns / "run.json").exists():
        options = TrainOptions(domains=kind.domains, backbone=kind.backbone, columns=COLUMNS[columns])
        train_run(folder / "manifest.csv", out / columns, options, say=print, progress=False)
    return congater.AudioClassifier.from_pretrained(out / columns)


def embedded(kind: Kind, folder: Path, out: Path, columns: str) -> list[Parts]:
    """At each setting, by split."""
    found: list[Parts] = [{} for _ in kind.settings()]
    for prefix, path in {"": folder / "manifest.csv", "other ": folder / "other_words.csv"}.items():
        if path.exists():
            names = [name for name in ("coarse", "sentence", "source") if name in pd.read_csv(path, nrows=0)]
            manifest = congater.read_manifest(path, [*kind.domains, *names])
            for split in manifest.splits:
                classifier, vocabulary = trained(kind, folder, out, columns), congater.Vocabulary.of(manifest)
                outputs = passes(classifier, manifest.select(split), vocabulary, list(kind.settings().values()))
                for parts, x in zip(found, outputs.embeddings, strict=True):
                    parts[prefix + split] = outputs.columns | {"x": x}
    return found


@torch.no_grad()
def line(kind: Kind, folder: Path, out: Path, variant: str) -> list[Figures]:
    """The figures at each setting."""
    name, _, closed_form = variant.partition(" ")
    run = "label" if closed_form or name == "leace" else name
    with torch.enable_grad():
        found = kept(out / f"{run}-embeddings.pt", partial(embedded, kind, folder, out, run))
    plain, train, domain = found[0], found[0]["train"], kind.domains[0]

    def changed(change: Callable[[Tensor], Tensor]) -> Parts:
        return {split: part | {"x": change(part["x"])} for split, part in plain.items()}

    if name == "leace":
        found = [plain, changed(LeaceEraser.fit(train["x"], F.one_hot(train[domain]).float()))]
    elif closed_form:
        label, keep = train.get(str(COLUMNS[name].label)), {key: train[key] for key in COLUMNS[name].keep}
        eraser = congater.DomainEraser().fit(train["x"], label, {domain: train[domain]}, keep, train["source"])
        omegas = OMEGAS if name == "label" else (0.0, 1.0)
        found = [changed(eraser.set_params(omega=omega).transform) for omega in omegas]
    head = trained(kind, folder, out, "label").backbone.head
    for parts in found:
        parts["test"]["guess"] = head(parts["test"]["x"]).argmax(1)
    zero = kept(out / "zero.pt", partial(kind.figures, found[0], True))
    return [zero, *(kind.figures(parts, parts is found[-1]) for parts in found[1:])]


def change(name: str, zero: float, turned: float) -> float:
    """Removed and kept are shares of what lies above chance. All else is in points gained."""
    if name.endswith("removed"):
        return 1 - max(turned, 0) / zero
    return turned / zero if name.endswith("kept") else turned - zero


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="runs and results are kept here")
    parser.add_argument("--variants", nargs="+", help=f'"leace", or one of {", ".join(COLUMNS)}, with " linear" or not')
    args = parser.parse_args()
    kind = KINDS[args.kind]
    for variant in args.variants or kind.variants:
        outs = {folder: args.out / folder.resolve().name for folder in args.corpora}
        draws = [kept(out / f"{variant}.pt", partial(line, kind, folder, out, variant)) for folder, out in outs.items()]
        titles = list(kind.settings())
        rows = {"Off (probes less chance)": {k: mean_and_range([one[0][k] for one in draws], 1) for k in draws[0][0]}}
        for at in range(1 - len(draws[0]), 0):
            changes = {key: [change(key, one[0][key], one[at][key]) for one in draws] for key in draws[0][at]}
            if changes:
                rows[titles[at]] = {key: mean_and_range(values, 1) for key, values in changes.items()}
        print_table(f"{variant}: mean and range over {len(draws)} corpora, %", rows)


if __name__ == "__main__":
    main()
