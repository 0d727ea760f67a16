"""Segments of long recordings, and copies of one recording."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile

from congater_audio.data.audio import read_audio, read_crop
from congater_audio.data.checks import check_manifest
from congater_audio.data.columns import Columns
from congater_audio.data.dataset import Annotations, Vocabulary, clip_loader
from congater_audio.data.manifest import read_data, read_manifest
from congater_audio.data.segments import Segment
from congater_audio.errors import InputError
from tests.data.corpus import RATE, notes, pitch, write_manifest

HERTZ = [300, 500, 700]
NEMO = [{"audio_filepath": "long.wav", "offset": at, "duration": 2.5} for at in (0, 3.25, 6.5)]
TABLES = {
    "plain.csv": "path,start,end\nlong.wav,0,2.5\nlong.wav,3.25,5.75\nlong.wav,6.5,9\n",
    "typed.csv": "Path;Start;End\nlong.wav;;2,500\nlong.wav;3,25;5,750\nlong.wav;6,500;\n",
    "rounded.csv": "path,start,duration\nlong.wav,0,2.5\nlong.wav,3.25,2.5\nlong.wav,6.5,2.55\n",
    "nemo.jsonl": "\n".join(map(json.dumps, NEMO)),
}


@pytest.fixture
def long(tmp_path):
    soundfile.write(tmp_path / "long.wav", notes(*HERTZ), RATE)
    return tmp_path / "long.wav"


@pytest.mark.parametrize("name", TABLES)
def test_each_row_is_its_own_part_of_the_file(long, name):
    long.with_name(name).write_text(TABLES[name])
    manifest = read_manifest(long.with_name(name), label=None, seed=None)
    assert check_manifest(manifest, for_training=False).tolist() == [2.5] * 3
    for seconds, samples in ((10, 40000), (1, 16000)):
        (batch,) = clip_loader(manifest, Vocabulary.of(manifest), RATE, seconds=seconds, batch_size=3)
        assert batch["lengths"].tolist() == [samples] * 3 and list(map(pitch, batch["waveforms"].numpy())) == HERTZ
    assert batch["group"].tolist() == [0, 0, 0]
    manifest.save(long.with_name("saved.csv"))
    assert read_manifest(long.with_name("saved.csv"), label=None).recordings() == manifest.recordings()
    assert manifest.readable().recordings() == manifest.recordings()


def test_a_random_crop_stays_inside_its_segment(long):
    crops = [read_crop(Segment(long, 3, 6), RATE, 2 * RATE, place)[0].numpy() for place in (0, 0.3, 0.9999)]
    assert set(map(pitch, crops)) == {500} and len({crop[0] for crop in crops}) > 1


def test_wrong_times_are_reported_with_their_rows(long):
    table = write_manifest(
        long.parent, "path,start,end\n" + "".join(f"long.wav,{t}\n" for t in ("0,1", "2,1", "-1,1", "8,10", "9,"))
    )
    with pytest.raises(InputError) as error:
        read_manifest(table, label=None, seed=None)
    for problem in (
        "after it starts: '2 to 1' (row 3)",
        "before 0 s: '-1 to 1' (row 4)",
        "'8 to 10 of 9 s' (row 5)",
        "(row 6)",
    ):
        assert problem in str(error.value)
    readable = read_data(table, Columns(label=None), seed=None, skip_bad_rows=True).readable()
    assert readable.recordings() == [Segment(str(long), 0, 1)]
    assert len(readable.skipped) == 4
    assert "row 5: The audio file" in readable.skipped[2]
    for late in (Segment(long, 8, 10), Segment(long, 9), Segment(long, 1e30)):
        with pytest.raises(InputError, match="past the end"):
            read_audio(late, RATE)
    with pytest.raises(InputError, match="is no segment"):
        Segment(long, 2, 1)
    with pytest.raises(InputError, match=r"'1:30' \(row 2, end\)\. Write times in seconds"):
        read_manifest(write_manifest(long.parent, "path,start,end\nlong.wav,0,1:30\n"), label=None)


def test_other_columns_of_times_name_no_segments(long):
    for times in ({"duration": 2}, {"start": "2024-05-01 06:00", "end": "2024-05-01 07:00"}):
        assert read_manifest(pd.DataFrame({"path": [long], **times}), label=None, seed=None).recordings() == [str(long)]


def test_a_split_column_may_part_a_file_but_not_repeat_a_segment(long):
    table = pd.DataFrame({"path": long, "start": [0, 3, 6], "end": [3, 6, 9], "label": list("aba")})
    table["split"] = ["train", "train", "test"]
    assert len(check_manifest(read_manifest(table))) == 3
    with pytest.raises(InputError, match=r"in two splits.*from 0 to 3"):
        check_manifest(read_manifest(table.assign(start=[0, 3, 0], end=[3, 6, 3])))


def test_copies_share_a_group_and_a_made_split(tmp_path):
    names = [f"{number}.wav" for number in range(12)]
    write_manifest(tmp_path, "", audio=" ".join(names))
    copies = [shutil.copy(tmp_path / name, tmp_path / f"copy-{name}") for name in names]
    table = pd.DataFrame({"path": [tmp_path / name for name in names * 2] + copies, "nest": ["x", "x", *[""] * 34]})
    for group, units in ((None, 12), ("nest", 11)):
        manifest = read_manifest(table, label=None, group=group)
        codes = Annotations(manifest, Vocabulary.of(manifest))[:]
        for column in (codes["group"], codes["group:file"], manifest.table["split"].to_numpy()):
            assert column[:12].tolist() == column[12:24].tolist() == column[24:].tolist()
        assert (len(codes["group"].unique()), len(codes["group:file"].unique())) == (units, 12)
        assert manifest.splits == ("train", "valid", "test")
    assert read_manifest(table[:12], label=None).group_codes() is None
    with pytest.warns(UserWarning, match=r"copy of a training clip.*row 24\b"):
        check_manifest(read_manifest(table.iloc[[0, 1, 24]].assign(split=["train", "train", "test"]), label=None))


def test_a_wav_and_its_flac_share_a_made_split(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(12):
        samples = rng.normal(0, 0.1, RATE // 4)
        for suffix in ("wav", "flac"):
            soundfile.write(tmp_path / f"{number}.{suffix}", samples, RATE)
    paths = [tmp_path / f"{number}.{suffix}" for suffix in ("wav", "flac") for number in range(12)]
    manifest = read_manifest(pd.DataFrame({"path": paths}), label=None)
    for column in (manifest.table["split"], manifest.group_codes()):
        assert column[:12].tolist() == column[12:].tolist()
    assert manifest.group_codes().nunique() == 12


def test_files_that_differ_in_one_sample_are_no_copies(long):
    samples = notes(*HERTZ)
    samples[-1] = 0.9
    soundfile.write(long.with_name("other.wav"), samples, RATE)
    assert read_manifest(long.parent, label=None, seed=None).group_codes() is None
