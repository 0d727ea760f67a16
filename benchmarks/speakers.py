"""How much of new speakers the dial removes, how evenly, and what else it keeps.

The speaker's probes learn on some words of the new speakers and are scored on others, so they never meet a clip that
the gates were fitted on. Leakage is that of the best of `sweep`'s four probes.
"""

from functools import partial
from typing import Any

import pandas as pd
import torch
from clips import Corpus, batches_of
from study import Draw, Study
from tables import print_table, rows_by_omega
from torch import Tensor

import congater_audio as congater

OMEGAS = (0.0, 0.25, 0.5, 0.75, 0.9, 1.0)
Batches = list[dict[str, Tensor]]


def new_speakers(study: Study) -> None:
    """The speaker's dial of the default run, on `commands` and `emotions`."""
    print_lines(study, "commands")
    print_lines(study, "emotions")


def unnamed_content(study: Study) -> None:
    """The same when the run is trained without labels, or for another task than emotion."""
    print_lines(study, "commands", "--no-labels")
    print_lines(study, "emotions", "--no-labels")
    print_lines(study, "emotions", "--label", "sentence")
    print_lines(study, "emotions", "--label", "sentence", "--keep", "label")


def print_lines(study: Study, name: str, *options: str) -> None:
    """Print one corpus's figures for the run that `train` gives with these options."""
    if not study.among(name):
        return
    measure = {"commands": on_commands, "emotions": on_emotions}[name]
    result_name = "".join(["speakers", *options])
    lines = [draw.stored("congater", result_name, partial(measure, draw, options)) for draw in study.draws(name)]
    print_table(f"{' '.join([name, *options])}: in % over {len(lines)} seeds", rows_by_omega(lines))


def on_commands(draw: Draw, options: tuple[str, ...]) -> list[dict[str, float]]:
    """The speaker's probes learn on the task's words. The other words stand for whatever else a user wants."""
    classifier, _ = draw.trained(*options)
    other_words = Corpus(draw.corpus.folder, "other_words.csv")
    task_test = batches(draw.corpus, draw.corpus.rows("test"))
    other_train = batches(other_words, other_words.rows("train"))
    other_test = batches(other_words, other_words.rows("test"))

    figures = speaker_figures(classifier, task_test, other_test)
    figures["Other words"] = content_read(classifier, other_train, other_test)
    return figures.to_dict("records")


def on_emotions(draw: Draw, options: tuple[str, ...]) -> list[dict[str, float]]:
    """The speaker's probes learn on five sentences and are scored on the other five, and the other way round."""
    classifier, _ = draw.trained(*options)
    corpus = draw.corpus
    test = corpus.rows("test")
    in_first_half = test["sentence"].str.startswith("a")
    first_half = batches(corpus, test[in_first_half])
    second_half = batches(corpus, test[~in_first_half])
    train = batches(corpus, corpus.rows("train"))

    forwards = speaker_figures(classifier, first_half, second_half)
    backwards = speaker_figures(classifier, second_half, first_half)
    figures = (forwards + backwards) / 2
    figures["Emotion"] = content_read(classifier, train, first_half + second_half)
    return figures.to_dict("records")


def batches(corpus: Corpus, rows: pd.DataFrame) -> Batches:
    """The rows with their speaker, and their label as `content`. Speakers have the same codes in every split."""
    clips = corpus.decoded(rows)
    speakers = sorted(corpus.table["speaker"].unique())
    speaker_codes = torch.tensor([speakers.index(speaker) for speaker in rows["speaker"]])
    return batches_of(clips.waveforms, speaker=speaker_codes, content=clips.labels)


def speaker_figures(classifier: congater.AudioClassifier, learning: Batches, scored: Batches) -> pd.DataFrame:
    """The speaker's leakage at each ω, and the share that is gone of what lay above chance."""
    table = probed(classifier, learning, scored)
    leakage = table["leakage[speaker]"]
    chance = table["chance[speaker]"]
    above_chance = (leakage - chance).clip(lower=0)
    removed = 1 - above_chance / above_chance[0]
    if above_chance[0] == 0:  # there was nothing to remove
        removed[:] = float("nan")
    return pd.DataFrame({"ω": OMEGAS, "Speaker": leakage, "Its chance": chance, "Removed": removed})


def content_read(classifier: congater.AudioClassifier, learning: Batches, scored: Batches) -> pd.Series:
    """The balanced accuracy of a new linear probe for the label, at each ω."""
    return probed(classifier, learning, scored, keep=["content"], probe=None)["readable[content]"]


def probed(classifier: congater.AudioClassifier, learning: Batches, scored: Batches, **options: Any) -> pd.DataFrame:
    """The table of a sweep whose probes learn on `learning`."""
    result = congater.sweep(
        classifier, scored, learning, omegas=OMEGAS, target=None, probe_within=False, progress=False, **options
    )
    return result.table
