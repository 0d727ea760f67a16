"""Compare ways to remove a domain, on the same splits and with the same probes.

    python benchmarks/removal.py MANIFEST... --domain device [--domain speaker] --out FOLDER [--tied]

The manifests are renderings of one corpus, with the same `source` column and other microphones. The first domain is
the microphone. Each result is kept in FOLDER, so a second call only computes what is missing.
"""

import argparse
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from concept_erasure import LeaceEraser
from removal_report import print_report
from torch import Tensor

import congater_audio as congater
from congater_audio.defaults import OMEGAS
from congater_audio.evaluation.leakage import choose_folds
from congater_audio.evaluation.probes import PROBES
from congater_audio.hooks.discovery import discover_blocks
from congater_audio.methods.fitting import method_class
from congater_audio.runtime.hardware import Hardware
from congater_audio.runtime.passes import Passes, run_passes
from congater_audio.runtime.runner import prepare
from congater_audio.tasks.choice import TaskOptions
from congater_audio.workflows.corpus import loader_for
from congater_audio.workflows.options import Columns, TrainOptions
from congater_audio.workflows.stages import train_task
from congater_audio.workflows.train import build_classifier
from congater_audio.wrapper.controls import controller_of

GATED: dict[str, dict[str, Any]] = {
    "robust": {},
    "paper": {"objective": "paper"},
    "conditional": {"conditional": True},
    "rank-16": {"rank": 16},
    "all-blocks": {"blocks": None},
    "last-block": {"blocks": [-1]},
    "none-shut": {"open_channels": 10**6},
}
METHODS = ["none", "leace", "augmented", *GATED]
TUNING_SIZES, TUNING_DRAWS = (20, 50, 200), 10


def tied_subset(manifest: congater.Manifest, path: Path) -> Path:
    """Keep the training clips of one microphone for each label, and a twentieth of the others."""
    table, domain = manifest.table, manifest.domains[0]
    train = table[table["split"] == "train"]
    devices = sorted(train[domain].unique())
    own = {label: devices[number % len(devices)] for number, label in enumerate(sorted(train["label"].unique()))}
    drawn = table["group"].map(lambda source: zlib.crc32(source.encode()) % 20 == 0)
    replace(
        manifest, table=table[(table["split"] != "train") | (table[domain] == table["label"].map(own)) | drawn]
    ).save(path)
    return path


