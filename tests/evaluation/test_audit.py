"""An audit finds a domain in the layers that hold it, and only there."""

import pytest
import torch
from torch import nn

from congater_audio import InputError, audit
from congater_audio.runtime.hardware import Hardware
from congater_audio.runtime.runner import Runner
from tests.backbones.tiny_models import CLAP, noise, tiny_classifier
from tests.evaluation.toys import WIDTH, Toy, clips, loader


class Attention(nn.Identity):
    pass


class Block(nn.Module):
    def __init__(self, kept):
        super().__init__()
        self.attention, self.kept = Attention(), nn.Parameter((torch.arange(WIDTH) < kept).float())

    def forward(self, x):
        return x * self.kept


class Forgetful(nn.Module):
    """The label lies in the first three features, and the second block drops all others."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head, self.seen = nn.Sequential(Block(WIDTH), Block(3)), nn.Linear(WIDTH, 3, bias=False), 0
        nn.init.eye_(self.head.weight)

    def forward(self, frames):
        self.seen += len(frames)
        return self.head(self.blocks(frames).mean(1))


def test_leakage_is_found_in_the_layer_that_has_it_in_one_pass():
    columns, model = clips(128), Forgetful()
    result = audit(model, loader(columns), ["device"], names={"device": ["a", "b"]})
    first, second, embedding = result.table.to_dict("records")
    assert [(row["layer"], row["place"]) for row in (first, embedding)] == [(1, "block"), (3, "embedding")]
    assert first["leakage"] == 1 and second["leakage_low"] < second["chance"] == 0.5
    assert "does not clearly leak device" in result.advice[0] and "block 1 reads 100%" in result.advice[0]
    assert model.seen == 128 + 32  # one batch is tried first
    assert not any(block._forward_hooks for block in model.blocks)


def test_scores_by_value_and_a_tie_to_the_label():
    columns = clips(128)
    columns["place"] = (columns["label"] == 0).long()
    columns["frames"][columns["device"] == 1, :, 0] += 9  # this device's clips are all taken for class 0
    result = audit(Forgetful(), loader(columns), ["device", "place"], names={"device": ["a", "b"]})
    scores = result.scores[result.scores["domain"] == "device"].set_index("value")["score"]
    assert scores["a"] == 1 and scores["b"] == pytest.approx(columns["place"][columns["device"] == 1].float().mean())
    assert result.ties["place"] == (1, 0.5, True) and not result.ties["device"].is_clear
    assert "train gates for it" in result.advice[0] and "--conditional" in result.advice[1]


def test_noise_gives_no_reason_for_gates_and_one_value_is_refused():
    columns = clips(128) | {"place": clips(128, seed=5)["device"]}
    assert audit(Forgetful(), loader(columns), ["place"]).advice[0].startswith("No layer clearly leaks place")
    with pytest.raises(InputError, match="two values"):
        audit(Forgetful(), loader(columns | {"place": torch.zeros(128).long()}), ["place"])


def test_a_recording_that_is_listed_three_times_counts_once():
    torch.manual_seed(0)
    columns = {"frames": torch.randn(20, 4, WIDTH).repeat(3, 1, 1), "device": (torch.arange(20) % 2).repeat(3)}
    result = audit(Forgetful(), loader(columns), ["device"], target=None)
    assert result.advice[0].startswith("No layer clearly leaks") and "on 20 clips" in result.notes[0]


def test_a_small_chance_is_not_rounded_to_nothing():
    columns = clips(1000) | {"device": torch.arange(1000) // 2}
    assert (
        "against 0.2% by chance"
        in audit(Forgetful(), loader(columns, 500), ["device"], target=None, probe="paper").advice[0]
    )


def blocks_of(model, **batch):
    return torch.cat(Runner(model, Hardware(), batch, (), None).collect([batch], taps=["blocks"]).blocks(), 1)


def test_padding_stays_out_of_the_layers_averages():
    model, frames = Toy().eval(), torch.randn(2, 4, WIDTH)
    padded = blocks_of(model, frames=frames, attention_mask=torch.tensor([[1, 1, 0, 0]] * 2))
    assert torch.allclose(padded, blocks_of(model, frames=frames[:, :2]), atol=1e-5)


@pytest.mark.parametrize("kind", ["wavlm", "whisper", CLAP, "passt-mini"])
def test_clips_of_several_lengths_keep_their_order(tmp_path, kind):
    classifier, waveforms, lengths = tiny_classifier(tmp_path, kind), noise(3, 16_000), [16_000, 12_000, 16_000]
    together = blocks_of(classifier, waveforms=waveforms, lengths=torch.tensor(lengths))
    alone = torch.cat([blocks_of(classifier, waveforms=waveforms[row, None, :n]) for row, n in enumerate(lengths)])
    assert torch.allclose(together, alone, atol=1e-4)
