import pytest
import torch
import transformers
from torch.testing import assert_close

from congater_audio.backbones.loading import frontend_of, load_backbone
from congater_audio.backbones.mel import PaSSTMel
from congater_audio.backbones.transformers_frontends import RawWaveform, WhisperMel, frontend_for
from congater_audio.errors import InputError
from tests.backbones.tiny_models import (
    AST,
    CLAP,
    noise,
    save_classifier,
    tiny_config,
    tiny_extractor,
    with_random_gates,
)

# Loud, quiet with an offset, and silent: no clip's scale may reach another's features.
WAVEFORMS = torch.stack([3 * noise(8123), 0.001 * noise(8123, seed=1) + 0.01, torch.zeros(8123)])


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize(("pad_to_max", "padding"), [(True, "max_length"), (False, "longest")])
def test_whisper_mel_matches_its_extractor(bands, pad_to_max, padding):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bands)
    expected = extractor(list(WAVEFORMS.numpy()), sampling_rate=16_000, padding=padding, return_tensors="pt")
    frontend = frontend_for(transformers.WhisperConfig(), extractor, pad_whisper=pad_to_max)
    assert_close(frontend(WAVEFORMS), expected["input_features"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("normalize", [True, False])
def test_raw_waveform_matches_its_extractor(normalize):
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=normalize)
    expected = extractor(list(WAVEFORMS.numpy()), sampling_rate=16_000, return_tensors="pt")
    frontend = frontend_for(transformers.Wav2Vec2Config(), extractor, pad_whisper=False)
    assert frontend.min_samples == 400
    assert_close(frontend(WAVEFORMS), expected["input_values"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("frontend_class", [WhisperMel, RawWaveform])
def test_torch_front_ends_stay_in_float32_under_autocast(frontend_class):
    with torch.autocast("cpu", torch.bfloat16):
        features = frontend_class()(WAVEFORMS)
    assert_close(features, frontend_class()(WAVEFORMS), atol=0, rtol=0)


@pytest.mark.parametrize("model_type", ["whisper", AST, CLAP])
def test_long_clips_are_refused_and_never_cut(model_type):
    frontend = frontend_for(tiny_config(model_type), tiny_extractor(model_type), pad_whisper=True)
    assert frontend(noise(1, frontend.max_samples)).isfinite().all()
    with pytest.raises(InputError, match="too long"):
        frontend(noise(1, frontend.max_samples + 1))


@pytest.mark.parametrize("model_type", ["whisper", "wav2vec2", AST])
@pytest.mark.parametrize("samples", [5000, 40_000], ids=["padded", "cut"])
def test_a_users_model_gets_the_features_of_its_own_extractor(tmp_path, model_type, samples):
    save_classifier(tmp_path, model_type)
    model = with_random_gates(transformers.AutoModelForAudioClassification.from_pretrained(tmp_path))
    extractor = tiny_extractor(model_type)
    clip = noise(1, samples)
    expected = extractor(list(clip.numpy()), sampling_rate=16_000, return_tensors="pt")[model.main_input_name]
    for given in (None, extractor, tmp_path):
        frontend = frontend_of(model, given)
        assert_close(frontend(clip[:, : frontend.max_samples]), expected, atol=1e-4, rtol=0)


def test_our_own_backbones_get_the_front_end_that_they_were_loaded_with(tmp_path):
    assert isinstance(frontend_of(load_backbone("passt-mini", None).model), PaSSTMel)
    save_classifier(tmp_path, "whisper")
    backbone = load_backbone(tmp_path, None)
    assert frontend_of(backbone.model).options() == backbone.frontend.options()


def test_a_model_of_unknown_origin_needs_a_fitting_extractor(tmp_path):
    model = save_classifier(tmp_path, "whisper")
    with pytest.raises(InputError, match="feature_extractor="):
        frontend_of(model)
    with pytest.raises(InputError, match="needs a WhisperFeatureExtractor"):
        frontend_of(model, tiny_extractor(AST))
    own_model = torch.nn.Linear(1, 1)
    assert frontend_of(own_model, tiny_extractor("whisper"))(noise(1, 800)).shape == (1, 80, 200)
