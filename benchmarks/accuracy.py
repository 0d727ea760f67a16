"""Accuracy on unseen devices: the run that `train` stores beside its rivals, and the dial on a user's own head."""

from typing import Any

import pandas as pd
import torch
from rivals import run_rival
from study import WAV2VEC2_BASE, WHISPER_BASE, Draw, Study
from tables import Row, mean_and_interval, print_table, rows_by_omega
from user_model import UserModel, logistic_head, outputs_for

import congater_audio as congater

RIVALS_CORPORA = ("drums", "drums-one-pair", "snares", "piano", "emotions")
ALL_CORPORA = (*RIVALS_CORPORA, "one-mic", "commands")
OWN_HEAD_OMEGAS = (0.0, 0.5, 0.9, 1.0)

TITLES = {
    "stored": "`train`, as stored",
    "dial-off": "`train`, at ω = 0",
    "head": "A logistic head on the top block",
    "fine-tuning": "Full fine-tuning",
    "lora": "LoRA",
    "joint": "The paper's joint training",
}
WITHOUT_GRADIENTS = ["stored", "dial-off", "head"]


def over_seeds(study: Study) -> None:
    """Our run and a head on the top block, over the seeds of each corpus."""
    for name in study.among(*ALL_CORPORA):
        draws = study.draws(name)
        print_table(f"{name}: accuracy in % over {len(draws)} seeds", compared(study, draws, WITHOUT_GRADIENTS))


def beside_rivals(study: Study) -> None:
    """Our run and all its rivals, on seed 0."""
    for name in study.among(*RIVALS_CORPORA):
        draw = study.draw(name)
        methods = [*WITHOUT_GRADIENTS, "fine-tuning", "lora"]
        if draw.corpus.rows("train")[draw.corpus.domain].nunique() > 1:
            methods.append("joint")
        print_table(f"{name}: accuracy in % on seed 0", compared(study, [draw], methods))


def larger_backbones(study: Study) -> None:
    """Our run and a head on the top block, with whisper-base and wav2vec2-base on `snares`."""
    for backbone in (WHISPER_BASE, WAV2VEC2_BASE):
        draw = study.draw("snares", backbone=backbone)
        print_table(f"snares, {backbone}: accuracy in % on seed 0", compared(study, [draw], WITHOUT_GRADIENTS))


def compared(study: Study, draws: list[Draw], methods: list[str]) -> list[Row]:
    """A row for each method. Differences are taken clip by clip, so their intervals are the ones to judge by."""
    ours = judged(draws, [our_record(draw, "stored") for draw in draws])
    rows = []
    for method in methods:
        records = [record_of(study, draw, method) for draw in draws]
        clips = judged(draws, records)
        clips["lead"] = ours["right"] - clips["right"]
        unseen = clips[~clips["seen"]]
        row = {
            "Method": TITLES[method],
            "Unseen": mean_and_interval(unseen, "right"),
            "Seen": mean_and_interval(clips[clips["seen"]], "right"),
            "The stored run's lead on unseen": "",
        }
        if method != "stored":
            row["The stored run's lead on unseen"] = mean_and_interval(unseen, "lead", sign="+")
        times = pd.DataFrame(records)[["seconds", "search_seconds"]].mean()
        row["Training, s"] = f"{times['seconds']:.0f}"
        row["With the search, s"] = f"{times['search_seconds']:.0f}"
        if len(records) == 1:
            row["Chosen"] = ", ".join(f"{name} {value:g}" for name, value in records[0]["settings"].items())
        rows.append(row)
    return rows


def judged(draws: list[Draw], records: list[dict[str, Any]]) -> pd.DataFrame:
    """The clips of `test` of all draws, with a column `right` that is 1 or 0."""
    tables = []
    for draw, record in zip(draws, records, strict=True):
        test = draw.corpus.rows("test")
        guesses = test["path"].map(record["predictions"])
        tables.append(test.assign(right=(guesses == test["label"]).astype(int)))
    return pd.concat(tables, ignore_index=True)


def record_of(study: Study, draw: Draw, method: str) -> dict[str, Any]:
    """A method's settings, its times, and its prediction for each clip of `test`."""
    if method in ("stored", "dial-off"):
        return our_record(draw, method)
    return rival_record(study, draw, method)


