"""The parts of the default objective, and what they achieve together."""

import pytest
import torch
from torch import nn

import congater_audio as ca
from congater_audio.methods.robust.adversary import Adversary
from congater_audio.methods.robust.prototypes import Prototypes
from congater_audio.methods.robust.weight_schedule import LossWeightSchedule
from congater_audio.runtime.hardware import Hardware
from congater_audio.training.updates import Updater
from tests.training.small_training import Net, clips, fixed_batches, gated_net, shuffled, train


@pytest.fixture
def updater():
    torch.manual_seed(0)
    hardware = Hardware()
    hardware.device = torch.device("cpu")
    return Updater(hardware)


class NormedNet(Net):
    def __init__(self, noisy):
        super().__init__(noisy)
        self.norm = nn.LayerNorm(8)

    def forward(self, frames):
        tokens = self.stem(frames)
        for block in self.blocks:
            tokens = block(tokens)
        return self.head(self.norm(tokens).mean(1))


def starting_biases(model, **options):
    train("robust", model, fixed_batches(), lr=0, epochs=1, **options)
    return [block.congater.gate("device").bias.mean().item() for block in model.blocks]


def test_the_top_gates_start_closed_only_where_a_norm_follows():
    assert starting_biases(gated_net(kind=NormedNet, noisy=False), domains=["device"]) == [-1.5, -2]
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
    model, frames = gated_net(noisy=False), fixed_batches()[0]["frames"]
    train("robust", model, shuffled())
    model.set_omega(device=1)
    model.save_gates(tmp_path)
    assert model.blocks[0].congater.normalize
    assert torch.equal(ca.load_gates(ca.unwrap(gated_net(noisy=False)), tmp_path)(frames), model(frames))


def test_every_batch_of_an_unshuffled_loader_meets_every_turn():
    met = set()

    def forward(model, batch):
        if torch.is_grad_enabled():
            on = {domain: omega for domain, omega in model.get_omega().items() if torch.is_tensor(omega)}
            assert all((omega == 1).sum() == 6 and (omega < 1).sum() == 2 for omega in on.values())
            met.add((batch["frames"].sum().item(), tuple(on)))
        return ca.embed(model, batch["frames"])

    train("robust", gated_net(), fixed_batches(), forward=forward)
    assert {turn for _, turn in met} == {("device",), ("location",), ("device", "location")}
    assert len(met) == 9


def test_only_the_named_domains_gates_see_augmented_clips():
    augmented = {}

    def forward(model, batch):
        if torch.is_grad_enabled():
            on = tuple(domain for domain, omega in model.get_omega().items() if torch.is_tensor(omega))
            augmented[on] = int((batch["frames"] == 7).all(2).all(1).sum())
        return ca.embed(model, batch["frames"])

    train("robust", gated_net(), fixed_batches(), forward=forward, augment={"device": lambda x: torch.full_like(x, 7)})
    assert augmented == {("device",): 2, ("location",): 0, ("device", "location"): 2}


def taught_adversary(updater, counts, draw):
    adversary = Adversary(4, torch.tensor(counts), updater)
    for _ in range(80):
        adversary.learn(*draw())
    return adversary


def test_the_adversary_finds_a_rare_value_as_often_as_a_common_one(updater):
    def draw(size=64):
        codes = (torch.rand(size) < 0.1).long()
        return torch.randn(size, 4) + codes[:, None], codes, torch.full((size, 2), 0.5)

    lesson = draw(4000)
    _, guesses = taught_adversary(updater, [900, 100], draw).penalty(*lesson)
    assert all(0.65 < (guesses[lesson[1] == code] == code).float().mean() < 0.95 for code in (0, 1))


def test_a_conditional_adversary_spares_what_the_label_explains(updater):
    def penalty(conditional):
        def draw(size=64):
            labels = torch.randint(2, (size,))
            codes = torch.where(torch.rand(size) < 0.9, labels, 1 - labels)
            priors = 0.1 + 0.8 * torch.eye(2)[labels] if conditional else torch.full((size, 2), 0.5)
            return 0.1 * torch.randn(size, 4) + labels[:, None], codes, priors

        lesson = draw(2000)
        floor = -(lesson[2] * lesson[2].log()).sum(1).mean()
        return taught_adversary(updater, [500, 500], draw).penalty(*lesson)[0] - floor

    assert penalty(conditional=True) < 0.05
    assert penalty(conditional=False) > 0.5


def test_shifting_or_shrinking_all_embeddings_gains_nothing(updater):
    def draw():
        codes = torch.randint(2, (64,))
        return torch.randn(64, 4) + codes[:, None], codes, torch.full((64, 2), 0.5)

    adversary, (embeddings, codes, priors) = taught_adversary(updater, [1, 1], draw), draw()
    scale, shift, one_axis = (torch.ones(shape, requires_grad=True) for shape in ((), (4,), (4,)))
    adversary.penalty(embeddings * scale * one_axis + shift, codes, priors)[0].backward()
    assert scale.grad.abs() < 1e-4 and shift.grad.abs().max() < 1e-4
    assert one_axis.grad.abs().max() > 1e-3
    assert all(weight.grad is None for weight in adversary.parameters())


@pytest.mark.parametrize("multi_label", [False, True])
def test_spread_is_at_its_floor_when_the_label_explains_everything(updater, multi_label):
    scores = (torch.rand(256, 3) < 0.5).float() if multi_label else torch.eye(3)[torch.randint(3, (256,))]
    explained = scores @ torch.randn(3, 8) + 1

    def share(embeddings):
        return (
            Prototypes(3, 8, multi_label=multi_label, hardware=updater.hardware).spread(embeddings, scores).exp().item()
        )

    assert share(explained) == pytest.approx(0.003, rel=0.05)
    assert share(explained + torch.randn(256, 8)) > 0.2


def test_schedule_eases_off_while_the_task_suffers_and_then_returns(updater):
    schedule, counted = LossWeightSchedule(updater.hardware), torch.ones(100, dtype=torch.bool)
    schedule.add_reference(torch.full((100,), 0.1), counted)
    factors = []
    for misses in (0.1, 0.5, 0.1):
        for _ in range(200):
            schedule.update(torch.full((100,), misses), counted)
        factors.append(schedule.factor.item())
    assert factors == pytest.approx([1, 0.1, 1])


@pytest.mark.parametrize("size", [1, 2])
def test_tiny_batches_train_to_finite_gates(size):
    model = gated_net(noisy=False)
    train("robust", model, torch.utils.data.DataLoader(clips(12), size), epochs=1)
    assert all(weight.isfinite().all() and weight.std() > 0 for weight in model.gate_parameters())
