"""`fit` on any wrapped model and loader."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F
import transformers

from congater_audio import InputError, TrainingError, embed, fit, fit_task, sweep, wrap_transformer
from congater_audio.gates.equalizer import BandShift
from congater_audio.hooks.weights import backbone_state
from congater_audio.labels import pair_weights
from congater_audio.runtime import clips as clip_tables
from congater_audio.wrapper.controller import Purpose
from congater_audio.wrapper.controls import controller_of
from congater_audio.wrapper.wrapping import add_gate
from tests.backbones.tiny_models import noise, tiny_config
from tests.evaluation.toys import WIDTH, OnlyFeatures, Toy, clips, loader, toy

pytestmark = pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")
QUICK = {"epochs": 1, "seed": 0, "progress": False}


def gates(model, domain=None):
    return torch.cat([weight.detach().flatten() for weight in model.gate_parameters(domain)])


def matrices(model, domain):
    """These change through learning alone, while `fit` sets the biases before it starts."""
    return torch.cat([weight.detach().flatten() for weight in model.gate_parameters(domain) if weight.ndim == 2])


def taught(columns, domains=("device",)):
    model = toy(domains)
    fit_task(model, loader(columns, shuffle=True), epochs=10, lr=1e-2, seed=0, progress=False)
    return model


@pytest.mark.parametrize("objective", ["robust", "paper"])
def test_frozen_training_leaves_omega_zero_bit_for_bit(objective):
    torch.manual_seed(0)
    config = tiny_config("wav2vec2-conformer", num_labels=3)  # its BatchNorm would drift in train mode
    bare = transformers.Wav2Vec2ConformerForSequenceClassification(config).eval()
    model = wrap_transformer(copy.deepcopy(bare), ["device"]).train()
    columns = {"input_values": noise(12, 2000), "labels": torch.arange(12) % 3, "device": torch.arange(12) % 2}
    before = matrices(model, "device")
    fit(model, loader(columns, 6), objective=objective, **QUICK)

    assert model.training and all(weight.requires_grad for weight in model.parameters())
    assert model.get_omega() == {"device": 0}
    assert not torch.equal(matrices(model, "device"), before)
    assert torch.equal(model.eval()(columns["input_values"]).logits, bare(columns["input_values"]).logits)
    assert all(torch.equal(tensor, bare.state_dict()[name]) for name, tensor in backbone_state(model).items())


def test_joint_training_changes_the_backbone():
    model = toy()
    before = model.encoder.layers[0].linear1.weight.clone()
    fit(model, loader(clips()), mode="joint", **QUICK)
    assert not torch.equal(model.encoder.layers[0].linear1.weight, before)


def test_trained_gates_draw_the_devices_together_and_keep_the_task():
    columns = clips(256)
    new = clips(256, seed=1)
    model = taught(columns)
    fit(model, loader(columns, shuffle=True), epochs=15, lr=2e-2, seed=0, progress=False)
    gaps = []
    for omega in (0, 1):
        with torch.no_grad(), model.use_omega(device=omega):
            logits, z = embed(model, new["frames"])
        gaps.append((z[new["device"] == 0].mean(0) - z[new["device"] == 1].mean(0)).norm() / z.std(0).norm())
        assert (logits.argmax(1) == new["label"]).float().mean() > 0.9
    assert gaps[1] < 0.7 * gaps[0]


def test_three_domains_with_unknown_values_all_learn():
    domains = ("device", "place", "speaker")
    columns = clips(128, device=2, place=3, speaker=4)
    columns["device"][:32] = -1  # a whole batch
    columns["place"][::3] = -1
    model = toy(domains)
    before = {domain: matrices(model, domain) for domain in domains}
    history = fit(model, loader(columns), **QUICK | {"epochs": 2})
    assert [history[-1][f"chance[{domain}]"] for domain in domains] == [1 / 2, 1 / 3, 1 / 4]
    assert all(math.isfinite(history[-1][f"adversary[{domain}]"]) for domain in domains)  # despite the unknown values
    assert all(not torch.equal(matrices(model, domain), before[domain]) for domain in domains)
    assert gates(model).isfinite().all()


def test_only_the_named_domains_learn():
    model = toy(["device", "place"])
    before = gates(model, "place")
    fit(model, loader(clips()), domains=["device"], **QUICK)
    assert torch.equal(gates(model, "place"), before)


def test_progress_shows_accuracy_and_each_adversary_beside_chance(capsys):
    columns = clips(device=2, place=4)
    columns["[red]place"] = columns.pop("place")
    fit(toy(["device", "[red]place"]), loader(columns), epochs=2)
    (last,) = (line for line in capsys.readouterr().err.splitlines() if "epoch 2/2" in line)
    assert re.search(r"epoch 2/2: .*accuracy [\d.]+%", last)
    assert re.search(r"device adversary [\d.]+% \(chance 50.0%\)", last)
    assert re.search(r"\[red\]place adversary [\d.]+% \(chance 25.0%\)", last)
    fit(toy(), loader(columns), **QUICK)
    assert capsys.readouterr().err == ""


def test_a_seed_repeats_the_training_and_spares_the_callers_random_state():
    first = toy()
    second = toy()
    state = torch.get_rng_state()
    for model in (first, second):
        fit(model, loader(clips(), shuffle=True), **QUICK)
    assert torch.equal(gates(first), gates(second))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_non_finite_loss_stops_training_with_finite_weights():
    columns = clips()
    model = toy()
    columns["frames"][40] = torch.nan
    with pytest.raises(TrainingError, match=r"non-finite.*Check the inputs"):
        fit(model, loader(columns), **QUICK)
    assert gates(model).isfinite().all()


def changed(**changes):
    return loader({key: value for key, value in (clips() | changes).items() if value is not None})


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (changed(), {"domains": ["mic"]}, "known domains are: device"),
        (changed(), {"domains": "device"}, "bare string"),
        (changed(), {"epochs": 0}, "epochs must be"),
        (changed(), {"lr": float("nan")}, "lr must be"),
        (changed(), {"mode": "both"}, '"frozen" or "joint"'),
        (changed(), {"epoch": 3}, "No objective has a setting epoch"),
        (changed(), {"augment": torch.neg}, "whose gates"),
        (changed(), {"class_weights": [1, 2]}, "3 numbers"),
        (changed(), {"metric": "mean_average_precision"}, "does not fit"),
        (changed(), {"forward": lambda model, batch: model(batch["frames"])}, r"must return \(logits, embedding\)"),
        (changed(), {"forward": lambda model, batch: (None, batch["frames"][0])}, "4 embeddings for 32 clips"),
        (changed(device=None), {}, "no entry 'device'"),
        (changed(device=["phone"] * 96), {}, "Number its values"),
        (changed(device=torch.rand(96)), {}, "one whole number a clip"),
        (changed(device=torch.arange(96) * 10**6), {}, "from 0 to 99999"),
        (changed(device=torch.arange(96) % 2 - 1), {}, "fewer than two known values"),
        (changed(label=None), {}, "target="),
        (changed(label=torch.arange(96) % 4), {}, "class 3, but the model has 3 outputs"),
        (changed(label=torch.rand(96)), {"metric": F.l1_loss}, "Pass loss="),
        (changed(frames=None), {}, "Cannot match"),
        ([], {}, "no batches"),
        (iter([clips()]), {}, "read only once"),
        ([tuple(clips().values())], {}, "must be dicts"),
        (loader(clips(), None), {}, "Batch the clips"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(batches, options, message):
    model = toy()
    before = gates(model)
    with pytest.raises(InputError, match=message):
        fit(model, batches, **QUICK | options)
    assert torch.equal(gates(model), before)


def test_a_bare_model_is_refused():
    with pytest.raises(InputError, match="wrap_transformer"):
        fit(Toy(), loader(clips()))


def test_tables_past_the_limits_are_refused_before_they_are_made(monkeypatch):
    tags = (torch.rand(96, 3, generator=torch.Generator().manual_seed(0)) > 0.5).float()
    monkeypatch.setattr(clip_tables, "MAX_CELLS", 200)
    with pytest.raises(InputError, match="targets need 96 × 3"):
        fit(toy(), changed(label=tags), **QUICK)


def test_padding_changes_neither_training_nor_sweep():
    mask = torch.arange(4) < (1 + torch.arange(96) % 4)[:, None]
    results = []
    for filler in (0.0, 9.0):
        columns = clips() | {"attention_mask": mask}
        model = toy()
        columns["frames"][~mask] = filler
        fit(model, loader(columns), **QUICK)
        table = sweep(model, loader(columns), omegas=[1], probe=None, progress=False).table
        results.append((gates(model), table[["accuracy", "fidelity"]].to_numpy().tolist()))
    torch.testing.assert_close(*results)


def test_a_mask_that_the_model_does_not_take_is_pointed_out():
    with pytest.warns(UserWarning, match="takes no argument 'mask'"):
        fit(toy(), changed(mask=torch.ones(96, 4, dtype=torch.bool)), **QUICK)


def test_labels_that_are_not_the_target_never_reach_the_model():
    model = wrap_transformer(transformers.Wav2Vec2ForSequenceClassification(tiny_config("wav2vec2")), ["device"])
    columns = {"input_values": noise(6, 2000), "labels": torch.full((6,), 7), "device": torch.arange(6) % 2}
    assert "accuracy" not in fit(model, loader(columns), target=None, **QUICK)[-1]


def test_unlabelled_clips_of_a_new_microphone_train_the_gates():
    trained = []
    for colour in (0, 2):
        columns = clips(device=3)
        model = toy()
        new = columns["device"] == 2
        columns["label"][new] = -1
        columns["frames"][new, :, -1] += colour
        assert fit(model, loader(columns), **QUICK)[-1]["chance[device]"] == 1 / 3
        trained.append(matrices(model, "device"))
    assert trained[0].isfinite().all() and not torch.allclose(*trained)


def test_a_conditional_adversary_spares_a_label_that_its_domain_is_tied_to():
    columns = clips(192, device=30)
    columns["device"] = 10 * columns["label"] + columns["device"] % 10  # each class has ten recorders of its own
    model = taught(columns)
    losses = {}
    for conditional in ((), ("device",)):
        gated = copy.deepcopy(model)
        options = {"epochs": 15, "strength": 10, "class_weights": "balanced", "metric": "balanced_accuracy"}
        history = fit(gated, loader(columns, shuffle=True), conditional=conditional, **QUICK | options)
        with gated.use_omega(device=1):
            losses[conditional] = F.cross_entropy(gated(columns["frames"]), columns["label"]).item()
    assert history[-1]["chance[device]"] == 1 / 30 and history[-1]["balanced_accuracy"] > 0.9
    assert losses["device",] < losses[()]


def test_a_headless_encoder_is_held_near_its_own_embedding():
    columns = clips(192)
    del columns["label"]
    model = toy(classes=0)
    fit(model, loader(columns, shuffle=True), **QUICK | {"epochs": 15})
    result = sweep(model, loader(columns), omegas=[1], probe=None, progress=False)
    assert result.metric is None
    assert result.table["fidelity"][0] == pytest.approx(1) and 0.6 < result.table["fidelity"][1] < 1


def test_a_model_with_only_extract_features_works_through_forward():
    model = wrap_transformer(OnlyFeatures().eval(), ["device"])
    readout = torch.eye(WIDTH)[:, :3]

    def forward(model, batch):
        embedding = model.extract_features(batch["frames"])[0].mean(1)
        return embedding @ readout, embedding

    with pytest.raises(InputError, match=r"has no forward\. Pass forward="):
        fit(model, loader(clips()), **QUICK)
    fit(model, loader(clips()), forward=forward, **QUICK)
    table = sweep(model, loader(clips()), forward=forward, omegas=[1], probe=None, progress=False).table
    assert table["accuracy"][0] > 0.9 and table["fidelity"][1] < 1


def test_a_loss_and_a_metric_of_ones_own_serve_regression():
    def mean_error(outputs, targets):
        return (outputs - targets).abs().mean()

    columns = clips()
    model = toy(classes=2)
    columns["label"] = columns["frames"].mean(1)[:, :2] * 3 - 1
    options = {"loss": F.mse_loss, "metric": mean_error}
    history = fit(model, loader(columns), **options, **QUICK | {"epochs": 5, "strength": 0})
    assert history[-1]["loss"] < history[0]["loss"] and "mean_error" in history[-1]
    table = sweep(model, loader(columns), omegas=[1], probe=None, progress=False, **options).table
    expected = mean_error(embed(model, columns["frames"])[0], columns["label"]).item()
    assert table["mean_error"][0] == pytest.approx(expected, rel=1e-4)


def test_named_groups_count_as_numbered_ones_and_entries_that_are_not_needed_may_be_anything():
    groups = torch.arange(96) // 4
    embeddings = []
    odd = {"group": [f"patient {int(group)}" for group in groups], "place": ["hall"] * 96}
    for batches in (changed(group=groups), changed(**odd), changed(group=torch.ones(96, 2).long())):
        model = toy(["device", "place"])
        fit(model, batches, domains=["device"], objective="linear", progress=False)
        model.set_omega(device=1)
        embeddings.append(embed(model, clips()["frames"])[1])
    torch.testing.assert_close(embeddings[0], embeddings[1])
    assert not torch.allclose(embeddings[2], embed(toy(), clips()["frames"])[1], atol=0.1)


def test_a_fit_that_fails_leaves_the_gates_that_were_there():
    model = toy()
    batches = changed(device=torch.zeros(96).long())
    fit(model, batches, augment={"device": lambda x: x + torch.randn(len(x), 1, WIDTH)}, progress=False)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(TrainingError, match="non-finite"):
        fit(model, batches, augment={"device": lambda x: x * torch.nan}, progress=False)
    torch.testing.assert_close(model.state_dict(), before)


def test_fit_passes_over_adapted_dials():
    model = toy()
    add_gate(model, "phone", BandShift(WIDTH, -1), "input")
    controller_of(model).purposes["phone"] = Purpose("adapted")
    fit(model, loader(clips()), objective="linear", progress=False)
    assert list(model.congater_embedding.domains) == ["device"]


@pytest.mark.parametrize(
    "labels", [torch.arange(12) // 4, torch.linspace(20.5, 70, 12)[:, None]], ids=["classes", "age"]
)
def test_every_pair_of_label_and_domain_weighs_the_same(labels):
    weights = pair_weights(labels, torch.tensor([0, 0, 0, 1, 0, 0, 1, 1, 0, 1, 1, 1]))
    assert (weights * 3).tolist() == pytest.approx([2, 2, 2, 6, 3, 3, 3, 3, 6, 2, 2, 2])
