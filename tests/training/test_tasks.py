"""Telling the task from its targets, and its losses and scores."""

import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from congater_audio import InputError
from congater_audio.tasks import choice
from congater_audio.tasks.scores import score_head

LOGITS = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
CLASSES = torch.tensor([0, 0, 0, 1, 2, -1])
ONE_HOT = torch.eye(3)[[0, 0, 0, 1, 2, 1]]
TAGS = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 1, 1], [1, 0, 0], [-1, -1, -1]])


def make_task(key, targets, logits, **options):
    return choice.make_task(key, targets, logits, choice.TaskOptions(**options))


@pytest.mark.parametrize(
    ("targets", "options", "kind", "metric"),
    [
        (CLASSES % 3, {}, "single_label", "accuracy"),
        (CLASSES, {}, "single_label", "balanced_accuracy"),
        (CLASSES, {"metric": "accuracy"}, "single_label", "accuracy"),
        (ONE_HOT, {"multi_label": False}, "single_label", "accuracy"),
        (ONE_HOT, {"multi_label": True}, "multi_label", "mean_average_precision"),
        (TAGS, {}, "multi_label", "mean_average_precision"),
        (TAGS > 0, {}, "multi_label", "mean_average_precision"),
        (LOGITS, {"loss": F.mse_loss}, "custom", "task_loss"),
    ],
)
def test_clear_targets_give_their_task(targets, options, kind, metric):
    task = make_task("label", targets, LOGITS, **options)
    assert (task.kind, task.metric_name) == (kind, metric)
    assert task.loss(LOGITS, task.targets(targets)).isfinite()


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (ONE_HOT, {}, "Say which"),
        (LOGITS.softmax(1), {}, "Say which"),
        (TAGS, {"multi_label": False}, "exactly one 1"),
        (CLASSES, {"multi_label": True}, "rows of 0 and 1"),
        (CLASSES.float(), {}, "whole class numbers"),
        (TAGS[:, :2], {}, "for each of the logits"),
        (2 * TAGS, {}, "a 0 or 1"),
        (CLASSES, {"class_weights": "rare"}, '"balanced"'),
        (CLASSES, {"class_weights": "balanced", "loss": F.cross_entropy}, "your own loss="),
    ],
)
def test_unclear_targets_are_refused(targets, options, message):
    with pytest.raises(InputError, match=message):
        make_task("label", targets, LOGITS, **options)


@pytest.mark.parametrize("loss", [None, F.cross_entropy])
def test_unlabelled_clips_count_in_no_loss_or_score(loss):
    task = make_task("label", CLASSES, LOGITS, loss=loss, metric="balanced_accuracy")
    torch.testing.assert_close(task.loss(LOGITS, CLASSES), F.cross_entropy(LOGITS[:5], CLASSES[:5]))
    assert task.score(LOGITS, CLASSES) == pytest.approx(
        metrics.balanced_accuracy_score(CLASSES[:5], LOGITS[:5].argmax(1))
    )
    assert task.loss(LOGITS[5:], CLASSES[5:]) == 0


def test_balanced_weights_give_each_class_the_same_total():
    task = make_task("label", CLASSES, LOGITS, class_weights="balanced")
    expected = F.cross_entropy(LOGITS[:5], CLASSES[:5], weight=torch.tensor([1 / 3, 1, 1]))
    torch.testing.assert_close(task.loss(LOGITS, CLASSES), expected)


@pytest.mark.parametrize(("given", "weights"), [(None, [1.0, 1, 1]), ("balanced", [2 / 3, 3 / 2, 4])])
def test_tags_get_binary_cross_entropy_and_sigmoid_scores(given, weights):
    task = make_task("label", TAGS, LOGITS, class_weights=given)
    expected = F.binary_cross_entropy_with_logits(LOGITS[:5], TAGS[:5].float(), pos_weight=torch.tensor(weights))
    torch.testing.assert_close(task.loss(LOGITS, task.targets(TAGS)), expected)
    assert torch.equal(task.probabilities(LOGITS), LOGITS.sigmoid())


def test_mean_average_precision_is_scikit_learns_with_ties_and_unknown_tags():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 4, generator=generator).round(decimals=1)
    tags = torch.randint(-1, 2, (200, 4), generator=generator).float()
    tags[:, 3] = 0  # a tag that never occurs has no precision
    expected = [
        metrics.average_precision_score(truth[truth >= 0], scores[truth >= 0])
        for truth, scores in zip(tags.T[:3], logits.T[:3], strict=True)
    ]
    assert make_task("label", tags, logits).score(logits, tags) == pytest.approx(sum(expected) / 3)


@pytest.mark.parametrize(
    ("counts", "metric"),
    [([69, 31], "accuracy"), ([70, 30], "balanced_accuracy"), ([45, 45, 10], "balanced_accuracy"), ([9], "accuracy")],
)
def test_skewed_classes_are_scored_balanced(counts, metric):
    classes = torch.repeat_interleave(torch.tensor(counts))
    assert make_task("label", classes, LOGITS).metric_name == metric


@pytest.mark.parametrize(
    ("targets", "options", "expected"),
    [
        (CLASSES, {"metric": "accuracy"}, 3 / 5),
        (CLASSES, {"metric": "balanced_accuracy"}, 1 / 3),
        (TAGS, {}, (3 / 5 + 2 / 5 + 1 / 5) / 3),
        (LOGITS, {"kind": "regression"}, 0),
        (torch.tensor([[1.0], [2], [9]]).expand(3, 3), {"kind": "regression", "metric": "mean_absolute_error"}, 8 / 3),
    ],
)
def test_the_constant_answer_scores_as_counted_by_hand(targets, options, expected):
    task = make_task("label", targets, LOGITS, **options)
    assert task.constant_score(task.targets(targets)) == pytest.approx(expected, abs=1e-6)


def score_of(logits, targets, **options):
    task = make_task("label", targets, logits, **options)
    return score_head(task, logits, task.targets(targets))


@pytest.mark.parametrize(("metric", "expected"), [(None, 0.5), ("accuracy", 0.85)])
def test_a_head_that_always_answers_the_commonest_class_has_learnt_nothing(metric, expected):
    classes = (torch.arange(100) >= 85).long()
    lazy = score_of(torch.tensor([[3.0, 0]]).expand(100, 2), classes, metric=metric)
    assert lazy.value == lazy.constant == expected
    assert "learnt nothing" in lazy.learnt_nothing
    assert f"commonest class gets {expected:.1%}" in str(lazy)
    assert score_of(torch.eye(2)[classes], classes, metric=metric).learnt_nothing is None


def test_random_scores_for_rare_tags_are_not_taken_for_learning():
    generator = torch.Generator().manual_seed(0)
    tags = (torch.rand(60, 20, generator=generator) < 0.03).float()
    noise = torch.randn(60, 20, generator=generator)
    guessing = score_of(noise, tags, multi_label=True)
    assert guessing.low > guessing.constant
    assert guessing.may_be_luck
    assert not score_of(noise + 4 * tags, tags, multi_label=True).may_be_luck


@pytest.mark.parametrize("metric", ["r_squared", "mean_absolute_error"])
def test_numbers_are_judged_in_their_metrics_direction(metric):
    ages = torch.linspace(20, 60, 50)[:, None]
    assert not score_of(ages + 1, ages, kind="regression", metric=metric).may_be_luck
    assert score_of(ages.flip(0), ages, kind="regression", metric=metric).may_be_luck
