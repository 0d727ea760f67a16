"""Gates of simple kinds, for the input and the embedding beside those behind the blocks."""

import torch

from congater_audio import embed
from congater_audio.gates import GATES, Gate
from congater_audio.wrapper.wrapping import add_gate
from tests.gating.zoo import WIDTH, noise, with_gates


@GATES.register("shift")
class Shift(Gate):
    def __init__(self):
        super().__init__()
        self.register_buffer("by", torch.tensor(0.5))

    def options(self):
        return {}

    def forward(self, x, omega):
        return x + omega * self.by


def with_every_place(model):
    with_gates(model)
    for place in ("input", "embedding"):
        add_gate(model, "device", Shift(), place)
    model.set_omega(device=0.8, place=0.3)
    return model


@GATES.register("evidence")
class Evidence(Gate):
    """Adds a linear map of some depths, whose blocks are `block_width` wide, to the embedding."""

    def __init__(self, depths, block_width, width, seed=0):
        super().__init__()
        self.depths = tuple(depths)
        self.sizes = {"block_width": block_width, "width": width}
        self.register_buffer("weight", 0.3 * noise(len(depths) * 2 * block_width, width, seed=seed))

    def options(self):
        return {"depths": list(self.depths), **self.sizes}

    def forward(self, x, omega, depths):
        return x + omega * (depths.flatten(-2) @ self.weight)


def with_depth_gate(model, inputs, depths=(0, 1), block_width=WIDTH):
    """Give the dial `device` of a wrapped model a gate that reads depths."""
    width = embed(model, **inputs)[1].shape[1]
    add_gate(model, "device", Evidence(depths, block_width, width), "embedding")
    return model
