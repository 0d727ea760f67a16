"""The paper's three steps, and what any training must leave as it found it."""

import itertools
import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.checkpoint import checkpoint

import congater_audio as ca
from tests.training.small_training import (
    KINDS,
    VALUES,
    WIDTH,
    Net,
    changed,
    fixed_batches,
    gated_net,
    shuffled,
    state_of,
    train,
)


@contextmanager
def recorded_steps(model):
    """Each optimiser step's settings, its gradients, and the names of the tensors that it changed."""
    steps = []

    def before(optimizer, *_):
        (group,) = optimizer.param_groups
        gradients = {weight: weight.grad.to("cpu", copy=True) for weight in group["params"] if weight.grad is not None}
        steps.append(SimpleNamespace(**group, optimizer=optimizer, gradients=gradients, state=state_of(model)))

    def after(*_):
        steps[-1].changed = changed(steps[-1].state, model.state_dict())

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield steps


def gate_names(model, domain=None):
    gates = set(model.gate_parameters(domain))
    return {name for name, weight in model.named_parameters() if weight in gates}


class Literal:
    """The method written out from the paper, with none of the package's code."""

    def __init__(self, adversary_seed):
        torch.manual_seed(0)
        self.net = Net(noisy=False)
        self.gates = {domain: nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in self.net.blocks) for domain in VALUES}
        for gates in self.gates.values():
            for gate in gates:
                nn.init.zeros_(gate.weight)
                nn.init.constant_(gate.bias, 5)
        torch.manual_seed(adversary_seed)
        self.adversaries = {
            domain: nn.ModuleList(
                nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, values)) for _ in range(3)
            )
            for domain, values in VALUES.items()
        }

    def embedding(self, batch, on):
        x = self.net.stem(batch["frames"])
        for index, block in enumerate(self.net.blocks):
            x = block(x)
            omegas = {domain: float(domain == on) for domain in VALUES}
            x = x * math.prod(1 - math.log2(1 + w) / (1 + self.gates[d][index](x).exp()) for d, w in omegas.items())
        return x.mean(1)

    def domain_loss(self, z, batch, domain):
        return sum(F.cross_entropy(head(z), batch[domain]) for head in self.adversaries[domain]) / 3

    def train(self, batches, shares, lr, backbone_lr):
        optimizers = {None: torch.optim.AdamW(self.net.parameters(), weight_decay=0.001)}
        for domain in VALUES:
            learners = nn.ModuleList([self.gates[domain], self.net.head, self.adversaries[domain]])
            optimizers[domain] = torch.optim.AdamW(learners.parameters(), weight_decay=0.001)
        for share in shares:
            for batch in batches:
                for domain, optimizer in optimizers.items():
                    optimizer.param_groups[0]["lr"] = share * (backbone_lr if domain is None else lr)
                    optimizer.zero_grad()
                    z = self.embedding(batch, domain)
                    loss = F.cross_entropy(self.net.head(z), batch["label"])
                    if domain is not None:
                        loss = loss + self.domain_loss(2 * z.detach() - z, batch, domain)
                    loss.backward()
                    optimizer.step()


@pytest.mark.filterwarnings("ignore:The gates for .device. were never trained")
def test_each_step_changes_its_own_parameters_at_its_own_omega():
    model, omegas = gated_net(noisy=False), []
    model.set_omega(device=0.3)
    model.stem.register_forward_hook(lambda *_: omegas.append(model.get_omega()))
    with recorded_steps(model) as steps:
        train("joint", model, fixed_batches(), epochs=1, lr=0.1)
    head = {"head.weight", "head.bias"}
    backbone = set(dict(model.named_parameters())) - gate_names(model)
    expected = [backbone, gate_names(model, "device") | head, gate_names(model, "location") | head]
    assert [step.changed for step in steps] == expected * 3
    assert [(omega["device"], omega["location"]) for omega in omegas[-9:]] == [(0, 0), (1, 0), (0, 1)] * 3
    assert len({step.optimizer for step in steps}) == 3
    assert model.get_omega() == {"device": 0.3, "location": 0}

    own = set(model.parameters())
    adversaries = [[tuple(weight.shape) for weight in step.gradients if weight not in own] for step in steps[:3]]
    assert adversaries == [[], *([(WIDTH, WIDTH), (WIDTH,), (n, WIDTH), (n,)] * 3 for n in VALUES.values())]


