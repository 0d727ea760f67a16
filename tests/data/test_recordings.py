"""Files as recorders, phones and shell commands really leave them."""

import av
import numpy as np
import pytest
import soundfile

from congater_audio.data.audio import as_waveform, iter_windows, measure_seconds, read_audio, read_crop
from congater_audio.errors import InputError
from tests.data.corpus import RATE, by_ffmpeg, by_libsndfile, notes, pitch, tone


def assert_plays(path, *hertz):
    """Three seconds of each note, by every way of reading."""
    assert measure_seconds(path) == pytest.approx(3 * len(hertz), abs=0.35)
    assert len(read_audio(path, RATE)) / RATE == pytest.approx(measure_seconds(path), abs=1e-3)
    assert [pitch(window) for window in iter_windows(path, RATE, 3 * RATE)][: len(hertz)] == list(hertz)
    crop, cropped = read_crop(path, RATE, 2 * RATE)
    assert (cropped, len(crop), pitch(crop)) == (True, 2 * RATE, hertz[len(hertz) // 2])


@pytest.mark.parametrize(
    ("suffix", "codec", "options"),
    [
        ("m4a", "aac", {}),
        ("m4a", "alac", {}),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
        ("3gp", "aac", {}),
        ("aac", "aac", {}),
        ("webm", "libopus", {}),
        ("webm", "libopus", {"live": "1"}),  # as a browser records: with no length
    ],
)
def test_phone_and_browser_recordings(tmp_path, suffix, codec, options):
    by_ffmpeg(tmp_path / f"memo.{suffix}", codec, notes(300, 500, 700), **options)
    assert_plays(tmp_path / f"memo.{suffix}", 300, 500, 700)


def test_a_variable_rate_mp3_without_a_length(tmp_path):
    samples = notes(300, 500, 700)
    samples[:8000] += np.random.default_rng(1).uniform(-0.4, 0.4, 8000)  # a costly start misleads an estimate
    (tmp_path / "whole.mp3").write_bytes(by_libsndfile(samples, "MP3", bitrate_mode="VARIABLE", compression_level=0))
    with av.open(str(tmp_path / "whole.mp3")) as container:
        (tmp_path / "bare.mp3").write_bytes(b"".join(map(bytes, container.demux())))
    assert soundfile.info(tmp_path / "bare.mp3").duration < 8
    assert_plays(tmp_path / "bare.mp3", 300, 500, 700)


@pytest.mark.parametrize("kind", ["ogg", "flac", "mp3", "tagged mp3", "mp3 of several rates"])
def test_files_joined_end_to_end(tmp_path, kind):
    def part(hertz):
        if kind == "tagged mp3":
            return by_ffmpeg(tmp_path / "part.mp3", "libmp3lame", notes(hertz))
        if kind == "mp3 of several rates" and hertz == 500:
            return by_libsndfile(np.tile(tone(3, 44100, hertz)[:, None], 2), "MP3", rate=44100)
        return by_libsndfile(notes(hertz), kind.split()[0].upper())

    path = tmp_path / ("all.mp3" if "mp3" in kind else f"all.{kind}")
    path.write_bytes(b"".join(map(part, (300, 500, 700))))
    assert_plays(path, 300, 500, 700)


@pytest.mark.parametrize("size", [bytes(4), b"\xff" * 4])
def test_a_wav_whose_recorder_died_before_writing_the_sizes(tmp_path, size):
    whole = by_libsndfile(notes(300, 500, 700), "WAV")
    (tmp_path / "a.wav").write_bytes(b"RIFF" + size + whole[8:40] + size + whole[44:-1])
    assert_plays(tmp_path / "a.wav", 300, 500, 700)


@pytest.mark.parametrize(("container", "subtype"), [("WAV", "PCM_16"), ("WAVEX", "FLOAT"), ("RF64", "PCM_24")])
def test_a_wav_whose_header_knows_only_its_first_seconds(tmp_path, container, subtype):
    early = by_libsndfile(notes(300), container, subtype)
    (tmp_path / "a.wav").write_bytes(early + by_libsndfile(notes(300, 500, 700), container, subtype)[len(early) :])
    assert_plays(tmp_path / "a.wav", 300, 500, 700)


@pytest.mark.parametrize("file_size", [None, bytes(4), b"\xff" * 4])
def test_a_wav_that_understates_only_the_size_of_its_samples(tmp_path, file_size):
    content = bytearray(by_libsndfile(notes(300, 500, 700), "WAV"))
    content[40:44] = (2 * RATE).to_bytes(4, "little")
    content[4:8] = file_size or content[4:8]
    (tmp_path / "a.wav").write_bytes(content)
    assert_plays(tmp_path / "a.wav", 300, 500, 700)


@pytest.mark.parametrize("padding", [b"", b"\0"])
def test_a_chunk_of_any_name_behind_the_samples_is_no_sound(tmp_path, padding):
    chunks = by_libsndfile(tone(1, 8001), "WAV", "PCM_U8", rate=8001)[8 : 44 + 8001]
    chunks += padding + b"guan" + (9000).to_bytes(4, "little") + b"x" * 9000
    (tmp_path / "a.wav").write_bytes(b"RIFF" + len(chunks).to_bytes(4, "little") + chunks)
    assert len(read_audio(tmp_path / "a.wav", 8001)) == 8001


@pytest.mark.parametrize("tail", [b"ID3" + b"\x7f" * 9000, bytes(9000)], ids=["tag", "padding"])
def test_what_is_appended_to_a_wav_is_no_sound(tmp_path, tail):
    (tmp_path / "a.wav").write_bytes(by_libsndfile(notes(300), "WAV") + tail)
    assert len(read_audio(tmp_path / "a.wav", RATE)) == 3 * RATE


@pytest.mark.parametrize(("suffix", "codec"), [("wav", "pcm_s16le"), ("aiff", "pcm_s16be"), ("m4a", "aac")])
def test_files_that_cannot_be_joined_are_not_read_in_part(tmp_path, suffix, codec):
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(by_ffmpeg(path, codec, tone(1, RATE)) * 2)
    with pytest.raises(InputError, match="several files joined"):
        measure_seconds(path)


def test_a_bad_packet_is_silence_and_a_warning_and_many_are_an_error(tmp_path):
    by_ffmpeg(tmp_path / "a.m4a", "aac", notes(300, 500, 700), damaged=[20])
    with pytest.warns(UserWarning, match=r"a\.m4a has damage"):
        assert_plays(tmp_path / "a.m4a", 300, 500, 700)
    by_ffmpeg(tmp_path / "b.m4a", "aac", notes(300), damaged=range(10, 30))
    with pytest.warns(UserWarning, match="has damage"), pytest.raises(InputError, match="cannot be decoded"):
        measure_seconds(tmp_path / "b.m4a")


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "W64", "AIFF"])
def test_a_copy_that_broke_off_is_measured_by_what_is_there(tmp_path, container):
    whole = by_libsndfile(notes(300, 500, 700, 900), container)
    (tmp_path / "a").write_bytes(whole[: len(whole) * 3 // 4])
    assert measure_seconds(tmp_path / "a") == pytest.approx(9, abs=0.05)


@pytest.mark.parametrize("subtype", ["GSM610", "IMA_ADPCM", "ULAW"])
def test_telephone_wavs(tmp_path, subtype):
    soundfile.write(tmp_path / "a.wav", notes(300, 500, 700), RATE, subtype)
    assert_plays(tmp_path / "a.wav", 300, 500, 700)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_a_crop_found_by_seeking_is_that_part_of_the_whole(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, 12 * RATE), RATE)
    np.testing.assert_allclose(read_crop(path, RATE, 2 * RATE)[0], soundfile.read(path)[0][80000:112000], atol=1e-5)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.8), (0, 0, 1, -1)])
