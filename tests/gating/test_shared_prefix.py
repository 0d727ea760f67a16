"""The tape that computes what lies below the first gate once."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from congater_audio import embed
from congater_audio.hooks.prefix import shared_prefix
from congater_audio.wrapper.controls import controller_of, sub_batch
from tests.gating.zoo import (
    FAMILIES,
    ZOO,
    Operations,
    gate_gradients,
    gated,
    inputs_of,
    loss_of,
    main_tensor,
    noise,
    run,
    snapshot,
    with_gates,
)

OMEGAS = [0.0, 0.4, torch.tensor([1.0, 0.0, 0.5]), 0.0]


def taping(model):
    return shared_prefix(model, controller_of(model).blocks)


def only_gates_learn(model):
    model.requires_grad_(False)
    for parameter in model.gate_parameters():
        parameter.requires_grad_(True)
    return model


def runs_attention(operations):
    return any(word in name for name in operations.names for word in ("attention", "softmax", "encoder_layer"))


@pytest.mark.parametrize("name", ZOO)
@torch.no_grad()
def test_later_passes_give_the_plain_outputs_and_skip_every_block(name):
    model = gated(name, blocks=[-1])

    def result(omega):
        with model.use_omega(device=omega), Operations() as operations:
            output, embedding = embed(model, **inputs_of(name))
        return (main_tensor(output), embedding), runs_attention(operations)

    expected, before = [result(omega)[0] for omega in OMEGAS], snapshot(model)
    with taping(model) as tape:
        for index, omega in enumerate(OMEGAS):
            tape.rewind()
            outputs, ran_a_block = result(omega)
            assert_close(outputs, expected[index], atol=0, rtol=0)
            assert ran_a_block == (index == 0)
    assert snapshot(model) == before


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("frozen", [True, False])
def test_gradients_are_the_plain_ones(name, frozen):
    model = gated(name, blocks=[-1])
    if frozen:
        only_gates_learn(model)

    def gradients(omega):
        with model.use_omega(device=omega, place=0.5), Operations() as operations:
            loss = loss_of(run(model, name))
        gate_gradients(model, loss)
        return {key: p.grad.clone() for key, p in model.named_parameters() if p.grad is not None}, operations

    expected = [gradients(omega)[0] for omega in (0.3, 1.0)]
    with taping(model) as tape:
        with torch.no_grad():
            run(model, name)
        for omega, plain in zip((0.3, 1.0), expected, strict=True):
            tape.rewind()
            taped, operations = gradients(omega)
            assert_close(taped, plain)
            # nn.TransformerEncoder has to leave its nested tensors for a backward pass, and with them the tape.
            assert runs_attention(operations) == (not frozen or name == "torch")


@torch.no_grad()
def test_sub_batches_are_taped_one_by_one():
    model, x = gated("vit", blocks=[-1]), inputs_of("vit")["x"]

    def in_parts():
        outputs = []
        for rows in ([0, 1], [2]):
            with sub_batch(model, rows):
                outputs.append(model(x[rows]))
        return torch.cat(outputs)

    with model.use_omega(device=torch.tensor([0.2, 1.0, 0.6])):
        expected = model(x)
    with taping(model) as tape:
        in_parts()
        tape.rewind()
        with model.use_omega(device=torch.tensor([0.2, 1.0, 0.6])), Operations() as operations:
            assert_close(in_parts(), expected)
    assert not runs_attention(operations)


@torch.no_grad()
def test_a_result_that_the_model_changes_in_place_is_computed_again():
    class Shifting(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.block = nn.Linear(4, 4), nn.LayerNorm(4)

        def forward(self, x):
            x = self.stem(x).add_(1)
            return self.block(x) + x

    model, x = with_gates(Shifting(), blocks=["block"]), noise(2, 3, 4)
    model.set_omega(device=1)
    expected = model(x)
    with taping(model) as tape:
        for _ in range(3):
            tape.rewind()
            assert torch.equal(model(x), expected)


def test_other_threads_do_not_hear_the_tape():
    model, other = only_gates_learn(gated("vit", blocks=[-1])), noise(3, 1, 16, 16, seed=5)
    expected = model(other)
    with taping(model) as tape, ThreadPoolExecutor(1) as pool:
        run(model, "vit")
        tape.rewind()
        assert torch.equal(pool.submit(model, other).result(), expected)
