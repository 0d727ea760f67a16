"""What `adapt` gains for new recorders, and what it costs the others, with all dials up at once."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from accuracy import judged, our_record
from study import Draw, Study
from tables import Row, mean_and_interval, print_table

import congater_audio as congater

CORPORA = ("drums", "drums-one-pair", "snares", "one-mic", "emotions")
ADAPTED_RECORDERS = 3
MOST_UNLABELLED_CLIPS = 200
CERTAIN_LOG_ODDS = 1e4


@dataclass(frozen=True)
class Offer:
    """What `adapt` is given of each new recorder's clips in `test`."""

    title: str
    labelled: bool
    share_of_classes: float


OFFERS = {
    "labelled": Offer("One labelled clip a class", labelled=True, share_of_classes=1),
    "unlabelled": Offer("Unlabelled clips", labelled=False, share_of_classes=1),
    "labelled-third": Offer("Labelled, a third of the classes", labelled=True, share_of_classes=1 / 3),
    "unlabelled-third": Offer("Unlabelled, a third of the classes", labelled=False, share_of_classes=1 / 3),
}


def new_recorders(study: Study) -> None:
    """`adapt` for up to three new recorders, with labels and without, over the seeds of each corpus."""
    for name in study.among(*CORPORA):
        draws = study.draws(name)
        rows = [summary(draws, offer_name) for offer_name in OFFERS]
        print_table(f"{name}: accuracy in % and gains in points, over {len(draws)} seeds", rows)


def summary(draws: list[Draw], offer_name: str) -> Row:
    """One offer's row. Every gain is against the run before `adapt`, on the same clips."""
    offer = OFFERS[offer_name]
    tables = []
    for draw in draws:
        before = judged([draw], [our_record(draw, "stored")])
        after = draw.stored("congater", f"adapt-{offer_name}", partial(adapted, draw, offer))
        tables.append(before.merge(pd.DataFrame(after), on="path"))
    clips = pd.concat(tables, ignore_index=True)
    clips["right after"] = (clips["guess"] == clips["label"]).astype(int)
    clips["gain"] = clips["right after"] - clips["right"]
    clips["gain if told"] = (clips["guess if told"] == clips["label"]) - clips["right after"]

    own = clips[clips["adapted"]]
    never_adapted = clips[~clips["adapted"] & ~clips["seen"]]
    return {
        "Given": offer.title,
        "Adapted recorders": mean_and_interval(own, "right after"),
        "Their gain": mean_and_interval(own, "gain", sign="+"),
        "On classes not given": mean_and_interval(own[~own["class given"]], "gain", sign="+"),
        "More if told the recorder": mean_and_interval(own, "gain if told", sign="+"),
        "The training's recorders": mean_and_interval(clips[clips["seen"]], "gain", sign="+"),
        "Recorders never adapted": mean_and_interval(never_adapted, "gain", sign="+"),
    }


def adapted(draw: Draw, offer: Offer) -> dict[str, list[object]]:
    """Adapt the run to the new recorders, and classify `test`.

    A source whose label was given is not scored, on any recorder. Clips that were given without labels are scored.
    """
    corpus = draw.corpus
    test = corpus.rows("test")
    rng = np.random.default_rng(0)
    new_values = sorted(test.loc[~test["seen"], corpus.domain].unique())
    recorders = rng.permutation(new_values)[:ADAPTED_RECORDERS].tolist()
    classes = rng.permutation(corpus.labels)[: round(offer.share_of_classes * len(corpus.labels))]

    # In one random order of sources, so that recorders that heard the same sounds are given the same ones.
    sources = rng.permutation(sorted(test["source"].unique()))
    shuffled = test.set_index("source").loc[sources].reset_index()
    available = shuffled[shuffled["label"].isin(classes)]

    classifier, _ = draw.trained()
    scored = test
    for recorder in recorders:
        given = available[available[corpus.domain] == recorder]
        if offer.labelled:
            given = given.drop_duplicates("label")
            classifier.adapt(corpus.files(given), name=recorder, labels=given["label"].tolist())
            scored = scored[~scored["source"].isin(given["source"])]
        else:
            classifier.adapt(corpus.files(given[:MOST_UNLABELLED_CLIPS]), name=recorder)

    all_up = dict.fromkeys(recorders, 1.0)
    scored = scored.assign(guess=guesses(classifier, draw, scored, all_up))
    for recorder in recorders:
        own = scored[scored[corpus.domain] == recorder]
        scored.loc[own.index, "guess if told"] = guesses(told(classifier, recorder), draw, own, all_up)

    scored["adapted"] = scored[corpus.domain].isin(recorders)
    scored["class given"] = scored["label"].isin(classes)
    return scored[["path", "guess", "guess if told", "adapted", "class given"]].fillna("").to_dict("list")


def told(classifier: congater.AudioClassifier, recorder: str) -> congater.AudioClassifier:
    """A copy that takes every clip for this recorder's."""
    sure = copy.deepcopy(classifier)
    sure.backbone.congater_embedding.gate(recorder, "recorder").route_bias[0] += CERTAIN_LOG_ODDS
    return sure


def guesses(
    classifier: congater.AudioClassifier, draw: Draw, rows: pd.DataFrame, omega: dict[str, float]
) -> list[str | None]:
    """The label that the classifier gives each row, with these dials changed."""
    with classifier.use_omega(omega):
        predictions = classifier.predict(draw.corpus.files(rows))
    return [prediction.label for prediction in predictions]
