"""How much the dial removes, how evenly, and what it keeps.

    python benchmarks/dial.py commands CORPUS... --out FOLDER [--variants ...] [--figure FILE]
    python benchmarks/dial.py digits CORPUS... --out FOLDER

Each CORPUS is the folder of one seed, from corpora.py. Leakage is that of the best of four probes, and no probe
learns on a clip that the gates were fitted on.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from concept_erasure import LeaceEraser
from harness import Corpus, kept, mean_and_range, passes, print_table
from matplotlib.figure import Figure
from torch import Tensor

import congater_audio as congater
from congater_audio.evaluation.leakage import choose_folds, share_removed
from congater_audio.evaluation.probes import PROBES, linear_probe
from congater_audio.workflows.columns import Columns
from congater_audio.workflows.options import TrainOptions

OMEGAS = (0.25, 0.5, 0.75, 0.9, 1.0)
VARIANTS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "default": ("label", {}),
    "coarse": ("coarse", {}),
    "no-labels": (None, {}),
    "linear": ("label", {"objective": "linear"}),
    "paper": ("label", {"objective": "paper", "last_blocks": 2}),
    "leace": ("label", {}),
}
Part = dict[str, Tensor]
"""The `embedding` of some clips at one setting, and their codes."""


def probed(learning: Part | None, scored: Part, key: str, probes: Any = None) -> tuple[float, float]:
    """Balanced accuracy and chance. Without `learning`, cross-validated as in a sweep."""
    folds = choose_folds(learning and learning[key], scored[key], None, 0)
    assert folds is not None
    embeddings = learning and learning["embedding"], scored["embedding"]
    return max(folds.leakage(probe, *embeddings, 0) for probe in probes or PROBES["all"].values()), folds.chance


def parts_at(classifier: Any, manifest: congater.Manifest, split: str, settings: list[Any]) -> list[Part]:
    found = passes(classifier, manifest.select(split), congater.Vocabulary.of(manifest), settings)
    parts = [found.annotations | {"embedding": embedding.contiguous()} for embedding in found.embeddings]
    for part, logits in zip(parts, found.logits, strict=False):
        part["accuracy"] = (logits.argmax(1) == part["label"]).double().mean()
    return parts


def commands_parts(corpus: Corpus, classifier: Any, omegas: Any) -> list[dict[str, Part]]:
    """Known speakers are run at the last ω only."""
    settings, others = [{"speaker": omega} for omega in omegas], corpus.read("other_words.csv", "label")
    test, other = (parts_at(classifier, words, "test", settings) for words in (corpus.manifest, others))
    found = [{"test": one, "other test": two} for one, two in zip(test, other, strict=True)]
    for split in ("train", "valid"):
        found[-1][f"other {split}"] = parts_at(classifier, others, split, settings[-1:])[0]
    return found


def commands_figures(parts: dict[str, Part], *, same_words: bool) -> dict[str, Any]:
    # The other words of new speakers, learnt from half of their takes, are all that the curve can afford.
    halves = [
        {key: values[half::2].clone() for key, values in parts["other test"].items() if values.ndim} for half in (0, 1)
    ]
    found = {"new": probed(parts["test"], parts["other test"], "speaker")}
    found["curve words"] = probed(*halves, "label", [linear_probe])
    if "accuracy" in parts["test"]:
        found["accuracy"] = float(parts["test"]["accuracy"]), 0.0
    if "other train" in parts:
        found["known"] = probed(parts["other train"], parts["other valid"], "speaker")
        for split in ("valid", "test"):
            found[f"words {split}"] = probed(parts["other train"], parts[f"other {split}"], "label", [linear_probe])
        if same_words:
            found["same"] = probed(None, parts["test"], "speaker")
    return found


def commands_line(corpus: Corpus, variant: str) -> list[dict[str, Any]]:
    """The figures at each of OMEGAS."""
    if variant != "leace":
        omegas = OMEGAS[-1:] if variant == "paper" else OMEGAS
        line = commands_parts(corpus, corpus.with_gates(variant, **VARIANTS[variant][1]), omegas)
        return [commands_figures(parts, same_words=variant == "default") for parts in line]
    plain = corpus.without_gates()
    (train,), (parts,) = parts_at(plain, corpus.manifest, "train", [{}]), commands_parts(corpus, plain, [0.0])
    eraser = LeaceEraser.fit(train["embedding"], F.one_hot(train["speaker"]).float())
    erased = {name: part | {"embedding": eraser(part["embedding"])} for name, part in parts.items()}
    guesses = plain.backbone.head(erased["test"]["embedding"]).argmax(1)
    erased["test"]["accuracy"] = (guesses == erased["test"]["label"]).double().mean()
    return [commands_figures(erased, same_words=False)]


def at_zero(corpus: Corpus) -> dict[str, Any]:
    return commands_figures(commands_parts(corpus, corpus.without_gates(), [0.0])[0], same_words=True)


def accuracy_at_zero(corpus: Corpus) -> float:
    return float(parts_at(corpus.without_gates(), corpus.manifest, "test", [{}])[0]["accuracy"])


def removed(zero: dict[str, Any], turned: dict[str, Any], key: str) -> float:
    return share_removed(zero[key][0], *turned[key])


def commands(folders: list[Path], out: Path, variants: list[str], figure: Path | None) -> None:
    def corpora(label: str | None) -> list[Corpus]:
        options = TrainOptions(domains=("speaker",), backbone="openai/whisper-tiny", columns=Columns(label))
        return [Corpus(folder, out, options) for folder in folders]

    zeros = [kept(corpus.out / "zero.pt", partial(at_zero, corpus)) for corpus in corpora("label")]
    rows = {"ω = 0, %": {key: mean_and_range([zero[key][0] for zero in zeros], 1) for key in zeros[0]}}
    print_table("Without gates", rows)
    rows, evenness, curves = {}, {}, {}
    for variant in variants:
        own = corpora(VARIANTS[variant][0])
        lines = [kept(corpus.out / f"{variant}.pt", partial(commands_line, corpus, variant)) for corpus in own]
        pairs = list(zip(zeros, lines, strict=True))
        rows[variant] = {
            f"{key} speakers removed, %": mean_and_range([removed(zero, line[-1], key) for zero, line in pairs])
            for key in ("new", "same", "known")
            if key in lines[0][-1]
        } | {
            f"other {key}, points lost": mean_and_range([zero[key][0] - line[-1][key][0] for zero, line in pairs], 1)
            for key in ("words valid", "words test")
        }
        if "accuracy" in lines[0][0]:
            before = [kept(one.out / f"zero-{VARIANTS[variant][0]}.pt", partial(accuracy_at_zero, one)) for one in own]
            lost = torch.tensor(before)[:, None] - torch.tensor([[at["accuracy"][0] for at in line] for line in lines])
            rows[variant]["task, most points lost"] = mean_and_range(lost[:, lost.mean(0).argmax()].tolist(), 1)
        shares = torch.tensor([[removed(zero, at, "new") for at in line] for zero, line in pairs]).mean(0)
        words = torch.tensor([[at["curve words"][0] for at in [zero, *line]] for zero, line in pairs]).mean(0)
        curves[variant] = torch.cat([torch.zeros(1), 100 * shares]), 100 * words
        if len(shares) > 1:
            evenness[variant] = {f"ω = {at}": f"{one / shares[-1]:.2f}" for at, one in zip(OMEGAS, shares, strict=True)}
    print_table(f"whisper-tiny at ω = 1: mean and range over {len(folders)} corpora", rows)
    print_table("Share of the full removal of new speakers", evenness)
    if figure is not None:
        draw(curves, figure)


def draw(curves: dict[str, tuple[Tensor, Tensor]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    dial, trade = figure.subplots(1, 2)
    for number, (name, (shares, words)) in enumerate(curves.items()):
        if len(shares) > 2:
            dial.plot((0, *OMEGAS), shares, "o-", color=f"C{number}", markersize=4)
            trade.plot(shares, words, "o-", color=f"C{number}", markersize=4, label=name)
        else:
            trade.plot(shares[-1], words[-1], "s", color=f"C{number}", label=name)
    dial.set(xlabel="ω", ylabel="new speakers removed, %", title="The dial", ylim=(-3, 100))
    trade.set(xlabel="new speakers removed, %", ylabel="other words recognised, %", title="What it keeps")
    trade.set(xlim=(-5, 100), ylim=(80, 101))
    trade.legend(frameon=False, ncols=2)
    for axes in (dial, trade):
        axes.grid(alpha=0.25)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def digits_figures(corpus: Corpus) -> dict[str, dict[str, Any]]:
    """Probes learn on `valid` and are scored on `test`, and the other way round. They share six microphones."""
    settings = {"off": {}, "device": {"device": 1.0}, "speaker": {"speaker": 1.0}}
    settings["both"] = settings["device"] | settings["speaker"]
    classifier, found = corpus.with_gates("default"), {}
    valid, test = (parts_at(classifier, corpus.manifest, split, list(settings.values())) for split in ("valid", "test"))
    for name, one, other in zip(settings, valid, test, strict=True):
        found[name] = {"accuracy": (float(other["accuracy"]), 0.0)}
        for domain in ("device", "speaker"):
            both_ways = torch.tensor([probed(one, other, domain), probed(other, one, domain)])
            found[name][domain] = tuple(both_ways.mean(0).tolist())
    return found


def digits(folders: list[Path], out: Path) -> None:
    options = TrainOptions(domains=("device", "speaker"), backbone="passt-mini", columns=Columns(group="source"))
    corpora = [Corpus(folder, out, options) for folder in folders]
    results = [kept(corpus.out / "default.pt", partial(digits_figures, corpus)) for corpus in corpora]
    rows = {}
    for name in results[0]:
        rows[name] = {
            f"{key}, %": mean_and_range([one[name][key][0] for one in results], 1) for key in results[0][name]
        }
        for domain in ("device", "speaker"):
            shares = [removed(one["off"], one[name], domain) for one in results]
            rows[name][f"{domain} removed, %"] = mean_and_range(shares)
    print_table(f"passt-mini, by the dials at 1: mean and range over {len(folders)} corpora", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["commands", "digits"])
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="runs and results are kept here")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--figure", type=Path)
    args = parser.parse_args()
    if args.kind == "digits":
        digits(args.corpora, args.out)
    else:
        commands(args.corpora, args.out, args.variants, args.figure)


if __name__ == "__main__":
    main()
