"""Gates at the embedding that read the model's depths, alone and jointly."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import peft
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

from congater_audio import InputError, embed, export_onnx, load_gates, unwrap, wrap_transformer
from congater_audio.gates import GATES
from congater_audio.gates.base import side_by_side
from congater_audio.wrapper.wrapping import add_gate
from tests.backbones.tiny_models import tiny_classifier
from tests.gating.every_place import Evidence, with_depth_gate
from tests.gating.test_depths import depths_of, runner_for
from tests.gating.test_gate_checkpointing import checkpointed, training_loss
from tests.gating.zoo import (
    DOMAINS,
    WIDTH,
    Operations,
    bare,
    build,
    gate_gradients,
    gated,
    inputs_of,
    noise,
    one_block,
    run,
    snapshot,
)


@GATES.register("rival")
class Rival(Evidence):
    """Gates of this kind share one softmax, which also counts those that are off."""

    @classmethod
    def jointly(cls, gates, x, omegas, depths):
        shifts = torch.stack([depths.flatten(-2) @ gate.weight for gate in gates], dim=-1)
        shares = shifts.mean(-2).softmax(-1) * side_by_side(omegas, x)
        return x + (shifts * shares[..., None, :]).sum(-1)


def reading(name, model=None):
    """The dial `device` has only a gate that reads depths 0 and 1. The top block has a gate for `place`."""
    model = wrap_transformer(model or bare(name), ["place"], blocks=[-1])
    return with_depth_gate(model, inputs_of(name))


def padded_inputs(name):
    inputs = inputs_of(name)
    if name == "whisper":
        inputs["input_features"][1, :, 9:] = -1.5
    if name == "ast":
        inputs["input_values"][1, 27:] = 0.4
    return inputs


@pytest.mark.parametrize(
    "name", ["whisper", "ast", "wav2vec2", "hubert-encoder", "vit", "torch", "torch-sequence-first"]
)
@pytest.mark.parametrize("gradients", [True, False])
def test_the_gate_gets_the_depths_that_the_tap_gives(name, gradients):
    model, inputs = reading(name), padded_inputs(name)
    shift = depths_of(model, inputs)[:, :2].flatten(1) @ model.congater_embedding.gate("device", "evidence").weight
    omega = torch.tensor([0.0, 0.5, 1.0])
    with torch.set_grad_enabled(gradients):
        plain = embed(model, **inputs)[1]
        with model.use_omega(device=omega):
            assert_close(embed(model, **inputs)[1], plain + omega[:, None] * shift, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["whisper", "torch"])
@torch.no_grad()
def test_at_zero_the_model_does_exactly_what_the_bare_one_does(name):
    outputs, operations = [], []
    for model in (bare(name), reading(name)):
        with Operations() as seen:
            outputs.append(run(model, name))
        operations.append(seen.names)
    assert torch.equal(*outputs) and operations[0] == operations[1]


@torch.no_grad()
def test_only_the_depths_that_are_read_are_pooled_and_each_once():
    model = reading("vit")
    add_gate(model, "other", Evidence([1], WIDTH, WIDTH), "embedding")
    for omega, count in [({"other": 1}, 1), ({"other": 1, "device": 1}, 2)]:
        with model.use_omega(omega), Operations() as seen:
            run(model, "vit")
        assert seen.names.count("aten.sqrt.default") == count


def test_gates_of_one_kind_act_as_one_step():
    model, inputs = gated("vit"), inputs_of("vit")
    gates = [Rival([0, 2], WIDTH, WIDTH, seed) for seed in range(3)]
    for name, gate in zip("abc", gates, strict=True):
        add_gate(model, name, gate, "embedding")
    depths, plain = depths_of(model, inputs)[:, [0, 2]].flatten(1), embed(model, **inputs)[1]
    shifts = torch.stack([depths @ gate.weight for gate in gates])
    shifts = shifts * shifts.mean(2, keepdim=True).softmax(0)
    for omega in (0.25, torch.tensor([0.0, 0.5, 1.0])):
        with model.use_omega(a=1, c=omega):
            expected = plain + shifts[0] + torch.as_tensor(omega).reshape(-1, 1) * shifts[2]
            assert_close(embed(model, **inputs)[1], expected)


def test_a_replayed_pass_still_gives_the_gate_its_depths():
    model, inputs = reading("whisper"), padded_inputs("whisper")
    calls = []
    runner = runner_for(model, inputs)
    model.encoder.layers[0].fc1.register_forward_hook(lambda *_: calls.append(1))
    collected = runner.collect([inputs], [{}, {"device": 0.5}, {"device": 1}])
    assert len(calls) == 1
    for logits, omega in zip(collected.logits, (0, 0.5, 1), strict=True):
        with model.use_omega(device=omega):
            assert_close(logits, model(**inputs).logits)


def test_each_clip_of_a_padded_batch_gets_what_it_gets_alone(tmp_path):
    classifier = tiny_classifier(tmp_path, "whisper")
    waveforms, lengths, omega = noise(3, 9_000), [9_000, 4_000, 8_000], torch.tensor([0.3, 1.0, 0.6])
    with_depth_gate(classifier, {"waveforms": waveforms})
    with classifier.use_omega(device=omega):
        together = classifier(waveforms, lengths)
    for row, length in enumerate(lengths):
        with classifier.use_omega(device=omega[row]):
            assert_close(together[row], classifier(waveforms[row, None, :length])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["whisper", "ast", "wav2vec2"])
def test_one_whole_graph_serves_every_omega(name):
    torch.compiler.reset()
    model, inputs, counter = with_depth_gate(one_block(name), inputs_of(name)), padded_inputs(name), CompileCounter()
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for omega in (0.3, 1):
        with model.use_omega(device=omega):
            assert_close(compiled(**inputs).logits, model(**inputs).logits)
    assert counter.frame_count == 1


def test_threads_keep_their_own_depths():
    model, clips = reading("vit"), noise(4, 2, 1, 16, 16)
    model.set_omega(device=1)
    expected = [model(batch) for batch in clips]
    all_in_the_top_block = threading.Barrier(len(clips), timeout=60)

    def wait(*_):
        all_in_the_top_block.wait()

    model.blocks[1].register_forward_pre_hook(wait)
    with ThreadPoolExecutor(len(clips)) as pool:
        assert_close(list(pool.map(model, clips)), expected)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_keeps_the_gradients_through_the_depths(reentrant):
    def gradients(model):
        with model.use_omega(device=0.7, place=0.5):
            loss = training_loss(model, "whisper")
        return gate_gradients(model, loss)

    inputs = inputs_of("whisper")
    expected = gradients(with_depth_gate(gated("whisper"), inputs))
    assert_close(gradients(with_depth_gate(checkpointed("whisper", reentrant), inputs)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_block_that_layerdrop_skips_passes_its_input_on(skipped):
    model, inputs = wrap_transformer(bare("vit"), ["place"]), inputs_of("vit")
    with_depth_gate(model, inputs, depths=[skipped, skipped + 1])
    depths = depths_of(model, inputs)[:, [skipped, skipped]].flatten(1)
    del model.blocks[skipped]
    expected = embed(model, **inputs)[1] + depths @ model.congater_embedding.gate("device", "evidence").weight
    with model.use_omega(device=1):
        assert_close(embed(model, **inputs)[1], expected)


def test_state_dicts_files_and_copies_keep_the_gate(tmp_path):
    model = reading("whisper")
    model.set_omega(device=0.8)
    model.save_gates(tmp_path)
    from_state = wrap_transformer(bare("whisper"), DOMAINS, blocks=[-1])
    from_state.load_state_dict(model.state_dict())
    from_state.set_omega(device=0.8)
    others = [
        from_state,
        load_gates(bare("whisper"), tmp_path),
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ]
    for other in others:
        assert torch.equal(run(other, "whisper"), run(model, "whisper"))
    assert snapshot(unwrap(model)) == snapshot(bare("whisper"))


@pytest.mark.parametrize("gates_first", [True, False])
def test_the_gate_works_beside_peft(gates_first):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["classifier"])
    if gates_first:
        model = peft.get_peft_model(reading("whisper"), config)
    else:
        model = reading("whisper", peft.get_peft_model(bare("whisper"), config))
    plain, inputs = reading("whisper"), padded_inputs("whisper")
    for gated_model in (model, plain):
        gated_model.set_omega(device=1)
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert_close(depths_of(model, inputs), depths_of(plain, inputs))


def test_onnx_finds_the_padding_and_runs_gates_jointly(tmp_path):
    model = wrap_transformer(build("whisper", encoder_layers=1), ["a"])
    for seed, name in enumerate("ab"):
        add_gate(model, name, Rival([0, 1], WIDTH, 8, seed), "embedding")
    export_onnx(model, noise(2, 8, 20), tmp_path / "model.onnx")
    session, features = (
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
        padded_inputs("whisper")["input_features"],
    )
    for a, b in [(0, 0), (1, 0), (0.4, 1)]:
        feed = {"input_features": features.numpy(), "omega_a": np.float32(a)[...], "omega_b": np.float32(b)[...]}
        with model.use_omega(a=a, b=b), torch.no_grad():
            np.testing.assert_allclose(session.run(None, feed)[0], model(features).logits, atol=1e-4)


def test_depths_that_cannot_be_read_are_refused():
    model = reading("vit")
    before = snapshot(model)
    for depths, place, cause in [([3], "embedding", "2 blocks"), ([0], "input", "only sit at the embedding")]:
        with pytest.raises(InputError, match=cause):
            add_gate(model, "other", Evidence(depths, WIDTH, WIDTH), place)
    assert snapshot(model) == before
    with model.use_omega(device=1), pytest.raises(InputError, match="head was called on its own"):
        model.head(noise(3, WIDTH))
