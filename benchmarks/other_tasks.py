"""Tags and numbers on unseen microphones: the run that `train` stores, beside a linear head on the top block."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from clips import Corpus
from sklearn.base import BaseEstimator
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import average_precision_score, mean_absolute_error
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from study import Draw, Study
from tables import print_table
from user_model import UserModel, outputs_for

RIDGES = np.logspace(-2, 4, 13)  # chosen among by leaving out one training clip at a time
OURS = "`train`, as stored"

Figures = dict[str, dict[str, float]]
"""For each method, its score on the unseen microphones and on the seen one."""


def tags_and_numbers(study: Study) -> None:
    """The piano's pitch as a number, and a snare's drum and stroke as two tags, over the seeds."""
    for name in study.among("piano"):
        seeds = [draw.stored("congater", "numbers", partial(pitch_errors, draw)) for draw in study.draws(name)]
        print_means("piano: mean absolute error of the pitch, in semitones", seeds)
    for name in study.among("snares"):
        seeds = [draw.stored("congater", "tags", partial(tag_precisions, draw)) for draw in study.draws(name)]
        print_means("snares: mean average precision of the tags, in %", seeds)


def print_means(title: str, seeds: list[Figures]) -> None:
    """Print each method's mean scores over the seeds."""
    means = pd.concat(pd.DataFrame(figures).T for figures in seeds).groupby(level=0, sort=False).mean()
    rows = [{"Method": method, **scores.map("{:.1f}".format)} for method, scores in means.iterrows()]
    print_table(f"{title}, over {len(seeds)} seeds", rows)


def pitch_errors(draw: Draw) -> Figures:
    """A class of `piano` is named by its MIDI number, which is the number to predict."""
    corpus = draw.corpus
    test = corpus.rows("test")
    classifier, _ = draw.trained("--regression")
    ours = np.array([prediction.value for prediction in classifier.predict(corpus.files(test))])

    pitches = corpus.table["label"].astype(float)
    head, test_embeddings = head_on_top_block(draw, RidgeCV(RIDGES), pitches)
    answers = {OURS: ours, "A ridge head on the top block": head.predict(test_embeddings)}
    return scored(answers, pitches, test, mean_absolute_error)


def tag_precisions(draw: Draw) -> Figures:
    """A class of `snares` is named as `14d_brush_sb`. Its first part is one tag, and its last part another."""
    parts = draw.corpus.table["label"].str.split("_")
    cells = "drum-" + parts.str[0] + ";stroke-" + parts.str[-1]
    tags = cells.str.get_dummies(";")
    test = draw.corpus.rows("test")
    classifier, _ = relabelled(draw, cells).trained("--multi-label")
    predictions = classifier.predict(draw.corpus.files(test))
    ours = pd.DataFrame([prediction.scores for prediction in predictions])[tags.columns].to_numpy()

    head, test_embeddings = head_on_top_block(draw, OneVsRestClassifier(LogisticRegression(max_iter=2000)), tags)
    answers = {OURS: ours, "A logistic head on the top block": head.decision_function(test_embeddings)}
    return scored(answers, tags, test, lambda truth, scores: 100 * average_precision_score(truth, scores))


def relabelled(draw: Draw, labels: pd.Series) -> Draw:
    """The same clips with other labels, in a table among the results."""
    folder = draw.file("congater", f"{draw.corpus.folder.name}-relabelled")
    folder.mkdir(parents=True, exist_ok=True)
    paths = [file.resolve() for file in draw.corpus.files(draw.corpus.table)]
    table = draw.corpus.table.assign(path=paths, label=labels).drop(columns="seen")
    table.to_csv(folder / "manifest.csv", index=False)
    return replace(draw, corpus=Corpus(folder))


def head_on_top_block(draw: Draw, head: BaseEstimator, targets: pd.DataFrame) -> tuple[Pipeline, np.ndarray]:
    """The head fitted on the standardised embeddings of `train`, and the embeddings of `test`."""
    model = UserModel(draw.backbone)
    train = draw.corpus.train
    pipeline = make_pipeline(StandardScaler(), head)
    pipeline.fit(outputs_for(model, train).numpy(), targets.loc[train.table.index])
    return pipeline, outputs_for(model, draw.corpus.test).numpy()


def scored(
    answers: dict[str, np.ndarray], targets: pd.DataFrame, test: pd.DataFrame, metric: Callable[..., float]
) -> Figures:
    """Score each method's answers for the rows of `test`."""
    truth = targets.loc[test.index].to_numpy()
    seen = test["seen"].to_numpy()
    figures = {}
    for method, answer in answers.items():
        figures[method] = {
            "Unseen": float(metric(truth[~seen], answer[~seen])),
            "Seen": float(metric(truth[seen], answer[seen])),
        }
    return figures
