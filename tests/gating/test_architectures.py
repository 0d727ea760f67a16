"""What holds for every architecture that wraps with no further argument."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from congater_audio import gate_parameters, unwrap
from congater_audio.hooks.weights import backbone_state
from congater_audio.wrapper.controls import controller_of
from tests.gating.zoo import (
    BATCH,
    FAMILIES,
    FROM_TRANSFORMERS,
    ZOO,
    Operations,
    bare,
    gate_gradients,
    gated,
    inputs_of,
    loss_of,
    reference,
    run,
    snapshot,
    with_gates,
)

OMEGA = {"device": 0.7, "place": 0.2}
every_model = pytest.mark.parametrize("name", ZOO)
every_family = pytest.mark.parametrize("name", FAMILIES)


def turned_up(name, **options):
    model = gated(name, **options)
    model.set_omega(OMEGA)
    return model


@every_model
def test_wrapping_finds_blocks_and_head_and_keeps_the_interface(name):
    plain, model = bare(name), gated(name)
    controller = controller_of(model)
    assert [site.path for site in controller.sites] == ZOO[name].blocks
    assert controller.head_path == ZOO[name].head
    assert type(model) is type(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert list(backbone_state(model)) == list(plain.state_dict())
    assert model.get_omega() == {"device": 0.0, "place": 0.0}
    model.set_omega(OMEGA)
    assert type(model(**inputs_of(name))) is type(plain(**inputs_of(name)))


@every_model
@pytest.mark.parametrize("grad", [True, False])
def test_omega_zero_is_the_bare_model_operation_for_operation(name, grad):
    plain, model = bare(name), turned_up(name)
    model.set_omega(device=0, place=0)
    with torch.set_grad_enabled(grad):
        assert torch.equal(run(model, name), run(plain, name))
        with Operations() as expected:
            run(plain, name)
        with Operations() as seen:
            run(model, name)
    assert seen.names == expected.names


@every_model
def test_outputs_and_gradients_follow_the_formula(name):
    model = turned_up(name)
    output, expected = run(model, name), run(reference(name, model, OMEGA), name)
    assert_close(output, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(output, run(bare(name), name), atol=1e-3)
    assert_close(gate_gradients(model, loss_of(output)), gate_gradients(model, loss_of(expected)), atol=1e-3, rtol=1e-3)


@every_model
@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
def test_the_in_place_path_gives_the_plain_paths_output(name, no_gradients):
    model = turned_up(name, blocks=[-1])
    expected = run(model, name).detach()
    if name == "torch":  # its fast path returns zeros for padding
        expected[inputs_of(name)["src_key_padding_mask"]] = 0
    with no_gradients():
        assert_close(run(model, name), expected)


@every_model
@pytest.mark.parametrize("grad", [True, False])
def test_each_sample_gets_its_own_omega(name, grad):
    model, omega, axis = turned_up(name), [0.0, 0.4, 1.0], ZOO[name].batch_axis
    with torch.set_grad_enabled(grad):
        with model.use_omega(device=torch.tensor(omega)):
            together = run(model, name)
        for sample in range(BATCH):
            with model.use_omega(device=omega[sample]):
                assert_close(together.select(axis, sample), run(model, name).select(axis, sample))


@every_family
def test_a_frozen_backbone_in_eval_mode_gives_the_same_gate_gradients(name):
    model = turned_up(name)
    expected = gate_gradients(model, loss_of(run(model, name)))
    model.requires_grad_(False)
    for parameter in model.gate_parameters():
        parameter.requires_grad_(True)
    for candidate in (model, copy.deepcopy(model)):
        assert_close(gate_gradients(candidate, loss_of(run(candidate, name))), expected, atol=1e-4, rtol=1e-4)


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


# torch refuses to pickle the weight normalisation in the others, gates or no gates.
PICKLABLE = [name for name in FAMILIES if name not in ("wav2vec2", "hubert", "wavlm", "conformer")]


@pytest.mark.parametrize(
    ("name", "duplicate"), [(name, copy.deepcopy) for name in FAMILIES] + [(name, unpickled) for name in PICKLABLE]
)
def test_a_copy_has_its_own_dial_and_gates(name, duplicate):
    model = turned_up(name)
    twin = duplicate(model)  # first, since transformers adds hooks that do not pickle during a call
    expected = run(model, name)
    assert torch.equal(run(twin, name), expected)
    twin.gate_parameters()[0].data.zero_()
    assert not torch.equal(run(twin, name), expected)
    twin.set_omega(device=0, place=0)
    assert torch.equal(run(twin, name), run(bare(name), name))
    assert snapshot(unwrap(twin))[1] == snapshot(bare(name))[1]
    assert torch.equal(run(model, name), expected)


@every_family
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_casts_keep_the_gates_wide_and_the_output_close(name, dtype):
    model = turned_up(name)
    expected, weights = run(model, name), [weight.clone() for weight in model.gate_parameters()]
    output = run(model.to(dtype), name, dtype)
    assert output.dtype == dtype
    assert (output - expected).norm() < (expected - run(bare(name), name)).norm() / 3
    assert_close([weight.float() for weight in model.gate_parameters()], weights, atol=0, rtol=0)
    model.set_omega(device=0, place=0)
    assert torch.equal(run(model, name, dtype), run(bare(name).to(dtype), name, dtype))


@every_family
def test_autocast_gives_close_outputs_and_float32_gradients(name):
    model = turned_up(name)
    expected = run(model, name)
    with torch.autocast("cpu", torch.bfloat16):
        output, plain = run(model, name), run(bare(name), name)
        with model.use_omega(device=0, place=0):
            assert torch.equal(run(model, name), plain)
    assert output.dtype == plain.dtype
    assert (output - expected).norm() < (expected - plain).norm() / 3
    for gradient in gate_gradients(model, loss_of(output)):
        assert gradient.dtype == torch.float32 and gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("name", [name for name in FROM_TRANSFORMERS if not name.startswith("clap")])
def test_hidden_states_are_the_gated_ones(name):
    model = turned_up(name)
    expected = reference(name, model, OMEGA)(**inputs_of(name), output_hidden_states=True).hidden_states
    states = model(**inputs_of(name), output_hidden_states=True).hidden_states
    assert_close(states, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(states[1], bare(name)(**inputs_of(name), output_hidden_states=True).hidden_states[1])


def test_claps_hidden_states_are_the_gated_ones():
    model, inputs = turned_up("clap"), inputs_of("clap") | {"output_hidden_states": True}
    states = model(**inputs).hidden_states
    assert_close(states, reference("clap", model, OMEGA)(**inputs).hidden_states, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(states[1], bare("clap")(**inputs).hidden_states[1])


def with_lora(model, **options):
    linears = [path for path, module in model.named_modules() if type(module) is nn.Linear]
    targets = "all-linear" if hasattr(model, "config") else linears
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options))


@every_family
@pytest.mark.parametrize("lora_first", [True, False])
def test_lora_works_beside_the_gates(name, lora_first):
    model = with_gates(with_lora(bare(name))) if lora_first else with_lora(gated(name))
    assert not any("lora" in key and "congater" in key for key in model.state_dict())
    assert torch.equal(run(model, name), run(with_lora(bare(name)), name))
    model.set_omega(OMEGA)
    for parameter in gate_parameters(model):
        parameter.requires_grad_(True)
    output = run(model, name)
    assert all(gradient.any() for gradient in gate_gradients(model, loss_of(output)))
    assert any(p.grad is not None and p.grad.any() for key, p in model.named_parameters() if "lora" in key)
    with model.disable_adapter():
        assert_close(run(model, name), run(turned_up(name), name), atol=1e-4, rtol=1e-4)
    assert model.merge_and_unload().get_omega() == OMEGA


@every_model
def test_unwrap_leaves_the_bare_model(name):
    model = turned_up(name)
    assert unwrap(model) is model
    assert snapshot(model) == snapshot(bare(name))
    assert torch.equal(run(model, name), run(bare(name), name))