def our_record(draw: Draw, method: str) -> dict[str, Any]:
    """The time is the whole command's, which also reads the files, chooses its settings and sweeps."""

    def compute() -> dict[str, Any]:
        classifier, seconds = draw.trained()
        if method == "dial-off":
            classifier.set_omega({draw.corpus.domain: 0.0})
        test = draw.corpus.rows("test")
        guesses = [prediction.label for prediction in classifier.predict(draw.corpus.files(test))]
        predictions = dict(zip(test["path"], guesses, strict=True))
        return {"settings": {}, "seconds": seconds, "search_seconds": seconds, "predictions": predictions}

    return draw.stored("congater", method, compute)


def rival_record(study: Study, draw: Draw, method: str) -> dict[str, Any]:
    """`piano` has no `valid`, so it takes the settings of `drums-one-pair`, which also trains on one recorder."""

    def compute() -> dict[str, Any]:
        settings = None
        if draw.corpus.rows("valid").empty:
            settings = rival_record(study, study.draw("drums-one-pair"), method)["settings"]
        model, record = run_rival(method, draw.backbone, draw.corpus, settings)
        if method == "fine-tuning":
            torch.save(model.state_dict(), draw.file("rivals", "fine-tuning.pt"))
        return record

    return draw.stored("rivals", method, compute)


def own_head(study: Study) -> None:
    """The dial on a user's logistic head, over the seeds of each corpus."""
    for name in study.among(*ALL_CORPORA):
        lines = [logistic_line(draw) for draw in study.draws(name)]
        print_table(f"{name}: a user's logistic head, in % over {len(lines)} seeds", rows_by_omega(lines))


def own_models(study: Study) -> None:
    """The dial on a fully fine-tuned whisper-tiny, a logistic head on wav2vec2-base, and passt-mini from scratch."""
    line = fine_tuned_line(study, study.draw("drums-one-pair"))
    print_table("drums-one-pair: a fully fine-tuned whisper-tiny, in % on seed 0", rows_by_omega([line]))
    line = logistic_line(study.draw("snares", backbone=WAV2VEC2_BASE))
    print_table("snares: a logistic head on wav2vec2-base, in % on seed 0", rows_by_omega([line]))
    rows = compared(study, [study.draw("snares", backbone="passt-mini")], ["stored", "dial-off"])
    print_table("snares: passt-mini trained from scratch, accuracy in % on seed 0", rows)


def logistic_line(draw: Draw) -> list[dict[str, float]]:
    """The dial's figures for scikit-learn's default logistic regression on the top block's mean."""

    def compute() -> list[dict[str, float]]:
        model = UserModel(draw.backbone)
        train = draw.corpus.train
        model.head = logistic_head(outputs_for(model, train), train.labels)
        return along_the_dial(model, draw)

    return draw.stored("congater", "own-head", compute)


def fine_tuned_line(study: Study, draw: Draw) -> list[dict[str, float]]:
    """The dial's figures for the model that the rival "fine-tuning" chose."""

    def compute() -> list[dict[str, float]]:
        rival_record(study, draw, "fine-tuning")
        weights = torch.load(draw.file("rivals", "fine-tuning.pt"))
        classes, width = weights["head.weight"].shape
        model = UserModel(draw.backbone).with_head(torch.nn.Linear(width, classes))
        model.load_state_dict(weights)
        return along_the_dial(model, draw)

    return draw.stored("congater", "own-fine-tuned", compute)


def along_the_dial(model: UserModel, draw: Draw) -> list[dict[str, float]]:
    """Wrap and fit the model as a user would, and sweep `test`. Its probes are cross-validated there."""
    corpus = draw.corpus
    domain = corpus.domain
    classifier = model.as_classifier(corpus.labels)
    congater.wrap_transformer(classifier.backbone, [domain], head="head")
    congater.fit(classifier, corpus.manifest, group="source", seed=0, progress=False)
    options: dict[str, Any] = {"omegas": OWN_HEAD_OMEGAS, "metric": "accuracy", "progress": False}
    if corpus.rows("train")[domain].nunique() == 1:  # its dial hides nothing, so probes would only cost time
        options["probe"] = None
    result = congater.sweep(classifier, corpus.manifest, group="source", **options)
    names = {
        f"omega[{domain}]": "ω",
        f"accuracy[{domain} unseen]": "Unseen",
        f"accuracy[{domain} seen]": "Seen",
        f"leakage[{domain}]": "Leakage",
        f"chance[{domain}]": "Its chance",
        f"removed[{domain}]": "Removed",
    }
    return result.table.filter(list(names)).rename(columns=names).to_dict("records")