def test_channels_in_opposite_phase_keep_their_sound(tmp_path, gains):
    channels = np.outer(tone(5, RATE), gains)
    soundfile.write(tmp_path / "a.wav", channels, RATE)
    for waveform in (read_audio(tmp_path / "a.wav", RATE), as_waveform(channels, RATE, RATE)):
        np.testing.assert_allclose(waveform, tone(5, RATE), atol=1e-4)


@pytest.mark.parametrize("read", [measure_seconds, lambda path: read_crop(path, RATE, 100)])
@pytest.mark.parametrize("scale", [2**15, 1e30])
def test_floats_far_beyond_full_scale_are_refused(tmp_path, read, scale):
    soundfile.write(tmp_path / "a.wav", scale * tone(1, RATE), RATE, "FLOAT")
    with pytest.raises(InputError, match=r"a\.wav holds samples beyond .* divided by 32768"):
        read(tmp_path / "a.wav")


def test_a_float_recorders_headroom_is_kept(tmp_path):
    soundfile.write(tmp_path / "a.wav", 20 * tone(1, RATE), RATE, "FLOAT")
    assert read_audio(tmp_path / "a.wav", RATE).max() == 10


def test_odd_names_and_tags_do_not_matter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = by_ffmpeg(tmp_path / "a.wav", "pcm_s16le", tone(1, RATE))
    (tmp_path / "take12:30 %d.mp3").write_bytes(whole.replace(b"A tag", "Ä tag".encode("cp1252")))
    assert measure_seconds("take12:30 %d.mp3") == 1


def test_a_playlist_is_not_followed(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(1, RATE), RATE)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(InputError, match="cannot be decoded"):
        read_audio(tmp_path / "list.wav", RATE)


def test_a_silent_film_is_told_apart(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=16, height=16)
        container.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])
    with pytest.raises(InputError, match="has no sound track"):
        measure_seconds(tmp_path / "a.mp4")
