"""The solver of depths, and the gate that passes their evidence to a user's own head."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch.testing import assert_close

import congater_audio as ca
from congater_audio.methods import compensating
from congater_audio.methods.depths.examples import LabelledSample
from congater_audio.runtime import clips as clips_module
from congater_audio.runtime.collected import Collected
from congater_audio.solvers.depth_choice import Examples, choose_depths
from congater_audio.solvers.readout import Moments, clip_sums
from congater_audio.tasks.classes import Classification
from tests.training.two_depths import (
    BANDS,
    CLASSES,
    LOUD,
    SOUNDS,
    TopListener,
    accuracy,
    colour,
    heard,
    joined,
    recolour,
    recorded,
    wrapped,
)

UNSEEN = joined(*(recorded(60, colour(seed), seed=seed) for seed in range(10, 20)))


def kinds(model):
    return (
        [gate.kind for gate in model.congater_embedding.gates.values()] if hasattr(model, "congater_embedding") else []
    )


def blind(train, model=None, **options):
    model = model or wrapped()
    ca.fit(model, train if isinstance(train, list) else [train], augment={"device": recolour}, seed=0, **options)
    return model.cpu()


def test_the_regression_is_scikit_learns_on_standardised_features():
    generator = torch.Generator().manual_seed(0)
    features = 100 + torch.randn(50, 7, generator=generator).double() * torch.logspace(-2, 2, 7)
    labels = torch.randn(50, 3, generator=generator).double()
    halves = [clip_sums(features[rows], labels[rows], torch.ones(25)) for rows in (slice(25), slice(25, None))]
    moments = Moments.of(halves[0] + halves[1], torch.zeros(7, 7))
    standardised = (features - features.mean(0)) / features.std(0, correction=0)
    expected = Ridge(alpha=0.3 * 50).fit(standardised, labels).predict(standardised)
    predicted = (features - moments.mean) @ moments.regression(0.3) + moments.label_mean
    assert_close(predicted, torch.tensor(expected), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("signals", "chosen"), [((0, 0, 1), 2), ((0, 1, 0), 1), ((3, 3, 3), 1)])
def test_the_depth_that_tells_the_task_is_chosen_and_no_more_blocks_run_for_a_tie(signals, chosen):
    classes = torch.arange(200) % 4
    labels = F.one_hot(classes).float()
    noise = torch.randn(200, 3, 4, generator=torch.Generator().manual_seed(0))
    depths = 3 * torch.tensor(signals)[:, None] * labels[:, None] + noise
    if len(set(signals)) == 1:
        depths = depths[:, :1].repeat(1, 3, 1)

    def losses(scores):
        return F.cross_entropy(scores, classes, reduction="none")

    recipe = choose_depths(Examples([depths], labels, torch.ones(200), torch.arange(200) // 40, losses)).recipe
    assert recipe.depths[-1] == chosen and recipe.weights[-1] > 0.45 * recipe.weights.sum()


@pytest.mark.parametrize("norm", [False, True])
def test_unseen_recorders_gain_with_omega_and_the_known_one_loses_nothing(norm):
    model = blind(recorded(120), wrapped(norm=norm))
    assert torch.equal(model(UNSEEN["mel"]), TopListener(norm=norm)(UNSEEN["mel"]))
    line = [accuracy(model, UNSEEN, device=omega) for omega in (0, 0.5, 1)]
    assert line[0] < 0.7 and line[0] + 0.05 < line[1] < line[2] and line[2] > 0.95
    assert all(accuracy(model, recorded(300, seed=1), device=omega) >= 0.99 for omega in (0.5, 1))


def test_the_gate_changes_only_what_the_head_reads():
    model = blind(recorded(120))
    with model.use_omega(device=1):
        moved = ca.embed(model, UNSEEN["mel"])[1] - UNSEEN["mel"].mean(2) * LOUD
    weight = model.head.weight.detach()
    unread = moved - moved @ weight.pinverse() @ weight
    assert moved.norm() > 100 and unread.norm() < 1e-3 * moved.norm()


def test_with_several_recorders_the_projection_erases_behind_the_gate():
    train = joined(*(recorded(60, colour(seed, 1.5), seed=seed, device=seed) for seed in range(4)))
    model = blind(train)
    assert kinds(model) == ["depth", "projection"]
    assert accuracy(model, UNSEEN, device=1) > accuracy(model, UNSEEN, device=0) + 0.2
    later = joined(*(recorded(60, colour(seed, 1.5), seed=seed + 5, device=seed) for seed in range(4)))
    table = ca.sweep(model, [later], omegas=[1], probe="linear", progress=False).table
    assert table["leakage[device]"].iloc[0] > 0.95 and table["removed[device]"].iloc[-1] > 0.55


def test_depths_that_do_not_help_are_not_read_and_the_dial_says_so(capsys):
    model = wrapped()
    ca.fit(model, [recorded(120)], augment={"device": lambda mel: mel + 0.01 * torch.randn_like(mel)}, seed=0)
    said = capsys.readouterr().err
    assert "does nothing" in said and "did not clearly help" in said and kinds(model) == []


def test_a_head_that_knows_more_than_few_clips_can_teach_is_left_alone():
    """The head has not learnt these clips, and on them it beats what they teach, though not on their copies."""
    model = blind(recorded(18, spread=2.2))
    clean = recorded(600, spread=2.2, seed=1)
    assert accuracy(model, clean, device=1) >= accuracy(model, clean, device=0) - 0.01


def test_classes_that_the_clips_lack_keep_their_logits():
    model = blind(recorded(120, classes=4))
    with model.use_omega(device=1):
        gated = model(UNSEEN["mel"])
    plain = model(UNSEEN["mel"])
    assert (gated - plain)[:, :4].abs().mean() > 1
    assert_close(gated[:, 4:], plain[:, 4:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_tags_and_numbers_gain_too(task):
    """Some numbers are in the thousands and some below 1, so that nothing may assume a unit."""
    scale, offset = torch.full((CLASSES,), 12.0), -6
    if task == "regression":
        scale, offset = torch.tensor([5000.0, 5000, 5000, 1, 1, 1]), 5000

    def clips(count, seed):
        amounts = torch.rand(count, CLASSES, generator=torch.Generator().manual_seed(seed))
        if task == "multi_label":
            amounts = (amounts > 0.6).float()
        label = amounts if task == "multi_label" else scale * amounts + offset
        return {"mel": heard(amounts @ SOUNDS, seed, 0.1), "label": label, "device": torch.zeros(count).long()}, amounts

    model = wrapped()
    weight = scale[:, None] * (SOUNDS * LOUD).pinverse().T
    model.head.load_state_dict({"weight": weight, "bias": torch.full((CLASSES,), float(offset))})
    blind(clips(200, 0)[0], model, task=task)
    later, amounts = clips(200, 1)
    errors = []
    for omega in (0, 1):
        with model.use_omega(device=omega):
            outputs = model(later["mel"] + colour(3)[:, None])
        guesses = outputs.sigmoid() if task == "multi_label" else (outputs - offset) / scale
        errors.append((guesses - amounts).abs().mean())
    assert errors[1] < 0.15 and errors[1] < errors[0] / 2


def test_clips_beyond_the_sample_are_learnt_from_too(monkeypatch):
    monkeypatch.setattr(compensating, "SAMPLED_CLIPS", 60)
    batches = [recorded(30, 0.2 * seed * LOUD, seed=seed) for seed in range(8)]
    gate = blind(batches).congater_embedding.gate("device", "depth")
    assert gate.depths[0] == 0
    assert_close(gate.mean[:BANDS], joined(*batches)["mel"].mean((0, 2)), atol=1e-4, rtol=0)


def test_unlabelled_clips_are_passed_over():
    train = recorded(150)
    train["label"][:30] = -1
    train["mel"][:30] = recorded(30, 5 * SOUNDS.roll(1, 0))["mel"]
    assert accuracy(blind(train), UNSEEN, device=1) > 0.95


def error_rate(logits, targets):
    return (logits.argmax(1) != targets).float().mean()


def test_a_metric_that_is_better_when_lower_does_not_turn_the_verdict():
    assert accuracy(blind(recorded(120), metric=error_rate), UNSEEN, device=1) > 0.95


def test_a_class_of_weight_zero_is_still_recognised():
    model = blind(recorded(120), class_weights=[1, 1, 1, 1, 1, 0])
    assert kinds(model) == ["depth"] and accuracy(model, recorded(120, seed=1), device=1) > 0.95


def test_a_callers_inference_mode_is_lifted():
    model = wrapped()
    with torch.inference_mode():
        ca.fit(model, [recorded(120)], augment={"device": recolour}, seed=0)
    assert accuracy(model.cpu(), UNSEEN, device=1) > 0.95


def test_a_head_without_weights_gets_a_gate_too():
    class Headless(TopListener):
        def __init__(self):
            super().__init__()
            self.linear, self.head = self.head, torch.nn.LogSoftmax(-1)

        def forward(self, mel):
            return self.head(self.linear(self.block(mel.transpose(1, 2)).mean(1)))

    model = ca.wrap_transformer(Headless().eval(), ["device"], blocks=["block"], dim=BANDS, head="head")
    assert accuracy(blind(recorded(120), model), UNSEEN, device=1) > 0.95


@pytest.mark.parametrize(("recorders", "kind"), [(1, "shrinkage"), (3, "projection")])
def test_a_sample_that_misses_the_few_labels_still_gives_a_dial(monkeypatch, recorders, kind):
    monkeypatch.setattr(compensating, "SAMPLED_CLIPS", 90)
    monkeypatch.setattr(clips_module, "sample_size", lambda _: 90)
    batches = [recorded(30, colour(seed % recorders), seed=seed, device=seed % recorders) for seed in range(6)]
    for batch in (batches[0], *batches[2:]):
        batch["label"][:] = -1
    assert kinds(blind(batches, objective="linear")) == [kind]


@pytest.mark.parametrize(("third_code", "holds_out_values"), [(2, True), (-1, False)])
def test_unknown_codes_are_no_third_value_to_hold_out(third_code, holds_out_values):
    device = torch.tensor([0, 1, third_code]).repeat_interleave(12)
    sample = Collected(36, {}, {"label": torch.arange(36) % CLASSES, "device": device})
    labelled = LabelledSample.of(Classification("label", CLASSES), sample, [], ["device"], [])
    assert labelled.holds_out_values == holds_out_values


@pytest.mark.parametrize("domains", [("device", "speaker"), ("speaker", "device")])
@pytest.mark.parametrize("recorders", [1, 2])
def test_the_depth_gate_that_has_learnt_from_copies_acts_last(domains, recorders):
    parts = [recorded(60, colour(seed, 3), seed=seed, device=seed % recorders) for seed in range(6)]
    model = blind(joined(*parts) | {"speaker": torch.arange(360) // 60}, wrapped(domains))
    depth_gates = [key for key in model.congater_embedding.gates if key.endswith("depth")]
    assert depth_gates == ["for_speaker:depth", "for_device:depth"]


def test_a_head_that_ends_in_a_softmax_loses_nothing_on_the_known_recorder():
    bare = TopListener().eval()
    bare.head = torch.nn.Sequential(bare.head, torch.nn.Softmax(-1))
    model = blind(recorded(120), ca.wrap_transformer(bare, ["device"], blocks=["block"], dim=BANDS, head="head"))
    assert accuracy(model, recorded(300, seed=1), device=1) >= 0.98
