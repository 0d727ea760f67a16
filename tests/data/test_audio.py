import tracemalloc

import numpy as np
import pytest
import soundfile
import torch

from congater_audio.data.audio import as_waveform, iter_windows, measure_seconds, read_audio, read_crop
from congater_audio.errors import InputError
from tests.data.corpus import tone


@pytest.mark.parametrize(
    ("suffix", "subtype", "rate", "channels", "tolerance"),
    [
        ("wav", "PCM_U8", 8000, 1, 0.02),
        ("wav", "PCM_16", 16000, 1, 1e-3),
        ("wav", "PCM_24", 44100, 2, 1e-3),
        ("wav", "PCM_32", 96000, 6, 1e-3),
        ("wav", "FLOAT", 22050, 1, 1e-3),
        ("wav", "DOUBLE", 12000, 1, 1e-3),
        ("flac", "PCM_24", 48000, 2, 1e-3),
        ("ogg", "VORBIS", 44100, 2, 0.05),
        ("mp3", "MPEG_LAYER_III", 44100, 1, 0.05),
    ],
)
def test_every_format_gives_the_same_tone(tmp_path, suffix, subtype, rate, channels, tolerance):
    path = tmp_path / f"é tone.{suffix}"
    soundfile.write(path, np.tile(tone(4, rate)[:, None], channels), rate, subtype=subtype)
    waveform = read_audio(path, 16000)
    assert (waveform.dtype, waveform.shape) == (torch.float32, (64000,))
    np.testing.assert_allclose(waveform[1000:-1000], tone(4, 16000)[1000:-1000], atol=tolerance)
    assert measure_seconds(path) == 4
    crop, cropped = read_crop(path, 16000, 16000)
    assert cropped
    np.testing.assert_allclose(crop[200:-200], waveform[24200:39800], atol=tolerance)


def test_mp3_read_in_blocks_equals_one_pass(tmp_path):
    path = tmp_path / "tone.mp3"
    soundfile.write(path, tone(12, 22050), 22050)
    np.testing.assert_allclose(read_audio(path, 22050), soundfile.read(path)[0], atol=1e-5)


def test_channels_are_averaged_and_silence_stays_silent(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.tile([0.5, -0.25], (100, 1)), 8000)
    soundfile.write(tmp_path / "silence.wav", np.zeros(100), 8000)
    assert read_audio(tmp_path / "a.wav", 8000).tolist() == [0.125] * 100
    assert read_audio(tmp_path / "silence.wav", 16000).tolist() == [0] * 200


@pytest.mark.filterwarnings("ignore:.*has damage")
@pytest.mark.parametrize(
    "read", [measure_seconds, lambda path: read_audio(path, 8000), lambda path: list(iter_windows(path, 8000, 99))]
)
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.wav", "is missing"),
        ("nothing.wav", "is empty"),
        ("header.wav", "is empty"),
        ("text.wav", "cannot be decoded"),
        ("samples.raw", "cannot be decoded"),
        ("cut.flac", "cannot be decoded"),
        ("nan.wav", "holds NaN"),
    ],
)
def test_unusable_files_are_named_with_their_cause(tmp_path, read, name, cause):
    (tmp_path / "nothing.wav").touch()
    (tmp_path / "text.wav").write_text("This is no recording.")
    (tmp_path / "samples.raw").write_bytes(bytes(100))
    soundfile.write(tmp_path / "header.wav", np.zeros(0), 8000)
    soundfile.write(tmp_path / "nan.wav", np.array([0, np.nan]), 8000, subtype="FLOAT")
    soundfile.write(tmp_path / "cut.flac", tone(3, 8000), 8000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:5000])
    with pytest.raises(InputError, match=f"{name} {cause}"):
        read(tmp_path / name)


@pytest.mark.parametrize("rate", [16000, 44100])
@pytest.mark.parametrize(
    ("window", "lengths"), [(48000, [48000] * 3 + [16000]), (80000, [80000] * 2), (160000, [160000]), (10**6, [160000])]
)
def test_windows_join_into_the_whole_file(tmp_path, rate, window, lengths):
    soundfile.write(tmp_path / "a.wav", tone(10, rate), rate)
    windows = list(iter_windows(tmp_path / "a.wav", 16000, window))
    assert [len(piece) for piece in windows] == lengths
    assert torch.equal(torch.cat(windows), read_audio(tmp_path / "a.wav", 16000))


def test_windows_and_crops_never_hold_the_whole_file(tmp_path):
    soundfile.write(tmp_path / "long.wav", np.zeros(8000 * 300, np.int16), 8000)
    tracemalloc.start()
    try:
        assert sum(map(len, iter_windows(tmp_path / "long.wav", 16000, 16000))) == 16000 * 300
        assert len(read_crop(tmp_path / "long.wav", 16000, 16000)[0]) == 16000
        assert tracemalloc.get_traced_memory()[1] < 5e6  # the file decodes to 19 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_a_recording_that_broke_off_is_cropped_from_what_is_there(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, 20 * 16000), 16000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    whole = read_audio(path, 16000)
    start = (len(whole) - 16000 + 1) // 2
    np.testing.assert_allclose(read_crop(path, 16000, 16000)[0], whole[start : start + 16000], atol=1e-5)


@pytest.mark.parametrize(
    "array",
    [
        np.full(100, 0.5),
        [0.5] * 100,
        np.full((1, 100), 2**14, np.int16),
        np.full((100, 2), 2**30, np.int32),
        np.full(100, 192, np.uint8),
        torch.tensor([[0.25], [0.75]], dtype=torch.bfloat16, requires_grad=True).expand(2, 100),
    ],
)
def test_arrays_are_scaled_and_mixed_down(array):
    waveform = as_waveform(array, 8000, 8000)
    assert waveform.dtype == torch.float32
    assert waveform.tolist() == [0.5] * 100


def test_an_array_gives_what_its_file_gives(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(3, 44100), 44100)
    samples, rate = soundfile.read(tmp_path / "a.wav", dtype="int16")
    torch.testing.assert_close(as_waveform(samples, rate, 16000), read_audio(tmp_path / "a.wav", 16000))


@pytest.mark.parametrize(
    ("array", "rate", "message"),
    [
        (np.zeros((2, 2)), 8000, "no clear time axis"),
        (np.zeros((128, 1000)), 8000, "no clear time axis"),
        (np.zeros((4, 2, 1000)), 8000, r"shape \[4, 2, 1000\]"),
        (np.zeros(0), 8000, "empty"),
        (np.array([0, np.nan]), 8000, "NaN"),
        (np.array([0, 9000.0]), 8000, "divided by 32768"),
        (np.array([0, 1e300]), 8000, "infinite"),
        ([1, 2, 3], 8000, "int64"),
        ([[0.0], [0.0, 0.0]], 8000, "differ in length"),
        (np.zeros(100), 0, "positive"),
    ],
)
def test_unclear_arrays_are_refused(array, rate, message):
    with pytest.raises(InputError, match=message):
        as_waveform(array, rate, 8000)
