"""Gates behind the blocks, and of a kind without parameters on the input and at the embedding."""

import torch

from congater_audio.gates import GATES, Gate
from congater_audio.wrapper.wrapping import add_gate
from tests.gating.zoo import with_gates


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