def test_the_updates_equal_a_literal_implementation():
    model, literal = gated_net(noisy=False), Literal(adversary_seed=1)
    rates = {"lr": 3e-2, "backbone_lr": 3e-3}
    train("joint", model, fixed_batches(), epochs=4, seed=1, **rates)
    literal.train(fixed_batches(), [math.exp(-5 * (1 - epoch / 3) ** 2) for epoch in (0.5, 1, 2, 3)], **rates)
    for domain in VALUES:
        assert model.gate_parameters(domain)[0].abs().max() > 0.05
        expected = list(literal.gates[domain].parameters())
        torch.testing.assert_close(model.gate_parameters(domain), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(ca.unwrap(model).state_dict(), literal.net.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("strength", [1.0, 0.25])
def test_gates_climb_the_loss_that_adversaries_descend(strength):
    model, literal, batches = gated_net(noisy=False), Literal(adversary_seed=1), fixed_batches()
    with recorded_steps(model) as steps:
        train("frozen paper", model, batches, epochs=1, strength=strength, loss=lambda logits, _: 0 * logits.sum())
    literal.domain_loss(literal.embedding(batches[0], "device"), batches[0], "device").backward()
    expected = [-strength * weight.grad for weight in literal.gates["device"].parameters()]
    expected += [weight.grad for weight in literal.adversaries["device"].parameters()]
    assert expected[0].abs().max() > 1e-6
    torch.testing.assert_close(list(steps[0].gradients.values()), expected, atol=1e-8, rtol=1e-3)


def test_the_default_rates_at_each_epoch():
    model = gated_net()
    with recorded_steps(model) as steps:
        ca.fit(model, fixed_batches(8), mode="joint", progress=False)
    rise, fall = [0.031048, 0.108368, 0.573753], [0.901, 0.802, 0.703, 0.604, 0.505, 0.406, 0.307, 0.208, 0.109]
    expected = [share * peak for share in [*rise, 1, 1, 1, *fall, *[0.01] * 10] for peak in (1e-5, 1e-4, 1e-4)]
    assert [step.lr for step in steps] == pytest.approx(expected, rel=1e-4)
    assert {(type(step.optimizer), step.weight_decay) for step in steps} == {(torch.optim.AdamW, 0.001)}


@pytest.mark.parametrize("kind", ["frozen paper", "robust"])
def test_frozen_training_changes_only_gates_and_no_batchnorm_statistic(kind):
    model = gated_net().train()
    before = state_of(model)
    train(kind, model, shuffled(), lr=0.01)
    assert {name for name in changed(before, model.state_dict()) if "_extra_state" not in name} == gate_names(model)


def test_what_the_user_froze_stays_frozen_in_joint_training():
    model = gated_net(noisy=False)
    model.stem.requires_grad_(False)
    model.head.requires_grad_(False)
    before = state_of(model)
    train("joint", model, shuffled(), lr=0.01)
    assert changed(before, model.state_dict()) == set(dict(model.blocks.named_parameters("blocks")))


class LayerDrop(Net):
    def run_block(self, block, tokens):
        return tokens if self.training and torch.rand(()) < 0.5 else block(tokens)


class Reentrant(Net):
    def run_block(self, block, tokens):
        return checkpoint(block, tokens, use_reentrant=True)


class Recomputing(Net):
    def run_block(self, block, tokens):
        return checkpoint(block, tokens, use_reentrant=False)


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_layerdrop_may_skip_the_only_gated_block(precision):
    model = gated_net(kind=LayerDrop, blocks=[-1])
    before = state_of(model)
    with recorded_steps(model) as steps:
        train("joint", model, shuffled(), lr=0.01, epochs=4, mixed_precision=precision)
    assert any(not step.changed & gate_names(model) for step in steps[1::3])
    assert changed(before, model.state_dict()) >= gate_names(model)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("kind", ["joint", "frozen paper", "robust"])
def test_reentrant_checkpointing_that_starves_the_gates_is_an_error(kind):
    with pytest.raises(ca.TrainingError, match="use_reentrant=False"):
        train(kind, gated_net(kind=Reentrant), shuffled())


@pytest.mark.parametrize("kind", ["joint", "robust"])
def test_other_checkpointing_changes_no_update(kind):
    plain, recomputing = gated_net(), gated_net(kind=Recomputing)
    for model in (plain, recomputing):
        train(kind, model, shuffled(), lr=0.01)
    assert not changed(plain.state_dict(), recomputing.state_dict())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_trains_and_leaves_the_model_as_it_was_set_up(kind, precision, dtype):
    model, seen = gated_net(), set()
    model.blocks[0].train()
    model.stem.bias.requires_grad_(False)
    model.stem.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))

    parts = list(model.modules())[1:]  # the model itself gains the gates of its embedding

    def own_forward(module):
        return None if module in list(model.blocks) else vars(module).get("forward")  # a depth gate watches the blocks

    def setup():
        modules = [model.training, *((module.training, own_forward(module)) for module in parts)]
        weights = [(weight.requires_grad, weight.dtype, weight.grad) for weight in model.parameters()]
        return modules, weights, torch.get_rng_state().tolist()

    before, weights = setup(), state_of(model)
    train(kind, model, shuffled(), mixed_precision=precision, lr=0.01)
    assert dtype in seen
    assert setup() == before
    assert changed(weights, model.state_dict()) >= ({"head.weight"} if kind == "task" else gate_names(model))
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_an_fp16_overflow_skips_steps_until_the_scale_fits():
    model = gated_net(noisy=False)
    with recorded_steps(model) as steps:
        options = {"mixed_precision": "fp16", "loss": lambda logits, targets: 100 * F.cross_entropy(logits, targets)}
        train("joint", model, shuffled(), epochs=4, **options)
    assert 0 < sum(bool(step.changed) for step in steps) < 4 * 3 * 3  # epochs, batches, steps
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("kind", KINDS)
def test_a_non_finite_loss_stops_training_and_spoils_nothing(kind):
    model, batches, last = gated_net(), fixed_batches(), {}
    calls = itertools.count()

    def spoilt(tensor):
        last.update(state_of(model))
        return tensor if next(calls) < 2 else tensor * math.nan

    spoiling = {"transform": lambda batch: batch | {"frames": spoilt(batch["frames"])}}
    if kind == "robust":  # its inputs have all been through the model before the first step
        spoiling = {"loss": lambda logits, targets: spoilt(F.cross_entropy(logits, targets))}
    with pytest.raises(ca.TrainingError, match="non-finite in epoch 1"):
        train(kind, model, batches, **spoiling)
    assert not changed(last, model.state_dict())
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert not model.training and all(weight.requires_grad for weight in model.parameters())


def test_compiled_training_gives_the_same_weights_and_is_undone():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    eager, compiled = gated_net(noisy=False, blocks=[-1]), gated_net(noisy=False, blocks=[-1])
    train("joint", eager, shuffled(), lr=0.01)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=backend):
        train("joint", compiled, shuffled(), lr=0.01, compile=True)
        assert len(graphs) == 3  # one for each step
        compiled(torch.randn(2, 5, 4))
        assert len(graphs) == 3
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
