"""What releases stored from format 2 on. Every later release must open it whole, so it is never written again."""

import json

import pytest
from torch.testing import assert_close

from congater_audio import AudioClassifier
from tests.released.recording import FIXTURES, stored_outputs


def recorded_outputs():
    outputs = {}
    for folder in [FIXTURES / "format-2", *sorted(FIXTURES.glob("version-*"))]:
        for name, recorded in json.loads((folder / "outputs.json").read_text()).items():
            outputs[f"{folder.name}/{name}"] = recorded
    return outputs


OUTPUTS = recorded_outputs()


@pytest.mark.parametrize("name", OUTPUTS)
def test_what_was_stored_gives_its_recorded_outputs_at_every_omega(name):
    assert_close(stored_outputs(FIXTURES / name), OUTPUTS[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in OUTPUTS if name.endswith("-run")])
def test_a_run_saved_again_loses_nothing(name, tmp_path):
    old = AudioClassifier.from_pretrained(FIXTURES / name)
    old.save_pretrained(tmp_path)
    new = AudioClassifier.from_pretrained(tmp_path)
    for attribute in ("labels", "task", "metadata", "on_frames", "alphabet"):
        assert getattr(new, attribute) == getattr(old, attribute)
    assert {path.name for path in tmp_path.iterdir()} >= {path.name for path in (FIXTURES / name).iterdir()}
    assert_close(stored_outputs(tmp_path), OUTPUTS[name], atol=1e-3, rtol=0)
