"""The parts of the default objective, and what they achieve together."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

import congater_audio as ca
from congater_audio.backbones.depth_classifier import DepthClassifier
from congater_audio.gates.depth import DepthGate
from congater_audio.methods.block_training import BlockGateObjective
from congater_audio.solvers.neighbours import neighbour_leakage
from congater_audio.wrapper.controls import controller_of
from tests.training.small_training import Net, clips, fixed_batches, gated_net, shuffled, train


class NormedNet(Net):
    def __init__(self, noisy):
        super().__init__(noisy)
        self.norm = nn.LayerNorm(8)

    def forward(self, frames):
        tokens = self.stem(frames)
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(self.norm(tokens).mean(1))


@pytest.fixture
def few_clips_suffice(monkeypatch):
    monkeypatch.setattr("congater_audio.methods.block_gates.FEWEST_CLIPS", 24)


def starting_biases(model, **options):
    train("robust", model, fixed_batches(), lr=0, epochs=1, **options)
    return [block.congater.gate("device").bias.mean().item() for block in model.blocks]


def test_the_top_gates_start_closed_only_where_a_norm_follows():
    assert starting_biases(gated_net(kind=NormedNet, noisy=False), domains=["device"]) == [2, -2]
    assert starting_biases(gated_net(kind=NormedNet, noisy=False), domains=["device"], target=None) == [2, -2]
    assert starting_biases(gated_net(noisy=False)) == [2, 2]


def test_chosen_options_and_trained_gates_are_left_alone():
    chosen = gated_net(init_bias=4, normalize=False)
    assert starting_biases(chosen) == [4, 4]
    assert not chosen.blocks[0].congater.normalize
    trained = gated_net()
    nn.init.normal_(trained.blocks[0].congater.gate("device").weight)
    assert starting_biases(trained) == [5, 5]
    assert not trained.blocks[0].congater.normalize


def test_what_fit_chose_is_stored_with_the_gates(tmp_path):
    model = gated_net(noisy=False)
    frames = fixed_batches()[0]["frames"]
    train("robust", model, shuffled())
    model.set_omega(device=1)
    model.save_gates(tmp_path)
    assert model.blocks[0].congater.normalize
    assert torch.equal(ca.load_gates(ca.unwrap(gated_net(noisy=False)), tmp_path)(frames), model(frames))


@pytest.mark.parametrize("size", [1, 2])
def test_tiny_batches_train_to_finite_gates(size):
    model = gated_net(noisy=False)
    train("robust", model, torch.utils.data.DataLoader(clips(12), size), epochs=1)
    assert all(weight.isfinite().all() and weight.std() > 0 for weight in model.gate_parameters())


def test_block_gates_that_are_partly_on_leave_the_mean_embedding_in_place():
    model = gated_net(noisy=False)
    loader = fixed_batches(48)
    train("robust", model, loader, domains=["device"], lr=0.02)
    frames = torch.cat([batch["frames"] for batch in loader])

    def means_after_removing(kind):
        controller_of(model).remove_gates("device", kind)
        means = []
        for omega in (0.3, 0.55, 0.9, 1):
            with torch.no_grad(), model.use_omega(device=omega):
                means.append(ca.embed(model, frames)[1].mean(0))
        return torch.stack(means)

    recentred = means_after_removing("projection")
    drifting = means_after_removing("recentring")
    without_block_gates = means_after_removing("scaling")
    shifts_left = (recentred - without_block_gates).norm(dim=1)
    drifts = (drifting - without_block_gates).norm(dim=1)
    assert (shifts_left[:-1] < 0.02 * drifts[:-1]).all()
    assert torch.equal(recentred[-1], drifting[-1])


@pytest.mark.usefixtures("few_clips_suffice")
def test_gates_that_do_not_help_on_held_out_clips_stop_early_and_leave_the_closed_form(monkeypatch):
    model = gated_net(noisy=False)
    closed_form = gated_net(noisy=False)
    loader = fixed_batches(48)
    history = train("robust", model, loader, epochs=None, lr=0)
    monkeypatch.setattr("congater_audio.methods.block_gates.FEWEST_CLIPS", 10_000)
    assert ca.fit(closed_form, loader, progress=False) == []
    for one in (model, closed_form.cpu()):
        one.set_omega(device=1, location=0.5)
    assert len(history) == 3
    assert not model.gate_parameters()
    assert torch.equal(model(loader[0]["frames"]), closed_form(loader[0]["frames"]))


@pytest.mark.usefixtures("few_clips_suffice")
def test_gates_that_help_keep_their_best_epoch(monkeypatch):
    losses = iter([1.0, 0.9, 0.5, 0.7, 0.6, 0.1])  # without block gates, and then after each epoch
    weights_at_each_loss = []

    def dictated_loss(objective):
        weights_at_each_loss.append(parameters_to_vector(objective.weights).cpu())
        return next(losses)

    monkeypatch.setattr(BlockGateObjective, "_held_out_loss", dictated_loss)
    monkeypatch.setattr(BlockGateObjective, "_leaks_less", lambda objective: True)
    model = gated_net(noisy=False)
    history = train("robust", model, fixed_batches(), domains=["device"], epochs=None)
    assert [epoch["valid_loss"] for epoch in history] == [0.9, 0.5, 0.7, 0.6]
    assert torch.equal(parameters_to_vector(model.gate_parameters("device")), weights_at_each_loss[2])


@pytest.mark.usefixtures("few_clips_suffice")
def test_gates_that_lower_their_loss_but_not_the_leakage_are_left_out(monkeypatch):
    """At a rate of 0 they remove nothing, while their held-out loss is made to fall."""
    losses = iter(torch.linspace(1, -5, 20).tolist())
    monkeypatch.setattr(BlockGateObjective, "_held_out_loss", lambda objective: next(losses))
    model = gated_net(noisy=False)
    history = train("robust", model, fixed_batches(192), domains=["device"], epochs=None, lr=0)
    assert history[-1]["valid_loss"] < -1
    assert not model.gate_parameters("device")


def test_neighbours_find_a_domain_however_small_and_none_in_noise_or_in_a_group():
    torch.manual_seed(0)
    codes = torch.arange(600) % 2
    groups = torch.arange(600)
    noise = torch.randn(600, 3)
    faint = 1e-3 * (codes + 0.1 * torch.randn(600))
    assert neighbour_leakage(torch.cat([noise, faint[:, None]], 1), codes, groups) > 0.4
    assert abs(neighbour_leakage(noise, codes, groups)) < 0.03
    assert abs(neighbour_leakage(*(one[:200].repeat_interleave(4, 0) for one in (noise, codes, groups)))) < 0.1


@pytest.mark.usefixtures("few_clips_suffice")
def test_frames_get_block_gates_only_on_request():
    for epochs, is_trained in ((None, False), (1, True)):
        model = gated_net(noisy=False)
        history = train("robust", model, fixed_batches(48), epochs=epochs, on_frames=True)
        assert len(history) == bool(model.gate_parameters()) == is_trained


@pytest.mark.parametrize(("count", "is_trained"), [(1599, False), (1600, True)])
def test_block_gates_are_trained_by_default_from_1600_clips_on(count, is_trained):
    loader = torch.utils.data.DataLoader(clips(count), batch_size=800)
    history = train("robust", gated_net(noisy=False), loader, domains=["device"], epochs=None)
    assert bool(history) == is_trained


@pytest.mark.usefixtures("few_clips_suffice")
def test_training_lowers_the_loss_on_held_out_clips():
    history = train("robust", gated_net(noisy=False), fixed_batches(192), domains=["device"], epochs=None)
    assert min(epoch["valid_loss"] for epoch in history) < history[0]["valid_loss"] - 0.1


@pytest.mark.usefixtures("few_clips_suffice")
def test_long_clips_count_for_their_length(monkeypatch):
    def clips_trained_on(frames):
        seen = []

        def forward(model, batch):
            seen.append(len(batch["frames"]) * torch.is_grad_enabled())
            return ca.embed(model, batch["frames"])

        loader = [one | {"frames": one["frames"].repeat(1, frames // 5, 1)} for one in fixed_batches(48)]
        train("robust", gated_net(noisy=False), loader, domains=["device"], epochs=None, forward=forward)
        return sum(seen)

    monkeypatch.setattr("congater_audio.methods.block_gates._FRAME_BUDGET", 48 * 5 * 6)
    monkeypatch.setattr("congater_audio.methods.block_training._PATIENCE", 9)
    assert clips_trained_on(5) == 2 * clips_trained_on(10)


def test_a_head_that_reads_no_block_gets_the_projection_and_no_block_gates():
    torch.manual_seed(0)
    passt = ca.PaSST(3, width=16, depth=1, heads=2)
    model = ca.wrap_transformer(DepthClassifier.from_classifier(passt, depths=[0], width=8), ["device"])
    batch = {"mel": torch.randn(24, 1, 128, 26), "label": torch.arange(24) % 3, "device": torch.arange(24) % 2}
    assert train("robust", model, [batch], epochs=1) == []
    kinds = {gate.kind for gate in controller_of(model).gates("device")}
    assert kinds - {DepthGate.kind} == {"projection"}
