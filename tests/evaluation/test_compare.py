"""The dial beside its baselines."""

import pandas as pd
import pytest
import torch

from congater_audio import InputError
from congater_audio.eraser import DomainEraser
from congater_audio.evaluation import comparing
from congater_audio.evaluation.tables import TextTable
from congater_audio.measures.folds import Sources
from congater_audio.measures.verification import equal_error_rate
from congater_audio.workflows.compare import compare

QUICKLY = {"omegas": [1], "probe": "linear", "folds": 3, "progress": False}


def voices(speakers=12, clips=360):
    """Four directions hold the word, twenty the voice, and four loud ones neither."""
    torch.manual_seed(0)
    speaker, word = torch.arange(clips) % speakers, torch.randint(4, (clips,))
    z = torch.cat([4 * torch.randn(clips, 4), 4 * torch.eye(4)[word], 0.5 * torch.randn(speakers, 20)[speaker]], 1)
    return z + 0.3 * torch.randn(clips, 28), word, speaker


@pytest.fixture(scope="module")
def result():
    z, word, speaker = voices()
    z[:, -1] = 3 * (speaker % 2) + 0.4 * torch.randn(len(z))
    domain = pd.DataFrame({"speaker": speaker, "a_b": speaker % 2})
    return compare(z.numpy(), word, domain, eraser=DomainEraser(open_channels=3), **QUICKLY)


def test_on_new_speakers_the_dial_removes_what_leace_does_not(result):
    rows = result.table.set_index("method")
    assert list(rows.index) == ["no gate", "dial", "LEACE", "LEACE + LDA", "principal axes", "centring"]
    assert rows["chance[speaker]"].eq(0.25).all() and rows["needs_domain"].tolist() == [False] * 5 + [True]
    assert rows.loc["LEACE", "removed[speaker]"] < 0.1 and rows.loc["dial", "removed[speaker]"] > 0.4
    assert rows.loc["dial", "score"] > 0.9 and rows.loc["principal axes", "score"] < 0.5
    assert rows.loc["no gate", "equal_error_rate[speaker]"] < 0.02 < rows.loc["dial", "equal_error_rate_low[speaker]"]
    for name, domain in (("score", ""), ("leakage", "[speaker]")):
        assert rows[name + domain].between(rows[f"{name}_low{domain}"], rows[f"{name}_high{domain}"]).all()


def test_an_attribute_of_the_speaker_is_learnt_from_other_speakers(result):
    assert result.table["leakage[a_b]"][0] > 0.7 and "Probes for a_b also learn" in result.notes[-1]


def test_the_files(result, tmp_path):
    written = {path.suffix: path for path in result.save(tmp_path)}
    assert set(written) == {".csv", ".md", ".tex", ".png", ".pdf", ".html"}
    pd.testing.assert_frame_equal(pd.read_csv(written[".csv"]), result.table, check_dtype=False, atol=1e-5)
    assert all(r"leakage of a\_b" in written[suffix].read_text("utf-8") for suffix in (".md", ".tex"))
    assert "centring (needs the test's domain)" in written[".md"].read_text("utf-8")


def test_users_text_is_escaped_in_tables():
    table = TextTable("", ["a|b", "$x_1$"], [["[\\input{x}]", "5% & <b>\n"]])
    assert table.markdown().splitlines()[::2] == [r"| a\|b | \$x\_1\$ |", r"| \[\\input{x}\] | 5% \& \<b\>  |"]
    assert r"{[}\textbackslash{}input\{x\}{]} & 5\% \& \textless{}b\textgreater{}  \\" in table.latex()


@pytest.mark.parametrize("crossed", [False, True])
def test_neither_a_value_nor_a_group_is_both_learnt_and_tested(crossed):
    device = torch.arange(240) % 8
    groups = torch.arange(240) // 8 if crossed else torch.arange(240) % 24
    splits = comparing._without_values(device, Sources.listed(240, groups), 4, 0)
    assert not any(torch.isin(one[test], one[train]).any() for train, test in splits for one in (device, groups))
    assert sum(len(test) for _, test in splits) == (60 if crossed else 240)


def test_with_few_values_groups_are_left_out_and_copies_are_no_leakage():
    z, word, _ = voices(speakers=1, clips=90)
    found = compare(z.repeat(3, 1), word.repeat(3), torch.randint(2, (90,)).repeat(3), **QUICKLY)
    assert "whole groups" in found.notes[0] and "180 clips repeat" in found.notes[-1]
    assert found.table["removed[domain]"].isna().all() and "no clear leakage" in found.verdict[0]
    assert not found.table.filter(like="equal_error").size


@pytest.mark.parametrize("metric", ["r_squared", "mean_average_precision"])
def test_numbers_and_tags_are_scored(metric):
    z, word, speaker = voices(speakers=3, clips=150)
    y = word if metric == "r_squared" else torch.eye(4)[word]
    found = compare(z, y, speaker, regression=metric == "r_squared", keep={"odd": word % 2}, **QUICKLY)
    assert found.metric == metric and found.table[["score", "readable[odd]"]][:2].gt(0.6).all().all()


def test_the_equal_error_rate_of_a_count_by_hand():
    trials = torch.tensor([[0.9, 0.1, 0.8, 0.2, 0.7, 0.3, 0.6, 0.4], [1, 0, 1, 0, 0, 1, 1, 0]]).T
    assert equal_error_rate(trials, torch.arange(8)) == 0.25


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": torch.full((360, 4), torch.nan)}, "X cannot be used"),
        ({"y": None}, "needs a task"),
        ({"y": [0, 1]}, "for 360 clips"),
        ({"y": [0] * 360}, "Too few clips have a label"),
        ({"domain": range(360)}, "No fold has two values"),
        ({"folds": 1}, "from 2"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        compare(**dict(zip(["X", "y", "domain"], voices(), strict=True)) | QUICKLY | change)
