"""Gradient checkpointing runs a gate again in the backward pass, when ω may have moved on."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.gating.zoo import FAMILIES, ZOO, gate_gradients, gated, inputs_of, loss_of, main_tensor

both_kinds = pytest.mark.parametrize("reentrant", [True, False])


def checkpointed(name, reentrant):
    model = gated(name)
    if getattr(model, "supports_gradient_checkpointing", False):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model
    for path in ZOO[name].blocks:
        block = model.get_submodule(path)
        block.forward = partial(_in_checkpoint, block.forward, reentrant)
    return model


def _in_checkpoint(forward, reentrant, *args, **kwargs):
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=reentrant)


def training_loss(model, name):
    inputs = inputs_of(name)
    next(iter(inputs.values())).requires_grad_(name.startswith("torch"))  # reentrant checkpoints need such an input
    torch.manual_seed(0)
    return loss_of(main_tensor(model.train()(**inputs)))


def omega_changed_before_backward(model, name):
    model.set_omega(device=0.7)
    loss = training_loss(model, name)
    model.set_omega(device=0, place=1)
    return gate_gradients(model, loss + sum(0 * parameter.sum() for parameter in model.gate_parameters()))


def several_passes_and_one_backward(model, name):
    loss = training_loss(model, name)
    for omega in ({"device": 0.3}, {"place": torch.tensor([0.0, 0.5, 1.0])}, {"device": 1, "place": 0.1}):
        with model.use_omega(omega):
            loss = loss + training_loss(model, name)
    return gate_gradients(model, loss)


@both_kinds
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("gradients", [omega_changed_before_backward, several_passes_and_one_backward])
def test_gradients_are_those_of_the_forward_pass(name, reentrant, gradients):
    if name == "wavlm" and reentrant:
        pytest.skip("transformers' WavLM never ends a reentrant backward pass, gates or no gates")
    expected = gradients(gated(name), name)
    assert expected[0].any()
    assert_close(gradients(checkpointed(name, reentrant), name), expected, atol=1e-4, rtol=1e-4)


def test_timms_own_checkpointing():
    model = gated("vit")
    model.set_grad_checkpointing()
    assert_close(omega_changed_before_backward(model, "vit"), omega_changed_before_backward(gated("vit"), "vit"))


@both_kinds
def test_another_threads_pass_does_not_reach_a_pending_backward(reentrant):
    def loss_at(model, omega):
        with model.use_omega(device=omega, place=omega):
            return training_loss(model, "vit")

    plain, model = gated("vit"), checkpointed("vit", reentrant)
    expected = gate_gradients(plain, loss_at(plain, 0.9))
    loss = loss_at(model, 0.9)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss_at, model, 0.2).result()
    assert_close(gate_gradients(model, loss), expected)


@both_kinds
def test_backward_in_another_thread_as_on_a_gpu(reentrant):
    def gradients(model):
        with model.use_omega(device=0.9, place=0.4):
            loss = training_loss(model, "vit")
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(gate_gradients, model, loss).result()

    assert_close(gradients(checkpointed("vit", reentrant)), gradients(gated("vit")))
