"""The columns that say which part of a file a row is. One that might say so is never passed over."""

import numpy as np
import pandas as pd
import pytest
import soundfile

from congater_audio.data.audio import read_audio, read_crop
from congater_audio.data.checks import check_manifest
from congater_audio.data.manifest import read_manifest
from congater_audio.data.segments import Segment
from congater_audio.errors import InputError
from tests.data.corpus import RATE, pitch, tone, write_manifest


def read(folder, *lines, **options):
    return read_manifest(write_manifest(folder, "\n".join(lines)), **{"label": None, "seed": None} | options)


@pytest.fixture
def call(tmp_path):
    soundfile.write(tmp_path / "call.wav", np.stack([tone(4, RATE, 300), tone(4, RATE, 900)], axis=1), RATE)
    return str(tmp_path / "call.wav")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Begin Time (s),End Time (s),Delta Time (s),Low Freq (Hz)", "1,2.5,1.5,300"),
        ("Begin Time (s),End Time (s),File Offset (s)", "1,2.5,1"),
        ("Start (s),End (s)", "1,2.5"),
        ("onset,offset", "1,2.5"),
        ("onset,offset,duration", "1,2.5,1.5"),
        ("onset,duration", "1,1.5"),
        ("start_time,end_time", "1,2.5"),
        ("startTime,stopTime", "1,2.5"),
        ("start_seconds,end_seconds", "1,2.5"),
        ("start_ms,end_ms", "1000,2500"),
        ("t_start,t_end", "1,2.5"),
        ("tmin,tmax", "1,2.5"),
        ("offset_s,duration_ms", "1,1500"),
        ("start,end,onset,offset", "1,2.5,1.2,2"),
        ("start,offset,duration", "2024-05-01,1,1.5"),
    ],
)
def test_usual_spellings_of_times(tmp_path, header, cells):
    manifest = read(tmp_path, f"path,{header}", f"a.wav,{cells}")
    assert manifest.recordings() == [Segment(str(tmp_path / "a.wav"), 1, 2.5)]


@pytest.mark.parametrize(
    ("header", "rows", "named"),
    [
        ("start", ["1"], "'start'"),
        ("offset", ["1"], "'offset'"),
        ("start_sample,end_sample", ["16000,32000"], "'start_sample', 'end_sample'"),
        ("startFrame,length", ["100,50"], "'startFrame'"),
        ("from,to", ["1,2"], "'from', 'to'"),
        ("time", ["1:30"], "'time'"),
        ("detection_time", ["1", "2"], "'detection_time'"),
        ("Begin Time (s),End Time (s),File Offset (s)", ["61,62,1"], "'File Offset"),
        ("start_time,onset,end_time", ["1,1.5,2"], "'onset'"),
        ("start,offset,duration", ["5,1,1"], "'offset'"),
        ("start,end", ["01.05.2024,2"], "'end'"),
    ],
)
def test_other_columns_that_look_like_times_are_asked_about(tmp_path, header, rows, named):
    with pytest.raises(InputError, match=f"unclear whether {named}"):
        read(tmp_path, f"path,{header}", *(f"a.wav,{cells}" for cells in rows))


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("duration", "2", {}),
        ("offset", "0", {}),
        ("start,end", "2024-05-01 06:00,2024-05-01 07:00", {}),
        ("start,duration", "2024-05-01,2", {}),
        ("timestamp,reaction_time,start_freq,gender", "1714543200,0.4,300,1", {}),
        ("onset", "sudden", {}),
        ("onset", "3", {"keep": ["onset"]}),
        ("time", "06:30", {"kinds": {"time": "classes"}}),
        ("channel", "phone", {}),
    ],
)
def test_columns_that_describe_a_whole_file(tmp_path, header, cells, options):
    assert read(tmp_path, f"path,{header}", f"a.wav,{cells}", **options).recordings() == [str(tmp_path / "a.wav")]


