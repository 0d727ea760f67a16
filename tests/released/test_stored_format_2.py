"""What version 0.2.0 stored. Every later one must open it whole, so it is never written again."""

import json

import pytest
import torch

from congater_audio import AudioClassifier
from tests.released.recording_2 import VERSION_2, stored_outputs

OUTPUTS = json.loads((VERSION_2 / "outputs.json").read_text())


@pytest.mark.parametrize("name", OUTPUTS)
def test_what_was_stored_gives_its_recorded_outputs_at_every_omega(name):
    torch.testing.assert_close(stored_outputs(VERSION_2 / name), OUTPUTS[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in OUTPUTS if name.endswith("-run")])
def test_a_run_saved_again_loses_nothing(name, tmp_path):
    old = AudioClassifier.from_pretrained(VERSION_2 / name)
    old.save_pretrained(tmp_path)
    new = AudioClassifier.from_pretrained(tmp_path)
    for attribute in ("labels", "task", "metadata", "on_frames", "alphabet"):
        assert getattr(new, attribute) == getattr(old, attribute)
    assert new.on_frames == (name == "layer-run") and (new.task == "transcript") == (name == "ctc-run")
    torch.testing.assert_close(stored_outputs(tmp_path), OUTPUTS[name], atol=1e-3, rtol=0)
