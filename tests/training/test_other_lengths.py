"""A readout from clips of one length, on clips of others."""

import pytest
import torch
from torch import nn

import congater_audio as ca
from tests.training.two_depths import TopListener, recolour, recorded, wrapped

FRAME, BANDS, CLASSES = 32, 17, 4


class Spectrum(nn.Module):
    sample_rate = 1000

    def forward(self, waveforms):
        return torch.fft.rfft(waveforms.unfold(1, FRAME, FRAME)).abs()


class WithPositions(nn.Module):
    """Adds a table of positions, as Whisper does. Half of the channels hold almost nothing else."""

    def __init__(self):
        super().__init__()
        self.block = nn.Identity()
        self.head = nn.Linear(2 * BANDS, CLASSES)

    def forward(self, spectra):
        frames = torch.cat([spectra, 1e-3 * spectra], dim=2)
        angles = torch.arange(frames.shape[1])[:, None] * torch.logspace(-3, -1, 2 * BANDS)
        return self.head(self.block(frames + angles.sin()).mean(1))


def tones(count, frames, seed):
    label = torch.arange(count) % CLASSES
    times = torch.arange(frames * FRAME) / FRAME
    noise = torch.randn(count, len(times), generator=torch.Generator().manual_seed(seed))
    waveforms = 0.3 * (2 * torch.pi * (2 + 3 * label[:, None]) * times).sin() + 0.2 * noise
    return {"waveforms": waveforms, "label": label, "device": torch.zeros(count, dtype=torch.long)}


@pytest.fixture(scope="module")
def classifier():
    torch.manual_seed(0)
    model = ca.wrap_transformer(WithPositions(), ["device"], blocks=["block"], dim=2 * BANDS, head="head")
    classifier = ca.AudioClassifier(Spectrum(), model, list("abcd"))
    ca.fit(classifier, [tones(32, 20, 0)], augment={"device": lambda x: x + 0.1 * torch.randn_like(x)}, progress=False)
    classifier.set_omega(device=1)
    return classifier.cpu().eval()


@pytest.mark.parametrize("frames", [7, 18, 20, 23, 60])
def test_a_depth_gate_from_clips_of_one_length_holds_at_others(classifier, frames):
    clips = tones(40, frames, 1)
    assert torch.equal(classifier(clips["waveforms"]).argmax(1), clips["label"])


def test_a_clip_far_beyond_all_of_training_is_left_to_the_head():
    model = wrapped()
    ca.fit(model, [recorded(120)], augment={"device": recolour}, progress=False)
    model.cpu().set_omega(device=1)
    usual = recorded(12, seed=1)["mel"]
    assert not torch.allclose(model(usual), TopListener()(usual), atol=0.1)
    assert torch.equal(model(50 * usual), TopListener()(50 * usual))
