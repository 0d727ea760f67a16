import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from torch import nn

import congater_audio as ca
from congater_audio.wrapper.controls import is_wrapped
from tests.backbones.tiny_models import noise, save_classifier, with_random_gates
from tests.training.small_training import Net, fixed_batches, gated_net


def with_linear_gates(model, batches):
    ca.fit(model, batches, objective="linear", open_channels=3, progress=False)
    model.set_omega(device=0.9, location=0.6)
    return model.cpu()


def test_a_merged_model_gives_the_gated_logits_and_loads_with_transformers_alone(tmp_path):
    model = ca.wrap_transformer(save_classifier(tmp_path / "base", "wav2vec2"), ["device", "location"])
    batches = [batch | {"input_values": noise(8, 2000, seed=seed)} for seed, batch in enumerate(fixed_batches())]
    clips = noise(3, 2000, seed=9)
    bare, gated = model(clips).logits, with_linear_gates(model, batches)(clips).logits
    assert (gated - bare).abs().max() > 1e-3
    assert ca.merge(model) is model and not is_wrapped(model)
    model.save_pretrained(tmp_path / "merged")
    assert {path.name for path in (tmp_path / "merged").iterdir()} == {"config.json", "model.safetensors"}
    loaded = transformers.AutoModelForAudioClassification.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(loaded(clips).logits, gated, atol=1e-5, rtol=1e-4)


def test_gates_that_are_off_are_only_removed():
    model, frames = gated_net(), noise(2, 5, 4)
    expected = model(frames)
    assert torch.equal(ca.merge(model)(frames), expected)
    assert model.state_dict().keys() == Net(True).state_dict().keys()


@pytest.mark.parametrize(
    ("head", "objective", "cause"),
    [
        (nn.Linear(8, 3), "robust", "has a scaling gate"),
        (nn.Linear(8, 3, bias=False), "linear", "No nn.Linear with a bias"),
        (nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 3)), "linear", "No nn.Linear with a bias"),
    ],
)
def test_what_cannot_be_folded_is_refused_and_keeps_its_gates(head, objective, cause):
    model, frames = Net(False).eval(), noise(2, 5, 4)
    model.head = head
    ca.fit(ca.wrap_transformer(model, ["device"]), fixed_batches(), objective=objective, epochs=1, progress=False)
    model.cpu().set_omega(device=1)
    expected = model(frames)
    with pytest.raises(ca.InputError, match=f"{cause}.*export_onnx"):
        ca.merge(model)
    assert torch.equal(model(frames), expected) and is_wrapped(model)


def test_an_omega_for_each_clip_is_refused(tmp_path):
    model = with_linear_gates(gated_net(), fixed_batches())
    with model.use_omega(device=torch.tensor([0.1, 0.2])):
        with pytest.raises(ca.InputError, match="one ω for all"):
            ca.merge(model)
        with pytest.raises(ca.InputError, match="one ω for all"):
            ca.export_onnx(model, noise(2, 5, 4), tmp_path / "model.onnx", merge=True)


def test_a_merged_file_takes_no_omega_and_holds_no_gate_that_is_off(tmp_path):
    model, frames = with_random_gates(Net(False).eval()), noise(3, 5, 4)
    model.set_omega(device=0.7)
    signature = ca.export_onnx(model, frames, tmp_path / "model.onnx", merge=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert signature.omega_inputs == {} and [one.name for one in session.get_inputs()] == ["frames"]
    np.testing.assert_allclose(session.run(None, {"frames": frames.numpy()})[0], model(frames).detach(), atol=1e-5)
    operators = [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node]
    assert operators.count("Sigmoid") == len(model.blocks)
