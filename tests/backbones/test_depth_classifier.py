"""The head on pooled depths, for every family of backbones."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from congater_audio import AudioClassifier, InputError, embed, export_onnx, unwrap
from congater_audio.backbones.depth_classifier import DepthClassifier
from congater_audio.backbones.descriptions import check_model, describe_model
from congater_audio.backbones.families import FAMILIES
from congater_audio.hooks.discovery import discover_blocks
from tests.backbones.tiny_models import CLAP, LABELS, noise, tiny_classifier, with_random_gates
from tests.gating.every_place import with_depth_gate
from tests.gating.test_depths import depths_of, runner_for

BATCH = {"waveforms": noise(3, 9_000), "lengths": torch.tensor([9_000, 4_000, 8_000])}


def on_depths(plain, depths):
    model = DepthClassifier.from_classifier(plain.backbone, depths, width=6)
    return AudioClassifier(plain.frontend, with_random_gates(model), LABELS)


@pytest.mark.parametrize("kind", [*FAMILIES, "passt-mini"])
@torch.no_grad()
def test_it_reads_the_depths_of_the_whole_encoder_and_is_stored_in_a_run(tmp_path, kind):
    plain = unwrap(tiny_classifier(tmp_path, kind))
    depths = depths_of(plain, BATCH)[:, :2]
    classifier = on_depths(plain, [0, 1])
    model = classifier.backbone
    assert len(discover_blocks(model)) == (2 if kind == CLAP else 1)
    assert_close(depths_of(classifier, BATCH)[:, :2], depths)
    logits, embedding = embed(classifier, **BATCH)
    assert_close(embedding, model.reduce(depths.flatten(1)))
    assert_close(logits, model.head(embedding))

    classifier.set_omega(device=0.8)
    classifier.save_pretrained(tmp_path / "run")
    gated = classifier(**BATCH)
    assert not torch.allclose(gated, logits)
    for restored in (AudioClassifier.from_pretrained(tmp_path / "run"), copy.deepcopy(classifier)):
        assert_close(restored(**BATCH), gated)


@pytest.mark.parametrize(("kind", "top"), [("whisper", False), ("passt-mini", True)])
@torch.no_grad()
def test_the_lowest_or_the_highest_depth_serves_alone(tmp_path, kind, top):
    plain = unwrap(tiny_classifier(tmp_path, kind))
    depths = depths_of(plain, BATCH)
    depth = depths.shape[1] - 1 if top else 0
    classifier = on_depths(plain, [depth])
    assert_close(embed(classifier, **BATCH)[1], classifier.backbone.reduce(depths[:, depth]))


def test_replayed_and_compiled_passes_see_the_gated_depths(tmp_path):
    plain = unwrap(tiny_classifier(tmp_path, "whisper"))
    model = with_random_gates(DepthClassifier.from_classifier(plain.backbone, [1, 2], width=6), blocks=[-1])
    batch = {"features": noise(2, 80, 20)}
    with_depth_gate(model, batch)
    collected = runner_for(model, batch).collect([batch], [{}, {"device": 0.5}])
    model.set_omega(device=0.5)
    assert_close(collected.logits[1], model(**batch))
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(**batch), model(**batch))


@pytest.mark.parametrize("kind", ["whisper", "passt-mini"])
def test_onnx_takes_any_length_and_holds_only_the_blocks_that_are_read(tmp_path, kind):
    classifier = on_depths(unwrap(tiny_classifier(tmp_path, kind)), [0, 1])
    with_depth_gate(classifier, BATCH, block_width=classifier.backbone.reduce.in_features // 4)
    path = tmp_path / "model.onnx"
    export_onnx(classifier, noise(2, 9_000), path, dynamic_axes={"waveforms": {1: "samples"}})
    assert sum(node.op_type in ("Softmax", "Attention") for node in onnx.load(path).graph.node) == 1
    waveforms = noise(3, 14_000)
    feed = {"waveforms": waveforms.numpy(), "omega_device": np.float32(0.7)[...], "omega_place": np.float32(0)[...]}
    with classifier.use_omega(device=0.7), torch.no_grad():
        np.testing.assert_allclose(
            onnxruntime.InferenceSession(path).run(None, feed)[0], classifier(waveforms), atol=1e-3
        )


def test_a_refusal_leaves_the_classifier_whole(tmp_path):
    model = tiny_classifier(tmp_path, "whisper").backbone
    with pytest.raises(InputError, match="no gates"):
        DepthClassifier.from_classifier(model, [0], 4)
    weights = unwrap(model).state_dict().keys()
    for depths, width, cause in [
        ([3], 4, "2 blocks"),
        ([], 4, "at least one"),
        ([1, 0], 4, "order"),
        ([1], 0, "width"),
    ]:
        with pytest.raises(InputError, match=cause):
            DepthClassifier.from_classifier(model, depths, width)
    assert model.state_dict().keys() == weights


def test_the_limits_on_a_description_reach_its_trunk(tmp_path):
    model = DepthClassifier.from_classifier(unwrap(tiny_classifier(tmp_path, "passt-mini")).backbone, [1], 4)
    description = describe_model(model)
    description["trunk"]["options"]["depth"] = 100_000
    with pytest.raises(InputError, match="depth is too large"):
        check_model(description, model.state_dict())
