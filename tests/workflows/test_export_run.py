"""A classifier as an ONNX file, and the example that serves it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import soundfile
import transformers

from congater_audio.errors import InputError
from congater_audio.workflows import export
from congater_audio.workflows.export import export_classifier
from tests.backbones import tiny_models
from tests.backbones.tiny_models import AST, CLAP, LABELS, noise, tiny_classifier
from tests.cli.program import refusal, succeed

EXAMPLE = Path(__file__).parents[2] / "examples" / "serve_onnx.py"
DEPTH = {kind: {"num_hidden_layers": 1} for kind in (AST, "wav2vec2-conformer", "wav2vec2-bert")}
RUN_AND_REPORT_TORCH = (
    "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__');"
    "assert 'torch' not in sys.modules and 'congater_audio' not in sys.modules"
)


@pytest.fixture(autouse=True)
def one_block(monkeypatch):
    """An export's time grows with its graph."""
    wrap = tiny_models.with_random_gates
    config = tiny_models.tiny_config
    monkeypatch.setattr(tiny_models, "with_random_gates", lambda model: wrap(model, blocks=[-1]))
    monkeypatch.setattr(tiny_models, "tiny_config", lambda kind, **more: config(kind, **DEPTH.get(kind, {}), **more))


def exported(folder, kind, labels=LABELS, **options):
    classifier = tiny_classifier(folder / "model", kind, labels, **options)
    classifier.set_omega(place=0.4)
    summary = export_classifier(classifier, folder / "model.onnx")
    assert summary.largest_difference < 1e-4
    assert summary.size_bytes == (folder / "model.onnx").stat().st_size
    return classifier, summary, onnxruntime.InferenceSession(summary.path)


def omega_inputs(device, place):
    return {"omega_device": np.array(device, np.float32), "omega_place": np.array(place, np.float32)}


def serve(*arguments):
    command = [sys.executable, "-c", RUN_AND_REPORT_TORCH, EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(("kind", "multi_label"), [("passt-mini", False), ("fine-tuned whisper", True)])
def test_example_serves_a_run_without_torch(tmp_path, kind, multi_label):
    classifier, summary, session = exported(tmp_path, kind, multi_label=multi_label, window_seconds=0.5)
    assert (summary.input, summary.input_shape) == ("waveforms", ["batch", "samples"])
    assert {
        key: json.loads(value)
        for key, value in session.get_modelmeta().custom_metadata_map.items()
        if key in ("sample_rate", "labels", "domains", "omega")
    } == {
        "sample_rate": classifier.sample_rate,
        "labels": LABELS,
        "domains": ["device", "place"],
        "omega": {"device": 0.0, "place": 0.4},
    }

    soundfile.write(tmp_path / "clip.wav", noise(46_000, 2).numpy(), 44_100)
    served = serve(summary.path, tmp_path / "clip.wav", "--omega", "device=0.9")
    assert served.returncode == 0, served.stderr
    classifier.set_omega(device=0.9)
    (expected,) = classifier.predict(tmp_path / "clip.wav")
    assert json.loads(served.stdout)["label"] == expected.label
    assert json.loads(served.stdout)["scores"] == pytest.approx(expected.scores, abs=1e-4)
    refused = serve(summary.path, tmp_path / "clip.wav", "--omega", "device=2")
    assert (refused.returncode, "a value in [0, 1]" in refused.stderr) == (2, True)


def test_run_without_labels_gives_embeddings_for_any_length_even_with_rotary_positions(tmp_path):
    classifier, summary, session = exported(
        tmp_path, "wav2vec2-conformer", None, config={"position_embeddings_type": "rotary"}
    )
    assert (summary.outputs, session.get_modelmeta().custom_metadata_map["task"]) == (["embedding"], "embedding")
    classifier.set_omega(device=1.0)
    waveforms = noise(4, 40_000)
    (embedding,) = session.run(None, {"waveforms": waveforms.numpy()} | omega_inputs(1.0, 0.4))
    np.testing.assert_allclose(embedding, classifier(waveforms).detach(), atol=1e-4, rtol=0)


def test_ast_takes_features_from_the_extractor_in_its_metadata_and_a_wrong_file_is_not_written(tmp_path, monkeypatch):
    classifier, summary, session = exported(tmp_path, f"fine-tuned {AST}")
    metadata = session.get_modelmeta().custom_metadata_map
    assert (metadata["input"], summary.input_shape) == ("features", ["batch", 100, 32])
    extractor = transformers.ASTFeatureExtractor.from_dict(json.loads(metadata["feature_extractor"]))
    features = extractor(noise(8000).numpy(), sampling_rate=16_000, return_tensors="np")["input_values"]
    (logits,) = session.run(["logits"], {"features": features} | omega_inputs(0.0, 0.4))
    np.testing.assert_allclose(logits, classifier(noise(1, 8000)).detach(), atol=1e-4, rtol=0)

    def export_the_old_weights(model, example, path, **_):
        shutil.copy(summary.path, path)
        return mock.Mock(inputs=["features"], omega_inputs=summary.omega_inputs, outputs=summary.outputs)

    classifier.backbone.classifier.dense.bias.data += 1
    monkeypatch.setattr(export, "export_onnx", export_the_old_weights)
    with pytest.raises(InputError, match="logits differ from PyTorch's by 1 "):
        export_classifier(classifier, tmp_path / "out" / "model.onnx")
    assert not list((tmp_path / "out").iterdir())
    with pytest.raises(InputError, match="is a folder"):
        export_classifier(classifier, tmp_path)


@pytest.mark.parametrize(
    ("kind", "config"),
    [("wav2vec2-bert", {}), (CLAP, {"enable_fusion": True, "fusion_type": "aff_2d"})],
    ids=["wav2vec2-bert", "fused CLAP"],
)
def test_the_extractors_own_output_is_served_at_odd_and_even_frames(tmp_path, kind, config):
    classifier, _, session = exported(tmp_path, kind, config=config)
    for samples in (4000, 4160):
        batch = classifier.frontend.extractor(list(noise(2, samples).numpy()), sampling_rate=classifier.sample_rate)
        features = np.array(batch["input_features"], np.float32)
        (logits,) = session.run(["logits"], {"features": features} | omega_inputs(0.0, 0.4))
        np.testing.assert_allclose(logits, classifier(noise(2, samples)).detach(), atol=1e-4, rtol=0)


def test_merge_fixes_omega_and_will_not_drop_every_gate_unasked(tmp_path):
    classifier = tiny_classifier(tmp_path / "model", "whisper", None).eval()
    classifier.save_pretrained(tmp_path / "run")
    command = "export", tmp_path / "run", tmp_path / "model.onnx", "--merge"
    assert "stored at ω = 0" in refusal(*command)
    assert "Fixed ω: device=0.8 place=0" in succeed(*command, "--omega", "device=0.8").out
    classifier.set_omega(device=0.8)
    waveforms = noise(2, 9000)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert [one.shape for one in session.get_inputs()] == [["batch", "samples"]]
    (embedding,) = session.run(["embedding"], {"waveforms": waveforms.numpy()})
    np.testing.assert_allclose(embedding, classifier(waveforms).detach(), atol=1e-4)
