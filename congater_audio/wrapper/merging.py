"""Folding the gates at a fixed ω into the model's own weights."""

import copy

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..gates.layer import ConGaterLayer
from .controller import Controller
from .controls import controller_of
from .wrapping import Model, unwrap

_ADVICE = "To fix ω in a file that needs no package, use export_onnx(merge=True)."


@torch.no_grad()
def merge(model: Model) -> Model:
    """Fold the gates at the present ω into the head's first layer, remove them, and return the model.

    This happens in place. The model then has no dial, only its own tensor names, and costs what it
    did without gates. Its logits are the gated ones, but what enters its head is no longer cleaned.

    Every gate that is on has to be a linear map of the embedding, such as a projection. The head
    has to begin with an `nn.Linear`.
    """
    controller = controller_of(model)
    omega = controller.dial.fixed()
    turned_on = [placed for placed in controller.placed() if placed.domain in omega]
    for place, domain, gate in turned_on:
        if place != "embedding" or not gate.is_affine:
            raise InputError(
                f"{domain!r} has a {gate.kind} gate, and only linear gates at the embedding can be merged. {_ADVICE}"
            )
    if turned_on:
        values = {placed.domain: float(omega[placed.domain]) for placed in turned_on}
        _fold(controller.hooks["embedding"].layer, values, _first_linear(controller))
    return unwrap(model)


def _first_linear(controller: Controller) -> nn.Linear:
    layer = None
    if controller.head_path is not None:
        layer = controller.model.get_submodule(controller.head_path)
    if isinstance(layer, nn.Sequential) and len(layer):
        layer = layer[0]
    if type(layer) is not nn.Linear or layer.bias is None:
        raise InputError(f"No nn.Linear with a bias lies right behind the gates to take them in. {_ADVICE}")
    return layer


def _fold(gates: ConGaterLayer, omega: dict[str, float], linear: nn.Linear) -> None:
    """Make `linear` compute what it did behind the gates.

    An affine map is known from what it does to the origin and to the unit vector of each axis.
    """
    exact_gates = copy.deepcopy(gates).cpu().double()
    width = linear.in_features
    axes_then_origin = torch.eye(width + 1, width, dtype=torch.float64)
    images = exact_gates(axes_then_origin, omega) @ linear.weight.cpu().double().T
    image_of_origin = images[-1]
    weight = (images[:-1] - image_of_origin).T.contiguous()
    bias = image_of_origin + linear.bias.cpu()
    linear.weight = _parameter_like(linear.weight, weight)
    linear.bias = _parameter_like(linear.bias, bias)


def _parameter_like(old: Tensor, values: Tensor) -> nn.Parameter:
    """Make a new parameter, since the old one may be tied to another."""
    values = values.to(old.dtype).to(old.device)  # in two steps, since Apple's GPU has no float64
    return nn.Parameter(values, old.requires_grad)
