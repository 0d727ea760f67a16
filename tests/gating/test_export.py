import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from congater_audio.backbones.families import FAMILIES
from congater_audio.backbones.passt import PaSST
from congater_audio.errors import InputError
from congater_audio.wrapper import export
from congater_audio.wrapper.embedding import embed, logits_of
from congater_audio.wrapper.export import export_onnx
from tests.backbones.tiny_models import AST, noise, tiny_config, with_random_gates

OMEGAS = [(0.0, 0.0), (0.3, 0.0), (0.0, 1.0), (1.0, 0.6)]


class Tagger(nn.Module):
    """No audio model: two tensors and a constant in, through a table look-up."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens, offsets, scale=1.0):
        return self.head(self.encoder(self.table(tokens) + offsets * scale).mean(dim=1))


def tagger_inputs(batch, length):
    return torch.arange(batch * length).view(batch, length) % 10, noise(batch, length, 8)


def run_onnx(path, inputs, device, place):
    omega = {"omega_device": np.array(device, np.float32), "omega_place": np.array(place, np.float32)}
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()} | omega)


@pytest.mark.parametrize(
    ("build", "name", "shape"),
    [
        (lambda: PaSST(3, width=24, depth=2, heads=3, patchout_freq=6), "mel", (1, 128, 50)),
        (lambda: FAMILIES[AST].classifier_class(tiny_config(AST, num_hidden_layers=1)), "input_values", (100, 32)),
    ],
    ids=["PaSST", "AST"],
)
def test_matches_pytorch_at_any_omega_and_batch_size(tmp_path, build, name, shape):
    torch.manual_seed(0)
    model = with_random_gates(build())
    signature = export_onnx(model.train(), noise(1, *shape), tmp_path / "model.onnx")
    assert (signature.inputs, signature.outputs) == ([name], ["logits"])
    model.eval()
    for batch in (1, 2, 5):
        features, results = 5 * noise(batch, *shape, seed=batch), []
        for device, place in OMEGAS:
            model.set_omega(device=device, place=place)
            (logits,) = run_onnx(tmp_path / "model.onnx", {name: features}, device, place)
            np.testing.assert_allclose(logits, logits_of(model(features)).detach(), atol=1e-4, rtol=0)
            results.append(logits)
        assert all(np.abs(logits - results[0]).max() > 1e-3 for logits in results[1:])


def test_several_inputs_metadata_and_an_unchanged_model(tmp_path):
    model = with_random_gates(Tagger(), rank=2, normalize=True)
    model.set_omega(place=0.25)
    model.head.eval()
    modes = [module.training for module in model.modules()]
    export_onnx(
        model,
        (*tagger_inputs(2, 5), 3.0),
        tmp_path / "model.onnx",
        metadata={"note": "é", "rate": 8000},
        dynamic_axes={"tokens": {1: "length"}, "offsets": {1: "length"}},
        with_embedding=True,
    )
    assert [module.training for module in model.modules()] == modes
    assert model.get_omega() == {"device": 0.0, "place": 0.25}
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert b"test_export.py" not in (tmp_path / "model.onnx").read_bytes()

    tokens, offsets = tagger_inputs(3, 7)
    outputs = run_onnx(tmp_path / "model.onnx", {"tokens": tokens, "offsets": offsets}, 0.0, 0.25)
    for actual, expected in zip(outputs, embed(model.eval(), tokens, offsets, 3.0), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-4, rtol=0)
    metadata = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert (metadata["note"], metadata["rate"], metadata["domains"]) == ("é", "8000", '["device", "place"]')
    assert json.loads(metadata["omega"]) == {"device": 0.0, "place": 0.25}


def test_headless_encoder_gives_its_masked_embedding(tmp_path):
    model = with_random_gates(FAMILIES["wav2vec2"].encoder_class(tiny_config("wav2vec2", num_hidden_layers=1)).eval())

    def inputs(*lengths):
        mask = torch.arange(4000) < torch.tensor(lengths)[:, None]
        return {"input_values": noise(len(lengths), 4000), "attention_mask": mask.long()}

    # An example with no padding must not make the file ignore its mask.
    assert export_onnx(model, inputs(4000) | {"return_dict": True}, tmp_path / "model.onnx").outputs == ["embedding"]
    model.set_omega(device=0.8)
    (embedding,) = run_onnx(tmp_path / "model.onnx", inputs(4000, 1500, 2500), 0.8, 0.0)
    np.testing.assert_allclose(embedding, embed(model, **inputs(4000, 1500, 2500))[1].detach(), atol=1e-4, rtol=0)


def test_failed_export_keeps_the_old_file_and_the_model(tmp_path):
    class Branching(Tagger):
        def forward(self, tokens, offsets):
            return super().forward(tokens, offsets, float(offsets.numpy().max()))

    model, path = with_random_gates(Branching()).eval(), tmp_path / "model.onnx"
    path.write_bytes(b"old")
    before = model(*tagger_inputs(2, 5))
    with pytest.raises(InputError, match="Branching could not be exported"):
        export_onnx(model, tagger_inputs(2, 5), path)
    assert path.read_bytes() == b"old"
    assert torch.equal(model(*tagger_inputs(2, 5)), before)


def test_batch_size_that_the_model_fixes_is_refused(tmp_path):
    model = with_random_gates(nn.Sequential(nn.LayerNorm(8), nn.Flatten(0), nn.Unflatten(0, (2, 8))), blocks=["0"])
    with pytest.raises(InputError, match="could not be exported"):
        export_onnx(model, noise(2, 8), tmp_path / "model.onnx")


def test_bad_arguments_are_refused(tmp_path, monkeypatch):
    model, example, path = with_random_gates(Tagger()), tagger_inputs(2, 5), tmp_path / "model.onnx"
    for arguments, options, cause in [
        ((Tagger(), example, path), {}, "no gates"),
        ((model, "text", path), {}, "no batch of tensors"),
        ((model, example, tmp_path), {}, "is a folder"),
        ((model, example, path), {"input_names": ["one"]}, "Give 2 different names"),
        ((model, example, path), {"dynamic_axes": {"other": {1: "n"}}}, "tokens, offsets"),
        ((model, example, path), {"metadata": {"when": object()}}, "not JSON"),
    ]:
        with pytest.raises(InputError, match=cause):
            export_onnx(*arguments, **options)
    monkeypatch.setattr(export, "MAX_WEIGHT_BYTES", 100)
    with pytest.raises(InputError, match="one ONNX file holds"):
        export_onnx(model, example, path)
    assert not path.exists()
