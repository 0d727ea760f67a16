"""A segment's times are those of a player, and its samples do not depend on where decoding started."""

import av
import numpy as np
import pytest
import torch

from congater_audio.data import decoder
from congater_audio.data.audio import measure_seconds, read_audio, read_crop
from congater_audio.data.segments import Segment
from tests.data.corpus import RATE, by_libsndfile, notes, pitch

STARTS = (17.5, 0, 9.25, 18.5, 0.25, 3)


def sweep(rate):
    """Twenty seconds of a rising tone, in which a shift by one sample shows."""
    seconds = np.arange(20 * rate) / rate
    return 0.3 * np.sin(2 * np.pi * (100 * seconds + 20 * seconds**2))


def encode(path, codec, samples, rate=RATE, *, bit_rate=None, restamp=None, picture=False, options=None):
    """`restamp` maps each packet's time in seconds to another. A `picture` starts at 0."""
    with av.open(str(path), "w", options=options) as container:
        sound = container.add_stream(codec, rate=rate, layout="mono")
        if bit_rate:
            sound.bit_rate = bit_rate
        packets = []
        if picture:
            film = container.add_stream("mpeg4", rate=25, width=16, height=16)
            packets += [*film.encode(av.VideoFrame(16, 16, "yuv420p")), *film.encode(None)]
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate = rate
        frame.pts = 0
        for packet in [*sound.encode(frame), *sound.encode(None)]:
            if restamp:
                packet.pts = packet.dts = round(restamp(packet.pts * packet.time_base) / packet.time_base)
            packets.append(packet)
        container.mux(packets)
    return path


@pytest.fixture
def decoded_seconds(monkeypatch):
    """The length of every frame that is decoded."""
    lengths = []
    convert = decoder._channels_of

    def counted(frame):
        lengths.append(frame.samples / frame.sample_rate)
        return convert(frame)

    monkeypatch.setattr(decoder, "_channels_of", counted)
    return lengths


def assert_parts_of_whole(path, whole, rate, starts, tolerance=2e-3):
    for start in starts:
        expected = whole[round(start * rate) :][:rate]
        torch.testing.assert_close(read_audio(Segment(path, start, start + 1), rate), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "options"),
    [
        ("a.wav", "pcm_s16le", RATE, {}),
        ("a.flac", "flac", RATE, {}),
        ("a.mp3", "libmp3lame", RATE, {}),
        ("no-header.mp3", "libmp3lame", RATE, {"options": {"write_xing": "0"}}),
        ("thin.mp3", "libmp3lame", 8000, {"bit_rate": 8000}),
        ("thinner.mp3", "libmp3lame", 24000, {"bit_rate": 8000}),
        ("a.m4a", "aac", RATE, {}),
        ("a.opus", "libopus", 48000, {}),
        ("a.webm", "libopus", 48000, {}),
        ("rounded.mkv", "aac", 22050, {}),
        ("stretched.mkv", "aac", RATE, {"restamp": lambda time: 1.02 * time}),
        ("stretched.m4a", "aac", RATE, {"restamp": lambda time: 1.02 * time}),
        ("squeezed.mkv", "flac", RATE, {"restamp": lambda time: 0.98 * time}),
        ("late.mkv", "aac", RATE, {"restamp": lambda time: time + 2, "picture": True}),
    ],
)
def test_a_segment_is_part_of_the_whole_and_is_decoded_alone(tmp_path, decoded_seconds, name, codec, rate, options):
    path = encode(tmp_path / name, codec, sweep(rate), rate, **options)
    whole = read_audio(path, rate)
    decoded_seconds.clear()
    assert_parts_of_whole(path, whole, rate, STARTS)
    # From the beginning each time, it would be 54 s. The thinnest MP3 needs a run-up of 6 s.
    assert sum(decoded_seconds) < (36 if name == "thinner.mp3" else 12)


@pytest.mark.parametrize(
    ("name", "codec", "bit_rate"),
    [
        ("a.wma", "wmav2", 32000),
        ("a.wav", "adpcm_ima_wav", None),
        ("a.wav", "adpcm_ms", None),
        ("a.wav", "g722", None),
        ("a.aiff", "adpcm_ima_qt", None),
        ("a.mpg", "mp2", 64000),
    ],
)
def test_codecs_that_cannot_seek_give_the_same_samples_in_one_pass(tmp_path, decoded_seconds, name, codec, bit_rate):
    path = encode(tmp_path / name, codec, sweep(RATE), bit_rate=bit_rate)
    whole = read_audio(path, RATE)
    assert_parts_of_whole(path, whole, RATE, STARTS, tolerance=0)
    decoded_seconds.clear()
    assert_parts_of_whole(path, whole, RATE, range(19), tolerance=0)
    assert sum(decoded_seconds) < 21


@pytest.mark.parametrize(
    ("name", "options", "seconds", "hertz_at"),
    [
        ("late.mkv", {"restamp": lambda time: time + 2, "picture": True}, 11, {0.5: 0, 2.5: 300, 5.2: 500}),
        ("late.mp4", {"restamp": lambda time: time + 2, "picture": True}, 11, {0.5: 0, 2.5: 300, 5.2: 500}),
        ("no-picture.mkv", {"restamp": lambda time: time + 2}, 9, {0.5: 300, 3.2: 500}),
        ("dropout.mkv", {"restamp": lambda time: time + 4 * (time > 3)}, 13, {2: 300, 4: 0, 7.2: 500, 10.2: 700}),
        ("stretched.mkv", {"restamp": lambda time: 1.2 * time}, 10.8, {3: 300, 6.6: 500, 7.4: 700}),
    ],
)
def test_times_follow_the_films_clock(tmp_path, name, options, seconds, hertz_at):
    path = encode(tmp_path / name, "aac", notes(300, 500, 700), **options)
    for start, hertz in hertz_at.items():
        assert pitch(read_audio(Segment(path, start, start + 0.5), RATE).numpy()) == pytest.approx(hertz, abs=20)
    assert measure_seconds(path) == pytest.approx(seconds, abs=0.2)
    whole = read_audio(path, RATE)
    middle = (len(whole) - RATE + 1) // 2
    torch.testing.assert_close(read_crop(path, RATE, RATE)[0], whole[middle : middle + RATE], atol=0.01, rtol=0)


def test_vorbis_whose_frames_change_their_length(tmp_path):
    samples = sweep(RATE)
    samples[::3001] = 0.9  # each click gets short frames, whose stamps are shifted
    (tmp_path / "a.ogg").write_bytes(by_libsndfile(samples, "OGG"))
    assert_parts_of_whole(tmp_path / "a.ogg", read_audio(tmp_path / "a.ogg", RATE), RATE, STARTS, tolerance=0)


@pytest.mark.parametrize("container", ["OGG", "MP3", "FLAC"])
def test_segments_of_files_that_were_joined(tmp_path, container):
    path = tmp_path / f"all.{container}"
    path.write_bytes(b"".join(by_libsndfile(notes(hertz), container) for hertz in (300, 500, 700)))
    for start, hertz in ((6.5, 700), (3.5, 500), (0.5, 300)):
        assert pitch(read_audio(Segment(path, start, start + 2), RATE).numpy()) == hertz
