"""The tables of removal.py: means over corpora, with 95% intervals that resample the sources of all at once."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from congater_audio.evaluation.leakage import share_removed

Result = dict[str, Any]
_RESAMPLES = 1000
PROBINGS = {"train": "taught on train", "whitened": "taught on whitened train", "test": "cross-validated inside test"}


def draws_of(groups: Tensor) -> Tensor:
    """How often each source counts: once in the first row, and as drawn in the others."""
    sources = groups.unique()
    picks = sources[torch.randint(len(sources), (_RESAMPLES, len(sources)), generator=torch.Generator().manual_seed(0))]
    counts = torch.zeros(_RESAMPLES, int(sources.max()) + 1).scatter_add_(1, picks, torch.ones(picks.shape))
    return torch.cat([torch.ones_like(counts[:1]), counts])


def share(hits: Tensor, groups: Tensor, draws: Tensor) -> Tensor:
    return (draws[:, groups] * hits).sum(1) / draws[:, groups].sum(1)


def accuracy(result: Result, draws: Tensor, *, seen: bool) -> Tensor:
    rows = result["seen"] == seen
    return share(result["right"][rows], result["groups"][rows], draws)


def leakage(probed: Result, draws: Tensor) -> Tensor:
    """The balanced accuracy of whichever probe reads more."""
    codes, groups = probed["codes"], probed["groups"]
    by_probe = [
        torch.stack(
            [share(guesses[codes == code] == code, groups[codes == code], draws) for code in codes.unique()]
        ).nanmean(0)
        for guesses in probed["guesses"]
    ]
    return max(by_probe, key=lambda values: float(values[0]))


def removed(result: Result, base: Result, draws: Tensor, *, key: Any, taught_on: str) -> Tensor:
    before, after = (leakage(one["leaks"][key][taught_on], draws).tolist() for one in (base, result))
    chance = 1 / len(base["leaks"][key][taught_on]["codes"].unique())
    return torch.tensor([share_removed(*pair, chance) for pair in zip(before, after, strict=True)])


def with_interval(by_corpus: list[Tensor], form: str) -> str:
    values = 100 * torch.stack(by_corpus).mean(0)
    low, high = values[1:].nanquantile(torch.tensor([0.025, 0.975])).tolist()
    return f"{values[0]:{form}} ({low:{form}} to {high:{form}})"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")


def print_report(folders: list[Path], methods: Sequence[str]) -> None:
    results = {method: [torch.load(folder / f"{method}.pt") for folder in folders] for method in methods}
    bases = results["none"]
    draws, every_key = draws_of(bases[0]["groups"]), list(bases[0]["leaks"])

    def against_base(method: str, figure: Callable[..., Tensor], form: str) -> str:
        return with_interval([figure(one, base, draws) for one, base in zip(results[method], bases, strict=True)], form)

    def gain(result: Result, base: Result, draws: Tensor, *, seen: bool) -> Tensor:
        return accuracy(result, draws, seen=seen) - accuracy(base, draws, seen=seen)

    others = [method for method in methods if method != "none"]
    for taught_on, title in PROBINGS.items():
        keys = [(turn, domain) for turn, domain in every_key if len(turn) == 1 or taught_on == "train"]
        names = [domain if len(turn) == 1 else f"{domain}, all on" for turn, domain in keys]
        first = [
            with_interval([leakage(base["leaks"][key][taught_on], draws) for base in bases], ".1f") for key in keys
        ]
        rows = [
            [method, *(against_base(method, partial(removed, key=key, taught_on=taught_on), ".0f") for key in keys)]
            for method in others
        ]
        print_table(
            f"Leakage removed at ω = 1, %; probes {title}",
            ["Method", *names],
            [["leakage without gates", *first], *rows],
        )
    first = [with_interval([accuracy(base, draws, seen=seen) for base in bases], ".1f") for seen in (True, False)]
    rows = [
        [
            method,
            ", ".join(f"{one['omega']:g}" for one in results[method] if "omega" in one),
            *(against_base(method, partial(gain, seen=seen), "+.1f") for seen in (True, False)),
        ]
        for method in others
    ]
    header = ["Method", "ω chosen on valid", "Seen microphones", "Unseen microphones"]
    print_table("Change in accuracy, points", header, [["accuracy without gates", "", *first], *rows])
    if "robust" in results:
        if all((folder / "sweep.csv").exists() for folder in folders):
            print_dial(folders, [domain for turn, domain in every_key if len(turn) == 1])
        print_tuning(results["robust"])


def print_dial(folders: list[Path], domains: list[str]) -> None:
    tables = [pd.read_csv(folder / "sweep.csv") for folder in folders]
    rows = []
    for domain in domains:
        others = [f"omega[{other}]" for other in domains if other != domain]
        lines = [100 * table[(table[others] == 0).all(axis=1)].reset_index() for table in tables]
        mean = sum(lines) / len(lines)
        leak = mean[f"leakage[{domain}]"]
        drops = [(line["accuracy"][0] - line["accuracy"]).max() for line in (mean, *lines)]
        figures = f"{drops[0]:.1f}", f"{max(drops[1:]):.1f}", f"{(leak - leak.cummin()).max():.1f}"
        rows.append([domain, *figures, ", ".join(f"{value:.0f}" for value in leak)])
    header = [
        "Domain",
        "Largest loss of accuracy",
        "In the worst corpus",
        "Largest rise of leakage",
        "Leakage, ω = 0 to 1",
    ]
    print_table("The robust dial in steps of 0.1, points", header, rows)


def print_tuning(results: list[Result]) -> None:
    rows = []
    for size in results[0]["tuning"]:
        changed, gains = (100 * torch.cat([result["tuning"][size] for result in results])).T
        rows.append(
            [str(size), str(len(gains)), f"{changed.mean():.0f}", f"{gains.mean():+.2f}", f"{gains.min():+.1f}"]
        )
    header = ["Clips", "Draws", "ω changed, %", "Mean gain, points", "Worst draw"]
    print_table("Tuning on an unseen microphone, scored on its other sources", header, rows)
