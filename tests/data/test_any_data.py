"""Lists of files, folders and tables as one manifest, which can skip its bad rows and become batches of windows."""

import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

from congater_audio.data.columns import Columns
from congater_audio.data.dataset import Vocabulary, WindowLoader, clip_loader
from congater_audio.data.manifest import read_data
from congater_audio.data.segments import Segment
from congater_audio.errors import InputError
from tests.data.corpus import RATE, notes, pitch, write_manifest

UNLABELLED = Columns(label=None)


def listed(data, columns=UNLABELLED):
    return read_data(data, columns, seed=None, optional=["path", "label"], skip_bad_rows=True)


@pytest.fixture
def long(tmp_path):
    soundfile.write(tmp_path / "long.wav", notes(300, 500, 700), RATE)
    return tmp_path / "long.wav"


def test_a_list_joins_files_folders_tables_and_segments(long, tmp_path):
    write_manifest(tmp_path / "in/dog", "", audio="a.wav")
    (tmp_path / "in/dog/b.wav").write_text("no sound")
    frame = pd.DataFrame({"take": [long], "Label": "owl"})
    table = write_manifest(tmp_path / "events", "file_name,onset,offset\n../long.wav,3,4\n,0,1\n")

    manifest = listed([long, tmp_path / "in", frame, Segment(long, 1), table], Columns(path="take")).readable()

    assert manifest.table["label"].tolist() == ["", "dog", "owl", "", ""]
    clip = str(tmp_path / "in/dog/a.wav")
    whole = Segment(str(long))
    assert manifest.recordings() == [whole, Segment(clip), whole, Segment(str(long), 1), Segment(str(long), 3, 4)]
    assert manifest.names().tolist() == [str(long), clip, str(long), str(long), "../long.wav"]
    empty_path, damaged = manifest.skipped
    assert f"row 3 of {table}" in empty_path
    assert "b.wav cannot be decoded" in damaged


@pytest.mark.parametrize("container", [pd.Series, np.array, iter])
def test_any_iterable_of_paths_keeps_its_order_and_repeats(container):
    assert listed(container(["b.wav", "a.dat", "b.wav"])).names().tolist() == ["b.wav", "a.dat", "b.wav"]


def test_one_file_or_segment_is_data_too(long):
    assert listed(long).recordings() == [str(long)]
    assert listed(Segment(long, 1, 2, channel=0)).recordings() == [Segment(str(long), 1, 2, channel=0)]
    manifest = listed(long)
    assert read_data(manifest) is manifest


def test_a_companion_file_is_dropped_only_beside_its_real_one(long):
    companion = long.with_name("._long.wav")
    companion.write_bytes(b"\0\5\26\7" + bytes(100))
    assert listed([companion, long]).recordings() == [str(long)]
    alone = listed([companion]).readable()
    assert len(alone) == 0
    assert "._long.wav cannot be decoded" in alone.skipped[0]


def test_a_name_that_is_not_utf8_costs_only_its_own_row(long):
    manifest = listed(["caf\udce9.wav", long])
    assert manifest.recordings() == [str(long)]
    assert "not UTF-8" in manifest.skipped[0]


def test_all_rows_may_be_bad(tmp_path):
    manifest = listed(write_manifest(tmp_path, "path,start,end,label\na.wav,2,1,dog\n"), Columns()).readable()
    assert (manifest.recordings(), len(manifest.skipped)) == ([], 1)


def test_only_optional_columns_may_be_absent():
    frame = pd.DataFrame({"path": ["a.wav"], "mic": "zoom"})
    columns = Columns(group="patient", keep=["mood"], bins={"age": 3}, regression=True)
    optional = ["label", "group", "mood", "age", "mic"]
    manifest = read_data(frame, columns, ["age", "mic"], seed=None, optional=optional)
    assert (manifest.domains, manifest.columns) == (("mic",), UNLABELLED)
    with pytest.raises(InputError, match="no column 'patient'"):
        read_data(frame, columns, ["age"], seed=None, optional=["label", "mood", "age"])
    with pytest.raises(InputError, match="no column 'take'"):
        read_data(frame, Columns(label=None, path="take"), seed=None)


def test_a_stored_record_gives_another_table_the_same_bins_and_kinds():
    frame = pd.DataFrame({"path": list("abcd"), "age": [10, 20, 30, 40], "mood": [0.5, 1, 2, 3], "split": "train"})
    first = read_data(frame, Columns(label=None, keep=["mood"], bins={"age": 2}), ["age"])
    stored = Columns.from_stored(json.loads(json.dumps(asdict(first.columns))))
    other = read_data(frame[2:], stored, ["age"])
    assert other.table["age"].tolist() == ["2: from 30"] * 2
    assert other.numeric == {"mood": "mood"}


def test_labels_can_be_given_and_unknown_ones_dropped():
    manifest = listed(["a.wav", "b.wav", "c.wav"])
    known, unknown = manifest.with_labels(["dog", None, torch.tensor(7)]).with_known_labels(["dog"])
    assert known.table["label"].tolist() == ["dog", "", ""]
    assert unknown.to_dict() == {3: "7"}
    assert manifest.with_labels(["1,5", 2, None], regression=True).table["label"].tolist() == ["1.5", "2", ""]
    with pytest.raises(InputError, match="2 labels for 3 clips"):
        manifest.with_labels("ab")


def test_windows_of_one_file_share_a_group_and_its_label(long, tmp_path):
    write_manifest(tmp_path, "", audio="short.wav")
    manifest = listed([long, tmp_path / "short.wav", tmp_path / "gone.wav"]).with_labels(["owl", None, None])
    skipped = []
    loader = WindowLoader(manifest, Vocabulary(("dog", "owl"), {}), RATE, 4 * RATE, on_skipped=skipped.append)
    for _ in range(2):
        (batch,) = loader
        assert batch["lengths"].tolist() == [4 * RATE, 4 * RATE, RATE // 10]
        assert batch["label"].tolist() == [1, 1, -1]
        assert batch["group"][0] == batch["group"][1] != batch["group"][2]
    assert len(skipped) == 1


def test_labelled_rows_come_first_among_too_many(long):
    manifest = listed([long] * 20).with_labels([None] * 18 + ["owl"] * 2)
    (batch,) = WindowLoader(manifest, Vocabulary(("owl",), {}), RATE, RATE, most_windows=3)
    assert batch["label"].tolist() == [0, 0, -1]


@pytest.mark.parametrize(("options", "hertz"), [({}, 500), ({"crop": "start", "shuffle": True}, 300)])
def test_a_long_clip_keeps_its_middle_or_its_start(long, options, hertz):
    loader = clip_loader(listed([long] * 8), Vocabulary((), {}), RATE, seconds=1, batch_size=8, **options)
    (batch,) = loader
    assert set(map(pitch, batch["waveforms"].numpy())) == {hertz}
