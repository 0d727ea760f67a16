"""Kept columns, labels that are numbers, and domains cut into bins."""

import numpy as np
import pandas as pd
import pytest
import torch

from congater_audio.data.dataset import Annotations, Vocabulary
from congater_audio.data.manifest import read_manifest
from congater_audio.errors import InputError

NAN = float("nan")


def frame(**columns):
    rows = len(next(iter(columns.values())))
    return pd.DataFrame({"path": [f"{row}.wav" for row in range(rows)], "split": "train", **columns})


def batch(manifest):
    return Annotations(manifest, Vocabulary.of(manifest))[:]


@pytest.mark.parametrize(
    "cells",
    [
        [1.5, None, -2, 1000],
        ["1,5", "NA", "\N{MINUS SIGN}2", "1000,000"],
        ["\uff11.\uff15", "#N/A", "-2.0", "1E3"],
        ["1.5", "", "-2", "1,000.0"],
        ["1,5", "", "-2", "1.000,0"],
        ["1,5", "", "-2", "1\N{NARROW NO-BREAK SPACE}000"],
    ],
)
def test_numbers_as_people_type_them(cells):
    manifest = read_manifest(frame(age=cells, mood=cells), label="age", regression=True, keep=["mood"])
    for key in ("label", "mood"):
        torch.testing.assert_close(batch(manifest)[key], torch.tensor([[1.5], [NAN], [-2], [1000]]), equal_nan=True)
    assert Vocabulary.of(manifest).labels == ("age",)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1,500", "2,250", "7"], "decimals or thousands: '1,500'"),
        (["1,5", "2.5", "7"], "decimals or thousands"),
        (["1", "31 years", "inf"], r"'31 years' \(row 1\); 'inf' \(row 2\)"),
        (["1", "1e99", "2"], r"'1e99' \(row 1\)"),
    ],
)
def test_unclear_numbers_are_refused(cells, message):
    with pytest.raises(InputError, match=message):
        read_manifest(frame(label=cells), regression=True)


@pytest.mark.parametrize("label", ["sentence", None])
def test_a_kept_column_called_label_does_not_become_the_task(label):
    table = frame(label=["sad", "", "calm"], sentence=["a", "b", "a"], mood=["x", "y", ""])
    manifest = read_manifest(table, label=label, keep=["label", "mood", "Mood"])
    found = {key: codes.tolist() for key, codes in batch(manifest).items()}
    assert manifest.keep == ("keep:label", "mood")
    assert found == {"keep:label": [1, -1, 0], "mood": [0, 1, -1]} | ({"label": [0, 1, 0]} if label else {})
    assert read_manifest(table, keep=["label"]).keep == ()


@pytest.mark.parametrize("sign", ".,")
def test_decimals_need_their_option_unless_they_are_few_names(sign):
    ages = [f"{20 + row}{sign}5" for row in range(24)]
    with pytest.raises(InputError, match=r"24 different decimal.*regression=True"):
        read_manifest(frame(label=ages))
    with pytest.raises(InputError, match=r"bins=\{'age': 5\}"):
        read_manifest(frame(age=ages), ["age"], label=None)
    as_names = read_manifest(frame(label=ages, age=ages), ["age"], multi_label=False, bins={"age": 0})
    assert as_names.table["label"].tolist() == as_names.table["age"].tolist() == ages
    versions = ["1.0", "1.1", "1.10", "2.0"] * 6
    assert read_manifest(frame(label=versions, app=versions), ["app"]).table["app"].tolist() == versions


def test_one_mistyped_cell_does_not_turn_numbers_into_classes():
    with pytest.raises(InputError, match=r"'#DIV/0!' \(row 4\)"):
        read_manifest(frame(mood=["0.1", "0.2", "0.3", "0.4", "#DIV/0!"]), label=None, keep=["mood"])


def test_bins_are_cut_at_the_training_rows_quantiles_and_can_be_reused():
    table = frame(age=[*range(10, 70, 10), None, 5, 999], split=["train"] * 7 + ["test"] * 2)
    manifest = read_manifest(table, ["age"], label=None, bins={"Age": 3})
    assert manifest.bins == {"age": (30, 50)}
    assert Vocabulary.of(manifest).domains["age"] == ("1: under 30", "2: 30 to 50", "3: from 50")
    assert batch(manifest)["age"].tolist() == [0, 0, 1, 1, 2, 2, -1, 0, 2]
    other = read_manifest(frame(age=[49.9, 50]), ["age"], label=None, bins=manifest.bins)
    assert other.table["age"].tolist() == ["2: 30 to 50", "3: from 50"]
    assert read_manifest(frame(age=[0] * 9 + [4]), ["age"], label=None, bins={"age": 10**9}).bins == {"age": (4,)}


def test_a_made_split_spreads_a_numeric_label():
    table = read_manifest(frame(label=np.arange(140) / 4).drop(columns="split"), regression=True).table
    test = table.index[table["split"] == "test"]
    assert np.bincount(test // 28).tolist() == [4] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bins": {"label": 2}}, "'label' is none"),
        ({"bins": {"age": 1}}, "a count from 2"),
        ({"bins": {"age": [5, 3]}}, "rising edges"),
        ({"bins": {"age": 2}}, "under two different numbers"),
        ({"keep": ["age"]}, "both kept and removed"),
        ({"keep": "mood"}, "list of column names"),
        ({"keep": ["mood"]}, r"no column 'mood' \(check keep=\)"),
        ({"regression": True, "label": None}, "needs a label"),
    ],
)
def test_unusable_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        read_manifest(frame(label=[1, 2], age=[3, 3]), ["age"], **options)


def test_many_whole_numbers_are_refused_until_their_kind_is_declared():
    years = list(range(1950, 1980))
    table = frame(year=years)
    with pytest.raises(InputError, match=r"30 different whole.*kinds=\{'year': 'numbers'\}"):
        read_manifest(table, label=None, keep=["year"])
    assert batch(read_manifest(table, label="year"))["label"].tolist() == list(range(30))  # as pitches are classes
    for options, key in (({"label": None, "keep": ["year"]}, "year"), ({"label": "year"}, "label")):
        assert batch(read_manifest(table, kinds={"Year": "numbers"}, **options))[key][:, 0].tolist() == years
        assert batch(read_manifest(table, kinds={"Year": "classes"}, **options))[key].tolist() == list(range(30))


def test_codes_a_few_whole_numbers_and_a_domains_ids_are_classes():
    table = frame(label=range(50), hertz=[440, 880] * 25, speaker=range(1000, 6000, 100))
    manifest = read_manifest(table, ["speaker"], keep=["hertz"])
    assert [len(codes.unique()) for codes in batch(manifest).values()] == [50, 50, 2]
    assert manifest.numeric == {}
