"""The dial beside its baselines."""

import re

import pandas as pd
import pytest
import torch

from congater_audio import InputError, audit
from congater_audio.eraser import DomainEraser
from congater_audio.evaluation.tables import TextTable
from congater_audio.measures.verification import equal_error_rate
from congater_audio.workflows.compare import compare
from tests.evaluation.test_audit import Forgetful
from tests.evaluation.toys import clips, loader

QUICKLY = {"omegas": [1], "probe": "linear", "folds": 3, "progress": False}


def voices(speakers=12, count=360):
    """Four directions hold the word, twenty the voice, and four loud ones neither."""
    torch.manual_seed(0)
    speaker = torch.arange(count) % speakers
    word = torch.randint(4, (count,))
    z = torch.cat([4 * torch.randn(count, 4), 4 * torch.eye(4)[word], 0.5 * torch.randn(speakers, 20)[speaker]], 1)
    return z + 0.3 * torch.randn(count, 28), word, speaker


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


def test_a_note_gives_the_leakage_that_an_audit_reads():
    torch.manual_seed(0)
    columns = clips(150, device=3)
    columns["frames"][..., 3:] += 3 * torch.randn(150, 1, 13)  # so that it matters how many clips a probe has
    audited = audit(Forgetful(kept=16), loader(columns), ["device"], target=None).table["leakage"].iloc[-1]
    compared = compare(columns["frames"].mean(1), columns["label"], {"device": columns["device"]}, **QUICKLY)
    here = compared.table["leakage[device]"][0]
    assert abs(here - audited) > 0.02
    (note,) = [note for note in compared.notes if "audit" in note]
    assert re.findall(r"\d+%?", note) == [f"{audited:.0%}", f"{here:.0%}", "120", "40"]


def test_the_open_directions_are_given_once(result):
    (note,) = [note for note in result.notes if "directions open" in note]
    assert "leaves 3 of 28 directions" in note


def test_a_task_that_cannot_be_learnt_is_named(result):
    z, _, speaker = voices(speakers=3, count=150)
    skewed_noise = (torch.arange(150) // 3 % 7 == 0).long()
    unlearnt = compare(z, skewed_noise, speaker, **QUICKLY)
    assert unlearnt.table["score_constant"].eq(0.5).all()
    assert "learnt nothing" in unlearnt.verdict[-1]
    assert "learnt nothing" not in result.verdict[-1] and "commonest class gets 25.0%" in result.verdict[0]


def test_saving_replaces_no_table_of_the_users(result, tmp_path):
    table = tmp_path / "compare.csv"
    table.write_text("path,label\n")
    with pytest.raises(InputError, match=r"compare\.csv"):
        result.save(tmp_path)
    assert list(tmp_path.iterdir()) == [table] and table.read_text() == "path,label\n"


def test_with_few_values_groups_are_left_out_and_copies_are_no_leakage():
    z, word, _ = voices(speakers=1, count=90)
    compared = compare(z.repeat(3, 1), word.repeat(3), torch.randint(2, (90,)).repeat(3), **QUICKLY)
    assert "whole groups" in compared.notes[0] and "180 clips repeat" in compared.notes[-1]
    assert compared.table["removed[domain]"].isna().all() and "no clear leakage" in compared.verdict[0]
    assert not compared.table.filter(like="equal_error").size


@pytest.mark.parametrize("metric", ["r_squared", "mean_average_precision"])
def test_numbers_and_tags_are_scored(metric):
    z, word, speaker = voices(speakers=3, count=150)
    y = word if metric == "r_squared" else torch.eye(4)[word]
    compared = compare(z, y, speaker, regression=metric == "r_squared", keep={"odd": word % 2}, **QUICKLY)
    assert compared.metric == metric and compared.table[["score", "readable[odd]"]][:2].gt(0.6).all().all()


def test_the_equal_error_rate_of_a_count_by_hand():
    trials = torch.tensor([[0.9, 0.1, 0.8, 0.2, 0.7, 0.3, 0.6, 0.4], [1, 0, 1, 0, 0, 1, 1, 0]]).T
    assert equal_error_rate(trials, torch.arange(8)) == 0.25


def test_minus_one_is_a_value_like_any_other():
    x, word, speaker = voices(3, 120)
    from_zero = compare(x, word, speaker, **QUICKLY)
    from_minus_one = compare(x, word - 1, speaker - 1, **QUICKLY)
    pd.testing.assert_frame_equal(from_minus_one.table, from_zero.table)


def test_tags_may_be_signs_and_years_need_their_kind():
    x, word, speaker = voices(3, 120)
    signs = compare(x, 2 * torch.eye(4)[word] - 1, speaker, **QUICKLY)
    assert signs.metric == "mean_average_precision"
    assert signs.table["score"][0] > 0.99
    years = (1900 + 5 * x[:, 0]).long()
    with pytest.raises(InputError, match="classes or measurements"):
        compare(x, years, speaker, **QUICKLY)
    numbers = compare(x, years, speaker, kinds={"y": "numbers"}, **QUICKLY)
    assert numbers.metric == "r_squared"
    assert numbers.table["score"][0] > 0.99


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
