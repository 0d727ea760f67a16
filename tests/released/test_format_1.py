"""What version 0.1 stored. Every later release must open it whole, so it is never written again."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

from congater_audio import AudioClassifier, PaSSTMel, embed, get_omega, load_gates, use_omega
from tests.released.recording import FIXTURES, WAVEFORMS, bare_passt

FORMAT_1 = FIXTURES / "format-1"
FIRST_CLIP_LOGITS = json.loads((FORMAT_1 / "expected.json").read_text())
OUTPUTS = json.loads((FORMAT_1 / "outputs.json").read_text())


def opened(folder):
    """The stored model, and its input for WAVEFORMS."""
    if (folder / "run.json").exists():
        return AudioClassifier.from_pretrained(folder), WAVEFORMS
    if (folder / "config.json").exists():
        return load_gates(transformers.AutoModelForAudioClassification.from_pretrained(folder), folder), WAVEFORMS
    return load_gates(bare_passt(), folder), PaSSTMel()(WAVEFORMS)


@torch.no_grad()
def outputs_along_the_dial(model, inputs):
    domains = list(get_omega(model))
    first, last = domains[0], domains[-1]
    settings = {
        "stored": {},
        "off": {first: 0, last: 0},
        "low": {last: 0, first: 0.3},
        "high": {first: 0.9, last: 0.55},
        "full": {first: 1, last: 1},
        "per sample": {last: 0, first: torch.tensor([0.2, 1.0])},
    }
    outputs = {}
    for name, omega in settings.items():
        with use_omega(model, omega):
            output, embedding = embed(model, inputs)
        outputs[name] = {"output": getattr(output, "logits", output).tolist(), "embedding": embedding.tolist()}
    return outputs


@pytest.mark.parametrize("name", ["passt-run", "whisper-run", "wav2vec2-run"])
def test_a_run_keeps_its_labels_omega_and_metadata(name):
    classifier = AudioClassifier.from_pretrained(FORMAT_1 / name)
    assert classifier.labels == ["dog", "rain", "bell"]
    assert classifier.get_omega() == {"device": 0.75, "speaker": 0.25}
    assert classifier.metadata == {"columns": {"label": "label", "group": "patient", "path": "path", "split": "split"}}


@pytest.mark.parametrize("name", FIRST_CLIP_LOGITS)
def test_one_clip_gets_the_logits_that_it_got_when_stored(name):
    model, inputs = opened(FORMAT_1 / name)
    assert_close(model(inputs[:1]), torch.tensor(FIRST_CLIP_LOGITS[name]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", OUTPUTS)
def test_stored_folders_give_their_recorded_outputs_at_every_omega(name):
    assert_close(outputs_along_the_dial(*opened(FORMAT_1 / name)), OUTPUTS[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in OUTPUTS if name.endswith("-run")])
def test_a_run_saved_again_loses_nothing(name, tmp_path):
    old = AudioClassifier.from_pretrained(FORMAT_1 / name)
    old.save_pretrained(tmp_path)
    new = AudioClassifier.from_pretrained(tmp_path)
    for attribute in ("labels", "task", "metadata"):
        assert getattr(new, attribute) == getattr(old, attribute)
    assert outputs_along_the_dial(new, WAVEFORMS) == outputs_along_the_dial(old, WAVEFORMS)


def test_a_run_for_tags_scores_each_on_its_own():
    classifier = AudioClassifier.from_pretrained(FORMAT_1 / "tags-run")
    (prediction,) = classifier.predict(WAVEFORMS[0], sample_rate=16_000)
    logits = torch.tensor(OUTPUTS["tags-run"]["stored"]["output"][0])
    assert list(prediction.scores.values()) == pytest.approx(logits.sigmoid().tolist(), abs=1e-3)
