"""Probes learn from the right clips, and intervals count the right units."""

import pytest
import torch

from congater_audio.measures.folds import Sources, cross_validation, has_few_examples, splits_without_values, transfer
from congater_audio.measures.intervals import bootstrap_interval, mean_interval
from congater_audio.measures.leakage import leakage, share_removed


def stay_whole(units, folds):
    return not any(torch.isin(units[scored], units[learnt]).any() for learnt, scored in folds.splits)


def test_a_probe_from_another_split_is_scored_on_shared_values_only():
    codes = torch.tensor([2, 5, 0, -1, 0, 2, -1, 0, 2, 7])
    ((learnt, scored),) = transfer(codes, Sources.listed(10), torch.arange(10) >= 4).splits
    assert (learnt.tolist(), scored.tolist()) == ([4, 5, 7, 8], [0, 2])


@pytest.mark.parametrize("numbers", [False, True])
def test_folds_keep_groups_whole_and_score_each_clip_once(numbers):
    groups = torch.arange(60) // 5
    folds = cross_validation((groups % 3)[:, None].float() if numbers else groups % 3, Sources.listed(60, groups), 0)
    assert sorted(folds.scored_rows.tolist()) == list(range(60))
    assert stay_whole(groups, folds) and not folds.divides_a_group


def test_only_a_values_only_group_is_split_and_then_by_files():
    files = torch.arange(120) // 3
    groups = files // 4
    codes = torch.where(groups == 0, 2, groups % 2)
    folds = cross_validation(codes, Sources.listed(120, groups, files), 0)
    assert folds.divides_a_group and stay_whole(files, folds)
    assert stay_whole(torch.where(groups == 0, -files - 1, groups), folds)
    assert all(2 in codes[learnt] for learnt, _ in folds.splits)


@pytest.mark.parametrize("grouped", [False, True])
def test_copies_of_a_recording_are_no_leakage(grouped):
    torch.manual_seed(0)
    z = torch.randn(80, 96).repeat(3, 1) + 20
    codes = torch.randint(2, (80,)).repeat(3)
    z += 1e-6 * torch.randn_like(z)  # as from batches of other sizes
    assert Sources.of(z).is_copy.tolist() == [False] * 80 + [True] * 160
    reading = leakage(z, codes, groups=codes if grouped else None, probe="linear")
    assert reading.value < 0.65 and not reading.is_clear


def test_a_copy_in_the_training_split_is_not_learnt_from():
    torch.manual_seed(0)
    z = torch.randn(160, 96)
    codes = torch.randint(2, (160,))
    assert leakage(z[:80], codes[:80], learn=(z, codes), probe="linear").value < 0.65


def test_extra_clips_are_learnt_from_unless_their_group_is_scored():
    groups = torch.tensor([0, 1, 2, 3, 3, 4, 5]).repeat_interleave(5)
    extra = torch.arange(35) >= 20
    assert has_few_examples(groups % 2, groups) and not has_few_examples(torch.arange(35) % 2, groups)
    folds = cross_validation(groups % 2, Sources.listed(35, groups), 0, extra)
    assert stay_whole(groups, folds)
    for learnt, scored in folds.splits:
        assert learnt[extra[learnt]].tolist() == [*range(25, 35)]
        assert not extra[scored].any()


@pytest.mark.parametrize("crossed", [False, True])
def test_neither_a_value_nor_a_group_is_both_learnt_and_scored(crossed):
    device = torch.arange(240) % 8
    groups = torch.arange(240) // 8 if crossed else torch.arange(240) % 24
    splits = splits_without_values(device, Sources.listed(240, groups), 4, 0)
    for learnt, scored in splits:
        assert not torch.isin(device[scored], device[learnt]).any()
        assert not torch.isin(groups[scored], groups[learnt]).any()
    assert sum(len(split.scored) for split in splits) == (60 if crossed else 240)


@pytest.mark.parametrize(
    "interval", [mean_interval, lambda values, groups: bootstrap_interval(lambda rows: values[rows].mean(), groups, 0)]
)
def test_copies_within_a_group_do_not_narrow_an_interval(interval):
    values = torch.linspace(0, 1, 30)
    groups = torch.arange(30)
    alone = interval(values, groups)
    assert alone == pytest.approx((0.39, 0.61), abs=0.02)
    assert interval(values.repeat(9), groups.repeat(9)) == pytest.approx(alone, abs=1e-5)


def test_one_group_does_not_make_an_interval_a_point():
    values = torch.linspace(0, 1, 30)
    assert bootstrap_interval(lambda rows: values[rows].mean(), torch.zeros(30), 0) == pytest.approx(
        (0.39, 0.61), abs=0.02
    )


def test_no_more_than_all_is_removed():
    assert share_removed(0.9, 0.7, 0.5) == pytest.approx(0.5) and share_removed(0.6, 0.3, 0.5) == 1