class Comparison:
    """One corpus and one taught model, which every method starts from."""

    def __init__(self, path: Path, folder: Path, options: TrainOptions, *, sweeps: bool) -> None:
        self.folder, self.options, self.domains, self.sweeps = folder, options, options.domains, sweeps
        self.manifest = congater.read_manifest(path, self.domains, group="source")
        self.vocabulary = congater.Vocabulary.of(self.manifest)
        # A run that `congater-audio train` left there serves as the taught model and as the robust method.
        self.has_run = (folder / "run" / "run.json").exists()
        self.source = folder / ("run" if self.has_run else "taught")
        if not (self.source / "run.json").exists():
            torch.manual_seed(options.seed)
            backbone = congater.load_backbone(options.backbone, self.vocabulary.labels)
            classifier = build_classifier(backbone, self.manifest, congater.check_manifest(self.manifest), options)
            loader = self.loader(classifier, "train", shuffle=True, cache=True)
            train_task(classifier, loader, options, pretrained=backbone.pretrained)
            classifier.save_pretrained(self.source)

    def stored(self) -> congater.AudioClassifier:
        return congater.AudioClassifier.from_pretrained(self.source)

    def loader(self, classifier: congater.AudioClassifier, split: str, **options: Any) -> Any:
        return loader_for(classifier, self.manifest.select(split), self.vocabulary, workers=0, **options)

    def outputs(self, classifier: congater.AudioClassifier, split: str, settings: list[dict[str, float]]) -> Passes:
        loader = self.loader(classifier, split)
        runner, task, _ = prepare(classifier, loader, self.domains, TaskOptions("label"), Hardware())
        return run_passes(runner, task, loader, settings, self.domains)

    def probed(
        self, train: Passes, test: Passes, embeddings: tuple[Tensor, Tensor], domain: str, *, alone: bool = True
    ) -> dict[str, Any]:
        """Each probe's guesses: taught on `train`, the same after whitening, and cross-validated inside `test`."""
        codes, taught = test.annotations[domain], train.annotations[domain]
        usual = choose_folds(taught, codes, None, 0)
        within = choose_folds(None, torch.where(torch.isin(codes, taught), codes, -1), test.groups(), 0)
        assert usual is not None and within is not None
        ways = {"train": (usual, "converged"), "whitened": (usual, "whitened"), "test": (within, "converged")}
        return {
            name: {
                "guesses": [folds.guesses(probe, *embeddings, 0) for probe in PROBES[probes].values()],
                "codes": folds.scored_codes[folds.scored_rows],
                "groups": test.groups()[folds.scored_rows],
            }
            for name, (folds, probes) in ways.items()
            if alone or name == "train"
        }

    def turns(self) -> list[tuple[str, ...]]:
        return [(domain,) for domain in self.domains] + [self.domains] * (len(self.domains) > 1)

    def answers(self, train: Passes, test: Passes, logits: Tensor) -> dict[str, Tensor]:
        seen = torch.isin(test.annotations[self.domains[0]], train.annotations[self.domains[0]])
        return {"right": logits.argmax(1) == test.annotations["label"], "seen": seen, "groups": test.groups()}

    def plain(self, classifier: congater.AudioClassifier) -> dict[str, Any]:
        train, test = (self.outputs(classifier, split, [{}]) for split in ("train", "test"))
        embeddings = train.embeddings[0], test.embeddings[0]
        probed = {domain: self.probed(train, test, embeddings, domain) for domain in self.domains}
        leaks = {(turn, domain): probed[domain] for turn in self.turns() for domain in turn}
        return self.answers(train, test, test.logits[0]) | {"leaks": leaks}

    def leace(self) -> dict[str, Any]:
        classifier = self.stored()
        train, test = (self.outputs(classifier, split, [{}]) for split in ("train", "test"))
        head = classifier.backbone.get_submodule(controller_of(classifier).head_path or "").cpu()
        result: dict[str, Any] = {"leaks": {}}
        for turn in self.turns():
            concepts = torch.cat([F.one_hot(train.annotations[domain]) for domain in turn], dim=1)
            eraser = LeaceEraser.fit(train.embeddings[0], concepts.float())
            erased = eraser(train.embeddings[0]), eraser(test.embeddings[0])
            result["leaks"] |= {
                (turn, domain): self.probed(train, test, erased, domain, alone=len(turn) == 1) for domain in turn
            }
            if turn == self.domains[:1]:
                result |= self.answers(train, test, head(erased[1]))
        return result

    def augmented(self) -> dict[str, Any]:
        """The same teaching from scratch, with half of the clips randomly equalised and no gates trained."""
        if self.options.backbone != "passt-mini":
            raise SystemExit("Retraining with augmentation needs --backbone passt-mini. Leave it out of --methods.")
        torch.manual_seed(self.options.seed)
        model = congater.load_passt(None, len(self.vocabulary.labels), size="mini", patchout_freq=3)
        classifier = self.rewrapped(model)
        equalise = congater.RandomEqualizer(classifier.sample_rate, p=0.5)
        congater.fit_task(
            classifier,
            self.loader(classifier, "train", shuffle=True, cache=True),
            epochs=self.options.epochs,
            seed=self.options.seed,
            transform=lambda batch: batch | {"waveforms": equalise(batch["waveforms"])},
        )
        return self.plain(classifier)

    def rewrapped(self, model: torch.nn.Module, **options: Any) -> congater.AudioClassifier:
        stored = self.stored()
        congater.wrap_transformer(model, self.domains, **options)
        return congater.AudioClassifier(stored.frontend, model, stored.labels, window_seconds=stored.window_seconds)

    def trained(
        self, *, objective: Any = None, conditional: bool = False, open_channels: int | None = None, **wrapping: Any
    ) -> congater.AudioClassifier:
        model = congater.unwrap(self.stored().backbone)
        depth = len(discover_blocks(model))
        blocks = range(depth)[-method_class("frozen", objective)().blocks_to_gate(depth) :]
        classifier = self.rewrapped(model, **{"blocks": blocks} | wrapping)
        congater.fit(
            classifier,
            self.loader(classifier, "train", shuffle=True, cache=True),
            objective=objective,
            epochs=self.options.epochs,
            seed=self.options.seed,
            conditional=self.domains[:1] if conditional else (),
            open_channels=open_channels,
            augment=None if objective else {self.domains[0]: congater.RandomEqualizer(classifier.sample_rate)},
        )
        return classifier

    def gated(self, method: str) -> dict[str, Any]:
        classifier = self.stored() if method == "robust" and self.has_run else self.trained(**GATED[method])
        classifier.save_pretrained(self.folder / method)
        line = [{self.domains[0]: omega} for omega in OMEGAS]
        valid = self.outputs(classifier, "valid", line)
        chosen = int(
            torch.stack([(logits.argmax(1) == valid.annotations["label"]).sum() for logits in valid.logits]).argmax()
        )
        full = [dict.fromkeys(turn, 1.0) for turn in self.turns()]
        train, test = self.outputs(classifier, "train", full), self.outputs(classifier, "test", full + line)
        leaks = {
            (turn, domain): self.probed(
                train, test, (train.embeddings[index], test.embeddings[index]), domain, alone=len(turn) == 1
            )
            for index, turn in enumerate(self.turns())
            for domain in turn
        }
        result = self.answers(train, test, test.logits[len(full) + chosen]) | {"leaks": leaks, "omega": OMEGAS[chosen]}
        if method == "robust":
            result["tuning"] = self.tuning(classifier, test, torch.stack(test.logits[len(full) :], 1), result["seen"])
        if method == "robust" and self.sweeps:
            loaders = self.loader(classifier, "test"), self.loader(classifier, "train")
            congater.sweep(classifier, *loaders, names=self.vocabulary.domains).save(self.folder)
        return result

    def tuning(self, classifier: Any, test: Passes, logits: Tensor, seen: Tensor) -> dict[int, Tensor]:
        """Tune on an unseen microphone's clips and score its other sources: `[draws, (changed, gain)]` by size."""
        domain, labels, groups = self.domains[0], test.annotations["label"], test.groups()

        def replay(model: Any, batch: Any) -> tuple[Tensor, Tensor]:
            stored = batch["stored"][:, OMEGAS.index(model.get_omega()[domain])]
            return stored, stored

        torch.manual_seed(0)
        found: dict[int, list[tuple[float, float]]] = {size: [] for size in TUNING_SIZES}
        for device in test.annotations[domain][~seen].unique().repeat(TUNING_DRAWS):
            own, sources = test.annotations[domain] == device, groups.unique()
            offered = torch.isin(groups, sources[torch.randperm(len(sources))[: round(0.7 * len(sources))]])
            right = (logits[own & ~offered].argmax(2) == labels[own & ~offered, None]).float().mean(0)
            pool = (own & offered).nonzero()[:, 0]
            for size in TUNING_SIZES:
                rows = pool[torch.randperm(len(pool))[:size]]
                batch = {"stored": logits[rows], "label": labels[rows], "group": groups[rows]}
                tuned = congater.tune_omega(classifier, [batch], domains=[domain], forward=replay, apply=False)
                found[size].append((tuned.changed, float(right[OMEGAS.index(tuned.omega[domain])] - right[0])))
        return {size: torch.tensor(draws) for size, draws in found.items()}

    def measure(self, method: str) -> dict[str, Any]:
        others = {"none": lambda: self.plain(self.stored()), "leace": self.leace, "augmented": self.augmented}
        return others.get(method, partial(self.gated, method))()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("manifests", nargs="+", type=Path)
    parser.add_argument("--domain", action="append", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbone", default="passt-mini")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["none", "paper", "robust", "leace", "augmented"]
    )
    parser.add_argument("--tied", action="store_true", help="train on a subset whose labels are tied to the microphone")
    parser.add_argument("--no-sweep", action="store_true", help="do not probe the robust method at every ω")
    parser.add_argument("--epochs", type=int, help="of every training, for a quick trial")
    args = parser.parse_args()
    options = TrainOptions(
        domains=tuple(args.domain), backbone=args.backbone, columns=Columns(group="source"), epochs=args.epochs
    )
    folders = [args.out / path.resolve().parent.name for path in args.manifests]
    if len(set(folders)) < len(folders):
        parser.error("results are kept under each manifest's folder name, so those must differ")
    for path, folder in zip(args.manifests, folders, strict=True):
        if missing := [method for method in args.methods if not (folder / f"{method}.pt").exists()]:
            if args.tied:
                path = tied_subset(congater.read_manifest(path, args.domain, group="source"), folder / "tied.csv")
            comparison = Comparison(path, folder, options, sweeps=not args.no_sweep)
            for method in missing:
                torch.save(comparison.measure(method), folder / f"{method}.pt")
    if "none" in args.methods:  # everything is reported against it
        print_report(folders, args.methods)


if __name__ == "__main__":
    main()
