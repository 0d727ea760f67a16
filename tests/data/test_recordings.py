"""Files as recorders, phones and shell commands really leave them."""

import io

import av
import numpy as np
import pytest
import soundfile

from congater_audio.data.audio import as_waveform, iter_windows, measure_seconds, read_audio, read_crop
from congater_audio.errors import InputError
from tests.data.corpus import tone

RATE = 16000


def by_libsndfile(samples, container, subtype=None, rate=RATE, **options):
    with io.BytesIO() as file:
        soundfile.write(file, samples, rate, subtype, format=container, **options)
        return file.getvalue()


def by_ffmpeg(path, codec, samples, **options):
    with av.open(str(path), "w", options=options) as container:
        container.metadata["title"] = "A tag, as most recorders write one"
        stream = container.add_stream(codec, rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path.read_bytes()


def notes(*hertz):
    return np.concatenate([tone(3, RATE, each) for each in hertz])


def pitch(waveform):
    return round(np.abs(np.fft.rfft(waveform)).argmax() * RATE / len(waveform), -1)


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


@pytest.mark.parametrize("kind", ["ogg", "mp3", "tagged mp3", "mp3 of several rates"])
def test_files_joined_end_to_end(tmp_path, kind):
    def part(hertz):
        if kind == "tagged mp3":
            return by_ffmpeg(tmp_path / "part.mp3", "libmp3lame", notes(hertz))
        if kind == "mp3 of several rates" and hertz == 500:
            return by_libsndfile(np.tile(tone(3, 44100, hertz)[:, None], 2), "MP3", rate=44100)
        return by_libsndfile(notes(hertz), kind[:3].upper())

    path = tmp_path / ("all.ogg" if kind == "ogg" else "all.mp3")
    path.write_bytes(b"".join(map(part, (300, 500, 700))))
    assert_plays(path, 300, 500, 700)


@pytest.mark.parametrize("size", [bytes(4), b"\xff" * 4])
def test_a_wav_whose_recorder_died_before_writing_the_sizes(tmp_path, size):
    whole = by_libsndfile(notes(300, 500, 700), "WAV")
    (tmp_path / "a.wav").write_bytes(b"RIFF" + size + whole[8:40] + size + whole[44:-1])
    assert_plays(tmp_path / "a.wav", 300, 500, 700)


@pytest.mark.parametrize("container", ["WAV", "AIFF"])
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
