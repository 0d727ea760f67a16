"""Whisper with its decoder: fitting needs no tokens, and `generate` hears ω."""

import copy

import pytest
import torch
import transformers

from congater_audio import audit, fit, load_gates, sweep, wrap_transformer
from tests.backbones.tiny_models import tiny_config

CODES = torch.arange(16) % 2
FEATURES = torch.randn(16, 80, 200, generator=torch.Generator().manual_seed(0)) + CODES[:, None, None]
BATCHES = [{"input_features": FEATURES, "device": CODES, "labels": torch.full((16, 5), 3)}]


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    bare = transformers.WhisperForConditionalGeneration(tiny_config("whisper", vocab_size=24)).eval()
    bare.generation_config = transformers.GenerationConfig(
        no_timestamps_token_id=19, decoder_start_token_id=1, pad_token_id=0, eos_token_id=1
    )
    model = wrap_transformer(copy.deepcopy(bare), domains=["device"])
    fit(model, BATCHES, epochs=1)
    return bare, model


@pytest.mark.parametrize("frames", [200, 500])
def test_generate_hears_omega_in_every_window(models, frames):
    bare, model = models
    features = FEATURES[:3].permute(1, 0, 2).flatten(1)[None, :, :frames]

    def decoded(whisper):
        """The tokens, and what the decoder heard for each."""
        heard = []
        with whisper.model.decoder.register_forward_pre_hook(
            lambda _, __, named: heard.append(named["encoder_hidden_states"][0]), with_kwargs=True
        ):
            return whisper.generate(features, max_new_tokens=3, return_timestamps=frames > 200), torch.stack(heard)

    model.set_omega(device=0)
    assert all(map(torch.equal, decoded(model), decoded(bare)))
    model.set_omega(device=1)
    windows = decoded(model)[1].unique(dim=0)
    open_channels = model.model.encoder.congater_embedding.gate("device", "projection").open_channels
    ranks = torch.linalg.matrix_rank(windows - windows.mean(1, keepdim=True), rtol=1e-4)
    assert (len(windows) > 1) == (frames > 200) and (ranks <= open_channels).all() and open_channels < 15


@pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")
def test_it_is_measured_and_stored_like_any_model(models, tmp_path):
    bare, model = models
    assert audit(bare, BATCHES, ["device"]).table["leakage"].tolist() == [1, 1, 1]
    assert sweep(model, BATCHES, omegas=[1], probe="linear").table["fidelity"][1] < 1
    model.set_omega(device=1)
    model.save_gates(tmp_path)
    loaded, rebuilt = load_gates(copy.deepcopy(bare), tmp_path), wrap_transformer(copy.deepcopy(bare), ["device"])
    rebuilt.load_state_dict(model.state_dict())
    inputs = {"input_features": FEATURES[:2], "decoder_input_ids": torch.ones(2, 2).long()}
    assert torch.equal(loaded(**inputs).logits, model(**inputs).logits)
    assert not torch.allclose(bare(**inputs).logits, model(**inputs).logits)
