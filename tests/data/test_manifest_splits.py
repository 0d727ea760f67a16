import pandas as pd
import pytest

from congater_audio.data import splits
from congater_audio.data.manifest import read_manifest
from congater_audio.errors import InputError
from tests.data.corpus import write_manifest

HEADER = "path,label,patient\n"
ROWS = [f"{clip}.wav,{'rare' if clip < 70 else 'common'},p{clip // 5}\n" for clip in range(280)]


@pytest.mark.parametrize(("group", "most_units"), [(None, 5000), ("patient", 5000), ("patient", 10)])
def test_a_made_split_is_stratified_and_keeps_groups_whole(tmp_path, monkeypatch, group, most_units):
    monkeypatch.setattr(splits, "_MOST_UNITS_TO_BALANCE", most_units)
    manifest = read_manifest(write_manifest(tmp_path, HEADER + "".join(ROWS)), group=group)
    assert manifest.split_was_made
    assert pd.crosstab(manifest.table["split"], manifest.table["label"]).to_dict() == {
        "common": {"train": 150, "valid": 30, "test": 30},
        "rare": {"train": 50, "valid": 10, "test": 10},
    }
    if group:
        assert (manifest.table.groupby("group")["split"].nunique() == 1).all()


@pytest.mark.parametrize("group", [None, "patient"])
def test_a_made_split_follows_the_seed_and_not_the_folder_or_row_order(tmp_path, group):
    def split(folder, rows, seed):
        path = write_manifest(tmp_path / folder, HEADER + "".join(rows))
        return read_manifest(path, group=group, seed=seed).table["split"].tolist()

    assert split("here", ROWS, 0) == split("there", ROWS[::-1], 0)[::-1]
    assert split("here", ROWS, 0) != split("here", ROWS, 1)


def test_a_made_split_survives_saving(tmp_path):
    manifest = read_manifest(write_manifest(tmp_path, HEADER + "".join(ROWS)), group="patient")
    manifest.save(tmp_path / "run" / "manifest.csv")
    again = read_manifest(tmp_path / "run" / "manifest.csv", group="group", seed=5)
    assert not again.split_was_made
    pd.testing.assert_frame_equal(again.table, manifest.table)


def test_without_labels_the_first_domain_is_spread(tmp_path):
    path = write_manifest(tmp_path, "path,device,patient\n" + "".join(ROWS))
    test = read_manifest(path, ["device"], label=None).select("test")
    assert test.table["device"].value_counts().to_dict() == {"common": 30, "rare": 10}


def test_two_groups_are_too_few(tmp_path):
    with pytest.raises(InputError, match="cannot be made from 2"):
        read_manifest(write_manifest(tmp_path, HEADER + "".join(ROWS[:10])), group="patient")
