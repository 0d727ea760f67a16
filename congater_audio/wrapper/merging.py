"""Folding the gates at a fixed ω into the model's own weights."""

import copy

import torch
from torch import nn

from ..errors import InputError
from .controls import controller_of
from .wrapping import Model, unwrap

_INSTEAD = "To fix ω in a file that needs no package, use export_onnx(merge=True) or congater-audio export --merge."


@torch.no_grad()
def merge(model: Model) -> Model:
    """Fold the gates at the present ω into the head's first layer, remove them, and return the model, in place.

    The model then has its own class and tensor names only, costs what it did without gates, and has no dial. Its
    logits are the gated ones, but what enters its head is no longer cleaned. Every gate that is on has to be a linear
    one at the embedding, as from `fit(objective="linear")`, and the head has to begin with an `nn.Linear`.
    """
    controller = controller_of(model)
    omega = controller.dial.fixed()
    on = [placed for placed in controller.placed() if placed.domain in omega]
    for place, domain, gate in on:
        if place != "embedding" or not gate.is_affine:
            raise InputError(
                f"{domain!r} has a {gate.kind} gate, and only linear gates at the embedding can be merged, as "
                f'objective="linear" fits them. {_INSTEAD}'
            )
    if on:
        head = None if controller.head_path is None else controller.model.get_submodule(controller.head_path)
        linear = head[0] if isinstance(head, nn.Sequential) and len(head) else head
        if type(linear) is not nn.Linear or linear.bias is None:
            raise InputError(f"No nn.Linear with a bias lies right behind the gates to take them in. {_INSTEAD}")
        gates = copy.deepcopy(controller.hooks["embedding"].layer).cpu().double()
        points = torch.eye(linear.in_features + 1, linear.in_features, dtype=torch.float64)  # each axis, and the origin
        images = gates(points, {domain: float(omega[domain]) for _, domain, _ in on}) @ linear.weight.cpu().double().T
        # New parameters, since the old ones may be tied to others.
        weight, bias = (images[:-1] - images[-1]).T.contiguous(), images[-1] + linear.bias.cpu()
        dtype, device = linear.weight.dtype, linear.weight.device  # in two steps, since Apple's GPU has no float64
        linear.weight = nn.Parameter(weight.to(dtype).to(device), linear.weight.requires_grad)
        linear.bias = nn.Parameter(bias.to(dtype).to(device), linear.bias.requires_grad)
    return unwrap(model)
