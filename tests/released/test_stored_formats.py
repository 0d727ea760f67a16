"""Folders that a release wrote. Every later one must open them whole, so they are never written again."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

from congater_audio import AudioClassifier, PaSST, PaSSTMel, load_gates
from tests.released.recording import WAVEFORMS, stored_outputs

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text())
CHIRP = torch.sin(torch.arange(8000.0) ** 2 / 9000)[None] / 2


@pytest.mark.parametrize("name", ["passt-run", "whisper-run", "wav2vec2-run"])
def test_a_run_gives_the_logits_that_it_gave_when_stored(name):
    classifier = AudioClassifier.from_pretrained(VERSION_1 / name)
    assert classifier.labels == ["dog", "rain", "bell"]
    assert classifier.get_omega() == {"device": 0.75, "speaker": 0.25}
    assert classifier.metadata == {"columns": {"label": "label", "group": "patient", "path": "path", "split": "split"}}
    torch.testing.assert_close(classifier(CHIRP), torch.tensor(EXPECTED[name]), atol=1e-3, rtol=0)


def test_gates_give_the_logits_that_they_gave_when_stored():
    model = PaSST(3, width=8, depth=2, heads=2).eval()
    model.load_state_dict(safetensors.torch.load_file(VERSION_1 / "passt-run" / "model.safetensors"))
    load_gates(model, VERSION_1 / "gates")
    assert model.get_omega() == {"location": 0.5}
    torch.testing.assert_close(model(PaSSTMel()(CHIRP)), torch.tensor(EXPECTED["gates"]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "recorded"), json.loads((VERSION_1 / "outputs.json").read_text()).items())
def test_stored_folders_give_their_recorded_outputs_at_every_omega(name, recorded):
    torch.testing.assert_close(stored_outputs(VERSION_1 / name), recorded, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in VERSION_1.glob("*/run.json")))
def test_a_run_saved_again_loses_nothing(name, tmp_path):
    old = AudioClassifier.from_pretrained(VERSION_1 / name)
    old.save_pretrained(tmp_path)
    new = AudioClassifier.from_pretrained(tmp_path)
    assert (new.labels, new.task, new.metadata, new.get_omega()) == (
        old.labels,
        old.task,
        old.metadata,
        old.get_omega(),
    )
    assert stored_outputs(tmp_path) == stored_outputs(VERSION_1 / name)


def test_a_run_for_tags_scores_each_on_its_own():
    classifier = AudioClassifier.from_pretrained(VERSION_1 / "tags-run")
    (prediction,) = classifier.predict(WAVEFORMS[0], sample_rate=16_000)
    logits = json.loads((VERSION_1 / "outputs.json").read_text())["tags-run"]["stored"]["output"][0]
    assert list(prediction.scores.values()) == pytest.approx(torch.tensor(logits).sigmoid().tolist(), abs=1e-3)
