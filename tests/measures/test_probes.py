"""The probes are as strong as scikit-learn's."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from congater_audio.measures.leakage import leakage
from congater_audio.measures.probes import PROBES, ProbeProblem, answers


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
    return leakage(z[600:], codes[600:], learn=(z[:600], codes[:600]), probe=probe).value


def theirs(estimator, z, codes):
    fitted = make_pipeline(StandardScaler(), estimator).fit(z[:600].double().numpy(), codes[:600].numpy())
    return balanced_accuracy_score(codes[600:].numpy(), fitted.predict(z[600:].double().numpy()))


@pytest.mark.parametrize("padding", [0, 600])
def test_the_linear_probe_matches_logistic_regression_also_with_fewer_clips_than_features(padding):
    z, codes = faint_leak()
    z = torch.cat([z, z @ torch.randn(17, padding)], 1)
    reference = theirs(LogisticRegression(class_weight="balanced", max_iter=5000, tol=1e-6), z, codes)
    assert reference > 0.6
    assert ours(["linear"], z, codes) == pytest.approx(reference, abs=0.005)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("leak", [faint_leak, exclusive_or])
def test_the_two_layer_probe_is_no_weaker_than_mlp_classifier(leak):
    reference = theirs(MLPClassifier(max_iter=2000, learning_rate_init=3e-3, random_state=0), *leak())
    assert ours(["two_layer"], *leak()) >= reference - 0.01


def test_the_linear_probe_misses_a_nonlinear_leak():
    assert ours(["linear"], *exclusive_or()) < 0.6


def test_the_papers_probe_misses_a_faint_leak_and_finds_a_plain_one_in_a_large_corpus():
    assert ours("paper", *faint_leak()) < 0.4
    codes = torch.arange(10_000) % 2
    z = torch.randn(10_000, 32) + 2 * codes[:, None] - 1
    assert leakage(z[:500], codes[:500], learn=(z[500:], codes[500:]), probe="paper").value > 0.95


def test_whitening_finds_a_leak_that_a_large_shared_direction_hides():
    torch.manual_seed(0)
    codes = torch.randint(2, (2600,))
    z = torch.randn(2600, 1) + 1e-3 * (0.2 * torch.randn(2600, 6) + torch.eye(6)[codes])
    assert ours(["linear"], z, codes) < 0.7
    assert ours(["whitened_linear"], z, codes) > 0.99


def test_whitening_does_not_blow_rounding_errors_up_into_noise():
    torch.manual_seed(0)
    codes = torch.randint(2, (2600,))
    narrow = torch.randn(2600, 2) * (1 + 2 * codes[:, None])
    wide = narrow @ torch.randn(2, 200) + 1
    assert ours(["whitened_two_layer"], wide, codes) > ours(["two_layer"], narrow, codes) - 0.03


def test_folds_of_unlike_shapes_learn_together_but_nothing_from_each_other():
    z, codes = exclusive_or()
    other = 100 * z * (torch.arange(6) < 4) + 7
    folds = [
        ProbeProblem(z[:600], codes[:600], z[1100:]),
        ProbeProblem(other[600:1100], 9 - codes[600:1100], other[1100:2000]),
    ]
    same, opposite = answers(PROBES["converged"], folds, 0)["two_layer"].split(1500)
    assert (same == codes[1100:]).float().mean() > 0.9 and (opposite == 9 - codes[1100:2000]).float().mean() > 0.9


def test_numbers_are_scored_by_the_share_of_their_variance_that_is_explained():
    torch.manual_seed(0)
    z = torch.randn(1000, 8)
    age = 40 + 10 * (z[:, :1] + torch.randn(1000, 1))
    age[::10] = torch.nan
    reading = leakage(z, age)
    assert reading.value == pytest.approx(0.5, abs=0.05) and reading.is_clear
    assert not leakage(z[:, 1:], age).is_clear
