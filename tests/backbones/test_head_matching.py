"""A fine-tuned head is kept where it plainly fits, replaced where it plainly does not, and otherwise refused."""

from types import SimpleNamespace

import pytest

from congater_audio.backbones.head_matching import CLASSES, NUMBERS, TAGS, head_labels
from congater_audio.errors import InputError

AUDIOSET = ["Dog", "Rain", *(f"sound {number}" for number in range(525))]


def match(head_names, problem_type, labels, task):
    config = SimpleNamespace(id2label=dict(enumerate(head_names)), problem_type=problem_type)
    return head_labels(config, labels, multi_label=task == TAGS, regression=task == NUMBERS)


@pytest.mark.parametrize(
    ("head_names", "problem_type", "labels", "task", "expected"),
    [
        (["Rain", "Dog"], None, ["dog", "rain"], CLASSES, ["rain", "dog"]),
        (["Dog bark", "Rain", "Bell"], CLASSES, ["dog_bark", "rain"], CLASSES, ["dog_bark", "rain", "Bell"]),
        (["a", "A"], None, ["A", "a"], CLASSES, ["a", "A"]),
        (["-1", "1"], None, ["1", "-1"], CLASSES, ["-1", "1"]),
        (["LABEL_0", "LABEL_1"], None, ["1", "0"], CLASSES, ["0", "1"]),
        (["LABEL_0"], None, ["age"], NUMBERS, ["age"]),
        (["LABEL_0"], NUMBERS, ["age"], NUMBERS, ["age"]),
        (["Age"], NUMBERS, ["age"], NUMBERS, ["age"]),
        (["Dog", "Rain"], TAGS, ["rain"], TAGS, ["Dog", "rain"]),
        (AUDIOSET, None, ["dog", "rain"], TAGS, ["dog", "rain", *AUDIOSET[2:]]),
    ],
)
def test_a_head_that_plainly_fits_is_kept_in_its_own_order(head_names, problem_type, labels, task, expected):
    assert match(head_names, problem_type, labels, task) == expected


@pytest.mark.parametrize(
    ("head_names", "problem_type", "labels", "task"),
    [
        (["dog", "rain"], None, ["kick", "snare"], CLASSES),
        (["dog", "rain"], CLASSES, ["dog", "rain"], TAGS),
        (["dog", "rain"], None, ["age"], NUMBERS),
        (["LABEL_0", "LABEL_1"], None, ["kick", "snare", "tom"], CLASSES),
        (AUDIOSET, None, ["dog", "rain"], CLASSES),
    ],
)
def test_a_head_for_another_task_is_not_kept(head_names, problem_type, labels, task):
    assert match(head_names, problem_type, labels, task) == []


@pytest.mark.parametrize(
    ("head_names", "problem_type", "labels", "task", "cause"),
    [
        (["dog", "rain"], None, ["dog", "rain"], TAGS, "no problem_type"),
        (["arousal", "valence"], None, ["arousal", "valence"], NUMBERS, "no problem_type"),
        (["LABEL_0", "LABEL_1"], None, ["dog", "rain"], CLASSES, "which is which"),
        (["dog", "rain"], None, ["0", "1"], CLASSES, "which is which"),
        (["dog", "rain"], None, ["dog", "rain", "rian"], CLASSES, "not 'rian'"),
        (["Dog", "Rain"], None, ["dog", "DOG"], CLASSES, "both match 'Dog'"),
        (["age"], NUMBERS, ["years"], NUMBERS, "predicts 'age'"),
    ],
)
def test_a_doubtful_head_is_refused(head_names, problem_type, labels, task, cause):
    with pytest.raises(InputError, match=cause):
        match(head_names, problem_type, labels, task)
