"""An audit finds a domain in the layers that hold it, and only there."""

import pytest
import torch
from torch import nn

from congater_audio import InputError, audit
from tests.evaluation.toys import WIDTH, clips, loader
from tests.haste import rough_reports


class Attention(nn.Identity):
    pass


class Block(nn.Module):
    def __init__(self, kept):
        super().__init__()
        self.attention = Attention()
        self.kept = nn.Parameter((torch.arange(WIDTH) < kept).float())

    def forward(self, x):
        return x * self.kept


class Forgetful(nn.Module):
    """The label lies in the first three features. The second block drops all but the first `kept` features."""

    def __init__(self, kept=3):
        super().__init__()
        self.blocks = nn.Sequential(Block(WIDTH), Block(kept))
        self.head = nn.Linear(WIDTH, 3, bias=False)
        self.seen = 0
        nn.init.eye_(self.head.weight)

    def forward(self, frames):
        self.seen += len(frames)
        return self.head(self.blocks(frames).mean(1))


def test_leakage_is_found_in_the_layer_that_has_it_in_one_pass():
    columns = clips(128)
    model = Forgetful()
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
    commonest = columns["label"][columns["device"] == 0].bincount().max() / (columns["device"] == 0).sum()
    assert result.scores["score_constant"][0] == pytest.approx(commonest)
    assert result.ties["place"] == (1, 0.5, True) and not result.ties["device"].is_clear
    assert "train gates for it" in result.advice[0] and "in conditional" in result.advice[1]


def four_microphones(label_also_in_the_lower_block):
    """Each microphone shifts the label's first three features in its own way, which a new head cannot foresee."""
    columns = clips(240, device=4)
    columns["frames"][..., :3] += (
        4 * torch.tensor([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]])[columns["device"], None]
    )
    if label_also_in_the_lower_block:
        columns["frames"][..., 7:] += 4 * torch.eye(3).repeat(1, 3)[columns["label"], None]
    return columns


def test_a_layer_that_carries_over_to_unseen_values_is_the_reason_for_gates():
    result = audit(Forgetful(kept=7), loader(four_microphones(True)), ["device"])
    rows = result.by_depth.set_index("layer")
    assert rows["place"].tolist() == ["input", "block", "block", "embedding"]
    assert rows["score[seen]"].min() > 0.9
    assert rows.loc[1, "score[unseen]"] > 0.9 and rows.loc[3, "score[unseen]"] < 0.75
    assert result.advice[0].startswith("Train gates for device")


def test_where_no_layer_carries_over_the_advice_is_to_adapt():
    advice = audit(Forgetful(kept=7), loader(four_microphones(False)), ["device"]).advice[0]
    assert advice.startswith("New values of device harm the task") and "adapt" in advice


@pytest.mark.parametrize("task", ["single_label", "multi_label", "regression"])
def test_leakage_alone_is_no_reason_for_gates(task):
    columns = clips(160, device=4)
    if task != "single_label":
        columns["label"] = torch.eye(3)[columns["label"]]
    result = audit(Forgetful(kept=WIDTH), loader(columns), ["device"], task=task)
    assert result.table["leakage"].iloc[-1] > 0.95 and result.by_depth["score[unseen]"].iloc[-1] > 0.8
    assert not result.advice[0].startswith("Train gates")


def test_a_sound_that_several_microphones_recorded_is_not_learnt_and_then_scored():
    generator = torch.Generator().manual_seed(0)
    sound = torch.arange(240) // 4
    frames = torch.randn(60, 4, WIDTH, generator=generator)[sound] + 0.1 * torch.randn(
        240, 4, WIDTH, generator=generator
    )
    columns = {"frames": frames, "label": sound % 3, "device": torch.arange(240) % 4}
    assert audit(Forgetful(), loader(columns), ["device"]).by_depth["score[unseen]"][0] > 0.7
    result = audit(Forgetful(), loader(columns | {"group": sound}), ["device"])
    assert result.by_depth["score[unseen]"].max() < 0.55
    assert "learns nothing" in result.advice[0] and "learnt nothing" in result.learnt_nothing


def test_the_page_replaces_only_an_earlier_page(tmp_path):
    result = audit(Forgetful(), loader(clips()), ["device"], target=None)
    page = tmp_path / "audit.html"
    with rough_reports():
        assert result.save(result.save(page)) == page
        page.write_text("<p>My own page</p>")
        with pytest.raises(InputError, match="no earlier output"):
            result.save(page)
    assert page.read_text() == "<p>My own page</p>"


def test_noise_gives_no_reason_for_gates_and_one_value_is_refused():
    columns = clips(128) | {"place": clips(128, seed=5)["device"]}
    assert audit(Forgetful(), loader(columns), ["place"]).table["is_clear"].tolist() == [False] * 3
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
