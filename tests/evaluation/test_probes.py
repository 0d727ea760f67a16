"""The probes are as strong as scikit-learn's, and learn from the right clips."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from congater_audio.evaluation import probes
from congater_audio.evaluation.intervals import bootstrap_interval, mean_interval
from congater_audio.evaluation.leakage import choose_folds
from congater_audio.evaluation.probes import linear_probe, on_whitened, paper_probe, two_layer_probe
from congater_audio.evaluation.retention import rebuilding_errors, share_kept


def faint_leak():
    """Four unequal values, in a small difference between correlated features of very different scales."""
    torch.manual_seed(0)
    codes = torch.multinomial(torch.tensor([6.0, 2, 1, 1]), 2600, replacement=True)
    z = torch.randn(2600, 16) + 2 * torch.eye(16)[codes] + 5 * torch.randn(2600, 1)
    return torch.cat([z * torch.logspace(-4, 1, 16) + 3, torch.ones(2600, 1)], 1), codes


def exclusive_or():
    torch.manual_seed(0)
    z = torch.randn(2600, 6)
    return z, (z[:, 0] * z[:, 1] > 0).long()


def ours(probe, z, codes):
    return choose_folds(codes[:600], codes[600:], None, 0).leakage(probe, z[:600], z[600:], 0)


def theirs(estimator, z, codes):
    fitted = make_pipeline(StandardScaler(), estimator).fit(z[:600].double().numpy(), codes[:600].numpy())
    return balanced_accuracy_score(codes[600:].numpy(), fitted.predict(z[600:].double().numpy()))


def test_the_linear_probe_matches_logistic_regression():
    reference = theirs(LogisticRegression(class_weight="balanced", max_iter=5000, tol=1e-8), *faint_leak())
    assert reference > 0.6
    assert ours(linear_probe, *faint_leak()) == pytest.approx(reference, abs=0.005)


@pytest.mark.parametrize("leak", [faint_leak, exclusive_or])
def test_the_two_layer_probe_is_no_weaker_than_mlp_classifier(leak):
    reference = theirs(MLPClassifier(max_iter=2000, random_state=0), *leak())
    assert ours(two_layer_probe, *leak()) >= reference - 0.01


def test_only_the_two_layer_probe_finds_a_nonlinear_leak():
    assert ours(linear_probe, *exclusive_or()) < 0.6
    assert ours(two_layer_probe, *exclusive_or()) > 0.9


def test_the_papers_probe_misses_a_faint_leak_and_finds_a_plain_one_in_a_large_corpus():
    assert ours(paper_probe, *faint_leak()) < 0.4
    codes = torch.arange(10_000) % 2
    z = torch.randn(10_000, 32) + 2 * codes[:, None] - 1
    assert choose_folds(codes, codes, None, 0).leakage(paper_probe, z, z, 0) > 0.95


def test_probes_are_scored_on_seen_values_only():
    protocol = choose_folds(torch.tensor([0, 2, -1, 0, 2]), torch.tensor([2, 5, 0, -1]), None, 0)
    ((taught, scored),) = protocol.folds
    assert (taught.tolist(), scored.tolist(), protocol.chance) == ([0, 1, 3, 4], [0, 2], 0.5)


def test_folds_keep_groups_whole_and_score_each_clip_once():
    groups = torch.arange(60) // 5
    protocol = choose_folds(None, groups % 3, groups, 0)
    assert sorted(protocol.scored_rows.tolist()) == list(range(60))
    assert not any(torch.isin(groups[scored], groups[taught]).any() for taught, scored in protocol.folds)


@pytest.mark.parametrize(
    "interval", [mean_interval, lambda values, groups: bootstrap_interval(lambda rows: values[rows].mean(), groups, 0)]
)
def test_copies_within_a_group_do_not_narrow_an_interval(interval):
    values, groups = torch.linspace(0, 1, 30), torch.arange(30)
    alone = interval(values, groups)
    assert alone == pytest.approx((0.39, 0.61), abs=0.02)
    assert interval(values.repeat(9), groups.repeat(9)) == pytest.approx(alone, abs=1e-5)


def test_whitening_finds_a_leak_that_a_large_shared_direction_hides():
    torch.manual_seed(0)
    codes = torch.randint(2, (2600,))
    z = torch.randn(2600, 1) + 1e-3 * (0.2 * torch.randn(2600, 6) + torch.eye(6)[codes])
    assert ours(linear_probe, z, codes) < 0.7
    assert ours(on_whitened(linear_probe), z, codes) > 0.99


def test_whitening_does_not_blow_rounding_errors_up_into_noise():
    torch.manual_seed(0)
    codes = torch.randint(2, (2600,))
    narrow = torch.randn(2600, 2) * (1 + 2 * codes[:, None])
    wide = narrow @ torch.randn(2, 200) + 1
    assert ours(on_whitened(two_layer_probe), wide, codes) > ours(two_layer_probe, narrow, codes) - 0.03


@pytest.mark.parametrize("rank", [3, 40])
def test_written_out_gradients_are_autograds_for_folds_of_unlike_shapes(rank):
    torch.manual_seed(0)
    lessons = [
        (torch.randn(clips, rank) @ torch.randn(rank, width) / rank**0.5, torch.arange(clips) % 7 % values)
        for clips, width, values in [(60, 40, 3), (53, 38, 2)]
    ]
    learner, rows = probes._TwoLayers(lessons), torch.stack([torch.arange(5, 50), torch.arange(45)])
    assert (learner.span is None) == (rank == 40)
    with torch.no_grad():
        learner.set_gradients(rows)
    parameters, loss = [weight.requires_grad_() for weight in learner.parameters], 0
    for fold, (x, codes) in enumerate(lessons):
        weights = 1 / torch.bincount(codes, minlength=3).clamp(min=1)
        loss += torch.nn.functional.cross_entropy(learner.logits(fold, x[rows[fold]]), codes[rows[fold]], weights)
    expected = torch.autograd.grad(loss, parameters)
    torch.testing.assert_close(tuple(weight.grad for weight in parameters), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("probe", [two_layer_probe, on_whitened(two_layer_probe)])
def test_folds_that_learn_together_learn_nothing_from_each_other(probe):
    z, codes = exclusive_or()
    same, opposite = probe([(z[:600], codes[:600]), (100 * z[600:1100] + 7, 1 - codes[600:1100])])
    assert (same(z[1100:]).argmax(1) == codes[1100:]).float().mean() > 0.9
    assert (opposite(100 * z[1100:] + 7).argmax(1) == codes[1100:]).float().mean() < 0.1


def test_kept_is_near_the_truth_with_as_many_directions_as_clips():
    torch.manual_seed(0)
    reference = torch.randn(100, 200) / torch.arange(1, 201)
    errors = rebuilding_errors(reference[:, :80], reference, [], torch.arange(100))
    assert 0.9 < share_kept(errors) < 1