@pytest.mark.parametrize(
    ("rows", "cell"),
    [
        (["a.wav,0,1", "b.wav,01.05.2024,2"], r"'01.05.2024' \(row 3, start\)"),
        (["a.wav,0,1", "b.wav,1,02. Mai"], r"'02. Mai' \(row 3, end\)"),
        (["a.wav,01.05.2024,02.05.2024", "a.wav,03.05.2024,04.05.2024"], r"'01.05.2024' \(row 2, start\)"),
    ],
)
def test_a_time_that_a_spreadsheet_made_a_date_is_named(tmp_path, rows, cell):
    with pytest.raises(InputError, match=cell):
        read(tmp_path, "path,start,end", *rows)


def test_a_row_is_its_channel(tmp_path, call):
    manifest = read(tmp_path, "path,channel,label", "call.wav,0,agent", "call.wav,1,caller", label="label")
    assert check_manifest(manifest, for_training=False).tolist() == [4, 4]
    assert [pitch(read_audio(part, RATE).numpy()) for part in manifest.recordings()] == [300, 900]
    assert [pitch(read_crop(part, RATE, RATE)[0].numpy()) for part in manifest.recordings()] == [300, 900]
    manifest.save(tmp_path / "saved.csv")
    assert read_manifest(tmp_path / "saved.csv").recordings() == manifest.recordings()


def test_raven_counts_channels_from_one(tmp_path, call):
    manifest = read(tmp_path, "Selection,View,Channel,Begin Time (s),End Time (s),path", "1,Waveform 1,1,0,2,call.wav")
    manifest.save(tmp_path / "saved.csv")
    saved = read_manifest(tmp_path / "saved.csv", label=None)
    assert manifest.recordings() == saved.recordings() == [Segment(call, 0, 2, channel=0)]


def test_a_domain_called_channel_chooses_one_only_where_a_file_has_a_row_for_each(tmp_path, call):
    assert read(tmp_path, "path,channel", "call.wav,7", domains=["channel"]).recordings() == [call]
    both = read(tmp_path, "path,channel", "call.wav,0", "call.wav,1", domains=["channel"])
    assert both.recordings() == [Segment(call, channel=0), Segment(call, channel=1)]
    assert both.table["channel"].tolist() == ["0", "1"]


@pytest.mark.parametrize(("cell", "message"), [("2", "no such channel"), ("-1", "unknown"), ("left", "unknown")])
def test_a_channel_that_the_file_lacks_is_refused(tmp_path, call, cell, message):
    with pytest.raises(InputError, match=rf"{message}: .*\(row 2\)"):
        check_manifest(read(tmp_path, "path,channel", f"call.wav,{cell}"), for_training=False)
    with pytest.raises(InputError, match="no such channel"):
        read_audio(Segment(call, channel=2), RATE)


def train_and_test(call, test_start, test_end, channels):
    columns = {"start": [0, 0.5, test_start], "end": [2, 1, test_end], "split": ["train", "train", "test"]}
    return read_manifest(pd.DataFrame({"path": call, "channel": channels, **columns}), label=None)


@pytest.mark.parametrize(
    ("start", "end", "channels"),
    [(1.5, 3, ""), (1.2, 1.4, ""), (1.5, None, ""), (1.5, 3, "0"), (1.5, 3, ["", "", "1"])],
)
def test_segments_that_overlap_across_splits_are_refused(call, start, end, channels):
    manifest = train_and_test(call, start, end, channels)
    with pytest.raises(InputError, match=r"overlap.*train in row 0, test in row 2"):
        check_manifest(manifest)


@pytest.mark.parametrize(("start", "channels"), [(2, ""), (1.995, ""), (1, ["0", "0", "1"])])
def test_segments_may_touch_or_lie_on_other_channels(call, start, channels):
    assert check_manifest(train_and_test(call, start, 3, channels)).tolist() == [2, 0.5, 3 - start]
