import numpy as np
import pytest
import soundfile
import torch

from congater_audio import (
    FreqMixStyle,
    ImpulseResponses,
    InputError,
    RandomEqualizer,
    Recolouring,
    SpectrogramEqualizer,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_equaliser_is_a_smooth_zero_phase_filter_that_keeps_the_peak():
    waveforms = torch.randn(16, 4001)
    coloured = RandomEqualizer(8000)(waveforms)
    response = torch.fft.rfft(coloured) / torch.fft.rfft(waveforms)
    decibels = 20 * response.abs().log10()
    torch.testing.assert_close(coloured.abs().amax(1), waveforms.abs().amax(1))
    assert response.angle().abs().max() < 0.01
    assert decibels[:, 200:].diff().abs().max() < 0.5
    assert decibels.std(1).mean() > 1
    assert (decibels[0] - decibels[1]).std() > 1


def test_recolouring_both_lengthens_and_shortens_a_decay_and_keeps_the_peak():
    hit = (torch.randn(4000) * (-torch.arange(4000) / 600).exp()).repeat(64, 1)
    changed = Recolouring(8000, decibels=0, snr=(90, 90))(hit)
    before, after = (x[:, 1500:].norm(dim=1) / x.norm(dim=1) for x in (hit, changed))
    assert (after > 2 * before).any() and (after < 0.7 * before).any()
    torch.testing.assert_close(changed.abs().amax(1), hit.abs().amax(1), rtol=1e-3, atol=0)
    assert Recolouring(8000)(torch.ones(2, 1, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_p_is_the_share_of_clips_changed():
    waveforms = torch.randn(400, 64)
    assert 80 < (RandomEqualizer(8000, p=0.25)(waveforms) != waveforms).any(1).sum() < 120


@pytest.mark.parametrize(("shape", "frequency", "time"), [((4, 1, 32, 9), -2, -1), ((4, 9, 32), -1, -2)])
def test_the_spectrogram_equaliser_adds_one_curve_to_every_frame(shape, frequency, time):
    spectrograms = torch.randn(shape)
    added = SpectrogramEqualizer(0.5, frequency_axis=frequency)(spectrograms) - spectrograms
    assert added.std(time).max() < 1e-5
    assert added.std(frequency).min() > 1e-3


def test_impulse_responses_convolve_without_wrapping_round(tmp_path):
    response = np.array([0.5, 0, 0.25, -0.125])
    soundfile.write(tmp_path / "microphone.WAV", response, 8000, "FLOAT", format="WAV")
    (tmp_path / "._microphone.wav").write_bytes(b"what macOS leaves on a memory stick")
    waveform = torch.randn(1, 64)
    expected = torch.tensor(np.convolve(waveform[0], response)[None, :64], dtype=torch.float32)
    expected *= waveform.abs().max() / expected.abs().max()
    torch.testing.assert_close(ImpulseResponses(tmp_path, 8000)(waveform), expected)


def test_mixstyle_moves_band_statistics_and_keeps_the_pattern_over_time():
    spectrograms = torch.randn(16, 1, 4, 50) + 10 * torch.arange(16.0).view(-1, 1, 1, 1)
    mixed = FreqMixStyle(p=1)(spectrograms)

    def pattern(x):
        return (x - x.mean(-1, keepdim=True)) / x.std(-1, keepdim=True)

    torch.testing.assert_close(pattern(mixed), pattern(spectrograms), atol=1e-3, rtol=0)
    assert (mixed - spectrograms).mean(-1).abs().max() > 10
    assert mixed.mean(-1).min() >= spectrograms.mean(-1).min() - 1e-3
    assert FreqMixStyle(p=0)(spectrograms) is spectrograms


def test_mixstyle_gives_back_waveforms_that_have_only_themselves_to_mix_with():
    waveforms = torch.randn(1, 3000).repeat(3, 1)
    torch.testing.assert_close(FreqMixStyle(p=1)(waveforms), waveforms, atol=1e-3, rtol=0)


@pytest.mark.parametrize("augmentation", [RandomEqualizer(8000), FreqMixStyle(p=1), Recolouring(8000)])
def test_silence_stays_silent(augmentation):
    assert not augmentation(torch.zeros(2, 100)).any()


def test_bad_input_is_named(tmp_path):
    with pytest.raises(InputError, match="SpectrogramEqualizer"):
        RandomEqualizer(8000)(torch.zeros(2, 8, 8))
    with pytest.raises(InputError, match="no impulse responses"):
        ImpulseResponses(tmp_path, 8000)
    with pytest.raises(InputError, match="probability"):
        FreqMixStyle(p=40)
