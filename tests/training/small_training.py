"""A model and clips small enough to train many times over, and the three kinds of training."""

import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.utils.data import DataLoader

import congater_audio as ca

WIDTH, CLASSES = 8, 3
VALUES = {"device": 3, "location": 2}
KINDS = ("joint", "robust", "task")
# A resumed "robust" training computes its kept frozen outputs anew, in batches of other sizes, which round differently.
RESUMED_WITHIN = {"joint": 0, "robust": 1e-6, "task": 0}


class Net(nn.Module):
    """With `noisy`, dropout and BatchNorm make training depend on the random state and on buffers."""

    def __init__(self, noisy):
        super().__init__()
        self.stem = nn.Linear(4, WIDTH)
        self.balance = nn.BatchNorm1d(5) if noisy else nn.Identity()
        self.blocks = nn.ModuleList(Block(WIDTH, 2, proj_drop=0.1 * noisy) for _ in range(2))
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, frames):
        tokens = self.balance(self.stem(frames))
        for block in self.blocks:
            tokens = self.run_block(block, tokens)
        return self.head(tokens.mean(1))

    def run_block(self, block, tokens):
        return block(tokens)


def gated_net(seed=0, *, noisy=True, kind=Net, **options):
    torch.manual_seed(seed)
    return ca.wrap_transformer(kind(noisy).eval(), list(VALUES), **options)


def clips(count=24):
    generator, items = torch.Generator().manual_seed(count), []
    for index in range(count):
        codes = {"label": index % CLASSES, "device": index // 3 % 3, "location": index % 2}
        frames = torch.randn(5, 4, generator=generator) + torch.tensor([*codes.values(), 0.0])
        items.append({"frames": frames, **codes})
    return items


def shuffled(count=24):
    return DataLoader(clips(count), batch_size=8, shuffle=True)


def fixed_batches(count=24):
    return list(DataLoader(clips(count), batch_size=8))


def train(kind, model, loader, **options):
    options = {"epochs": 3, "seed": 1, "progress": False} | options
    methods = {"joint": {"mode": "joint"}, "robust": {}, "frozen paper": {"objective": "paper"}}
    try:
        if kind == "task":
            return ca.fit_task(model, loader, **options)
        return ca.fit(model, loader, **methods[kind], **options)
    finally:
        model.cpu()  # from the GPU, if there is one


def state_of(model):
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def changed(before, after):
    return {name for name in before if not torch.equal(before[name].cpu(), after[name].cpu())}
