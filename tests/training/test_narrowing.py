"""Which channels of the last gate are shut, and that nothing passes them."""

import pytest
import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.utils.data import DataLoader, StackDataset

import congater_audio as ca
from congater_audio.errors import InputError
from congater_audio.methods.robust.narrowing import SHUT

WIDTH, CLASSES = 48, 4


class Net(nn.Module):
    def __init__(self, norm="tokens", classes=CLASSES):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(WIDTH, 2) for _ in range(3)))
        self.norm = nn.LayerNorm(WIDTH) if norm == "tokens" else nn.Identity()
        layers = [nn.LayerNorm(WIDTH)] if norm == "head" else []
        self.head = nn.Sequential(*layers, nn.Linear(WIDTH, classes)) if classes else nn.Identity()

    def forward(self, frames):
        return self.head(self.norm(self.blocks(frames)).mean(1))


def clips(count=128, seed=0):
    """Class c raises channels 2c and 2c + 1. The device moves all channels a little."""
    generator = torch.Generator().manual_seed(seed)
    label, device = torch.arange(count) * CLASSES // count, torch.arange(count) % 2
    means = (
        6.0 * (torch.arange(WIDTH) // 2 == label[:, None]) + 0.5 * (device[:, None] - 0.5) * torch.arange(WIDTH).cos()
    )
    frames = means[:, None] + torch.randn(count, 4, WIDTH, generator=generator)
    return {"frames": frames, "label": label, "device": device, "location": device.roll(1)}


def loader(columns=None, size=16, shuffle=False):
    return DataLoader(StackDataset(**columns or clips()), size, shuffle=shuffle)


def gated(norm="tokens", classes=CLASSES, **options):
    torch.manual_seed(0)
    model = Net(norm, classes).eval()
    if classes == CLASSES:
        model.head[-1].weight.data = 0.5 * (torch.arange(WIDTH) // 2 == torch.arange(CLASSES)[:, None])
    return ca.wrap_transformer(model, ["device", "location"], **options)


def open_after_fit(model, batches=None, domain="device", **options):
    ca.fit(model, batches or loader(), **{"domains": [domain], "epochs": 1, "seed": 0, "progress": False} | options)
    last = [block.congater for block in model.cpu().blocks if hasattr(block, "congater")][-1]
    return (last.gate(domain).bias > SHUT).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("norm", ["tokens", "head"])
def test_each_class_keeps_its_own_channels_even_from_a_loader_sorted_by_class(norm):
    assert open_after_fit(gated(norm), open_channels=8) == list(range(8))
    assert len(open_after_fit(gated(norm))) == 20


def test_tags_keep_their_channels_when_asked_and_their_absence_gets_some():
    columns = clips()
    batches = loader(columns | {"label": torch.eye(CLASSES)[columns["label"]]})
    kept = open_after_fit(gated(), batches, multi_label=True, open_channels=10)
    assert len(kept) == 10 and all({2 * tag, 2 * tag + 1} & set(kept) for tag in range(CLASSES))
    with pytest.raises(InputError, match="and so does their absence"):
        open_after_fit(gated(), batches, multi_label=True, open_channels=4)


def test_a_compiled_model_is_narrowed_alike():
    model = gated()
    model.compile(backend="eager")
    assert open_after_fit(model, open_channels=8) == list(range(8))


def test_without_a_task_the_channels_that_vary_most_stay_open():
    assert open_after_fit(gated(classes=0), loader(shuffle=True), target=None, open_channels=8) == list(range(8))


@pytest.mark.parametrize("norm", ["tokens", None])
def test_a_bare_embedding_is_narrowed_with_or_without_a_norm(norm):
    assert len(open_after_fit(gated(norm, classes=0), loader(shuffle=True), target=None)) == 20


@pytest.mark.parametrize(
    ("wrapping", "fitting"),
    [
        ({"norm": None}, {}),
        ({"init_bias": 2}, {}),
        ({"blocks": [0, 1]}, {}),
        ({"blocks": [0, 1], "classes": 0}, {"target": None}),
        ({"classes": 0}, {"target": None, "batches": loader(clips(8), size=2)}),
        ({}, {"open_channels": WIDTH}),
        ({}, {"objective": "paper"}),
        ({"classes": 16}, {"batches": loader(clips() | {"label": torch.arange(128) % 16})}),
        ({}, {"multi_label": True, "batches": loader(clips() | {"label": torch.eye(4)[torch.arange(128) % 4]})}),
        ({"classes": 5}, {"batches": loader(clips() | {"label": torch.arange(128) % 5 - 1})}),
    ],
)
def test_nothing_is_shut_where_that_could_cost_the_task_or_is_declined(wrapping, fitting):
    assert len(open_after_fit(gated(**wrapping), **fitting)) == WIDTH


def test_a_domain_trained_later_leaves_the_same_channels_open():
    model = gated()
    assert open_after_fit(model, open_channels=8) == open_after_fit(model, domain="location")


@pytest.mark.parametrize("rank", [None, 8])
def test_the_embedding_has_only_as_many_directions_as_open_channels(rank):
    model, held_out = gated(rank=rank), clips(256, seed=1)
    open_after_fit(model, loader(shuffle=True), open_channels=8, epochs=6)
    with torch.no_grad(), model.use_omega(device=1):
        logits, embeddings = ca.embed(model, held_out["frames"])
    sizes = torch.linalg.svdvals((embeddings - embeddings.mean(0)).double())
    assert sizes[8] < 1e-6 * sizes[0]
    assert (logits.argmax(1) == held_out["label"]).float().mean() > 0.95


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"open_channels": 3}, "each of the 4 classes needs one"),
        ({"open_channels": 0}, "whole number from 2"),
        ({"open_channels": 8.0}, "whole number from 2"),
        ({"open_channels": 8, "objective": "paper"}, "robust objective only"),
        ({"open_channels": 8, "target": None, "batches": loader(size=2)}, "batches of 4 clips or more"),
    ],
)
def test_a_count_that_cannot_work_is_refused_before_any_gate_changes(options, message):
    model = gated()
    with pytest.raises(InputError, match=message):
        open_after_fit(model, **options)
    assert (model.blocks[-1].congater.gate("device").bias == 5).all()
