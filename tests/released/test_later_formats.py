"""What releases stored from format 2 on. Every later release must open it whole, so it is never written again."""

import json
import shutil

import pytest
from torch.testing import assert_close

from congater_audio import AudioClassifier
from congater_audio.wrapper.controller import Purpose
from congater_audio.wrapper.controls import controller_of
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


@pytest.mark.parametrize(
    ("name", "purposes"),
    [
        ("format-1/whisper-run", {"device": Purpose("erasing"), "speaker": Purpose("erasing")}),
        ("format-2/blind-run", {"recorder": Purpose("compensating"), "phone": Purpose("adapted")}),
        ("format-2/layer-run", {"device": Purpose("erasing", "frames")}),
        ("format-2/ctc-run", {"device": Purpose("erasing")}),
        ("version-0.3/labelled-adaptation-run", {"device": Purpose("erasing"), "phone": Purpose("adapted")}),
    ],
)
def test_the_dials_of_earlier_formats_get_their_roles_and_places(name, purposes):
    assert controller_of(AudioClassifier.from_pretrained(FIXTURES / name)).purposes == purposes


def test_a_copied_run_keeps_its_split(tmp_path):
    run = FIXTURES / "version-0.3" / "labelled-adaptation-run"
    AudioClassifier.from_pretrained(run).save_pretrained(tmp_path)
    assert (tmp_path / "split.csv").read_text() == (run / "split.csv").read_text()
    assert len(controller_of(AudioClassifier.from_pretrained(tmp_path)).known_clips) == 48


def test_a_run_that_version_0_3_copied_without_its_split_opens_and_says_so(tmp_path):
    run = shutil.copytree(FIXTURES / "version-0.3" / "labelled-adaptation-run", tmp_path / "run")
    (run / "split.csv").unlink()
    with pytest.warns(UserWarning, match=r"lost its split\.csv"):
        assert list(AudioClassifier.from_pretrained(run).get_omega()) == ["device", "phone"]
