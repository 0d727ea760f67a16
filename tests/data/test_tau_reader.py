import shutil

import pytest

from congater_audio.data.checks import check_manifest
from congater_audio.data.tau import read_tau
from congater_audio.errors import InputError
from tests.data.tau_folder import CITIES, DEVICES, SCENES, SEEN_DEVICES, write_tau_folder


@pytest.fixture
def root(tmp_path):
    return write_tau_folder(tmp_path, rate=1000)


@pytest.mark.parametrize(("edition", "seconds", "name"), [(2022, 1, "0-0-a.wav"), (2020, 10, "0-a.wav")])
def test_both_editions_give_the_official_split(tmp_path, edition, seconds, name):
    root = write_tau_folder(tmp_path, edition=edition, rate=1000)
    manifest = read_tau(root)
    assert manifest.domains == ("device", "location")
    assert manifest.table["split"].value_counts().to_dict() == {"train": 60, "test": 90}
    assert manifest.table.loc[2].to_dict() == {
        "path": str(root / f"audio/airport-barcelona-0-{name}"),
        "label": "airport",
        "split": "train",
        "group": "barcelona-0",
        "device": "a",
        "location": "barcelona",
    }
    assert set(manifest.select("train").table["device"]) == set(SEEN_DEVICES)
    assert set(manifest.select("test").table["device"]) == set(DEVICES)
    assert (set(manifest.table["label"]), set(manifest.table["location"])) == (set(SCENES), set(CITIES))
    assert set(check_manifest(manifest)) == {seconds}
    assert read_tau(tmp_path).table.equals(manifest.table)


def test_every_missing_part_is_named(root):
    shutil.rmtree(root / "audio")
    (root / "evaluation_setup/fold1_evaluate.csv").unlink()
    with pytest.raises(InputError, match=r"lacks audio/, evaluation_setup/fold1_evaluate\.csv"):
        read_tau(root.parent)


def test_missing_audio_is_counted(root):
    for path in root.glob("audio/tram-*-s6.wav"):
        path.unlink()
    with pytest.raises(InputError, match="lacks 1 of its 150 audio files: audio/tram-"):
        read_tau(root)


def test_folds_must_agree_with_meta(root):
    folds = root / "evaluation_setup"
    (folds / "fold1_evaluate.csv").write_text((folds / "fold1_train.csv").read_text() + "audio/other.wav\tbus\n")
    with pytest.raises(InputError, match=r"(?s)lacks the clip: 'audio/other.wav' \(row 62\).*in both folds"):
        read_tau(root)


def test_a_folder_with_two_editions_is_unclear(root):
    (root.parent / root.name.replace("2022", "2020")).mkdir()
    with pytest.raises(InputError, match="several TAU sets"):
        read_tau(root.parent)
