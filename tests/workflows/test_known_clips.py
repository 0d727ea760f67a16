"""A clip that a dial has learnt from is never scored as held out."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

from congater_audio import InputError, Segment, read_manifest
from congater_audio.workflows.known_clips import (
    remember_adaptation,
    remember_training,
    seen_codes,
    with_known_splits,
    without_learnt_clips,
)
from congater_audio.wrapper.controls import controller_of
from tests.cli.program import RATE, write_clips
from tests.evaluation.toys import toy


@pytest.fixture
def table(tmp_path):
    table = write_clips(tmp_path)
    return table.assign(path=f"{tmp_path}/" + table["path"])


def segments(path, times):
    return read_manifest(pd.DataFrame(times, columns=["start", "end"]).assign(path=str(path)), label=None, seed=None)


def test_adapted_rows_leave_the_test_split(table):
    model = toy()
    remember_adaptation(model, read_manifest(table[40:]))
    with pytest.warns(UserWarning, match="8 of these 12"):
        left = without_learnt_clips(read_manifest(table).select("test"), model)
    assert left.table["path"].tolist() == table["path"][36:40].tolist()
    with pytest.raises(InputError, match="all these 8 clips"):
        without_learnt_clips(read_manifest(table[40:]), model)


def test_training_clips_are_known_in_another_format_and_under_another_split(table, tmp_path):
    model = toy()
    remember_training(model, read_manifest(table, ["device"]))
    copies = [str(tmp_path / f"{row}.flac") for row in (0, 47)]
    for row, copy in zip((0, 47), copies, strict=True):
        soundfile.write(copy, *soundfile.read(table["path"][row], dtype="int16"))
    manifest = read_manifest(pd.DataFrame({"path": copies, "split": "test"}), label=None)
    with pytest.warns(UserWarning, match="1 of these 2"):
        assert without_learnt_clips(manifest, model).table["path"].tolist() == copies[1:]
    assert seen_codes(model, {"device": ["radio", "tablet", "phone"]}) == {"device": [1, 2]}


def test_only_segments_that_overlap_a_learnt_one_are_left_out(tmp_path):
    path = tmp_path / "long.wav"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, RATE), RATE)
    model = toy()
    remember_adaptation(model, segments(path, [(0.1, 0.6), (0.2, 0.3)]))
    scored = segments(path, [(0, 0.1), (0, 0.15), (0.4, 0.5), (0.6, 0.9), (0.55, None), (0, None)])
    with pytest.warns(UserWarning, match="4 of these 6"):
        left = without_learnt_clips(scored, model)
    assert [(segment.start, segment.end) for segment in left.recordings()] == [(0, 0.1), (0.6, 0.9)]


def test_another_channel_is_another_clip_but_the_mix_is_not(tmp_path):
    soundfile.write(tmp_path / "stereo.wav", np.random.default_rng(0).normal(0, 0.1, (RATE, 2)), RATE)
    clips = [Segment(tmp_path / "stereo.wav", channel=channel) for channel in (0, 1, None)]
    model = toy()
    remember_adaptation(model, read_manifest(clips[:1], label=None, seed=None))
    with pytest.warns(UserWarning, match="2 of these 3"):
        left = without_learnt_clips(read_manifest(clips, label=None, seed=None), model)
    assert [segment.channel for segment in left.recordings()] == [1]


def stored_fingerprint(path):
    """As version 0.3 stored it for a short file."""
    content = Path(path).read_bytes()
    return f"{len(content)}-{hashlib.sha256(content).hexdigest()[:16]}"


def test_the_split_of_an_older_run_still_holds_after_adapting(table):
    model = toy()
    controller_of(model).known_clips = [
        {"path": "elsewhere.wav", "fingerprint": stored_fingerprint(row.path), "split": row.split}
        for row in table[:44].itertuples()
    ]
    remember_adaptation(model, read_manifest(table[47:]))
    unsplit = read_manifest(table.drop(columns="split"), seed=None)
    assert with_known_splits(unsplit, model).table["split"].tolist() == table["split"].tolist()
