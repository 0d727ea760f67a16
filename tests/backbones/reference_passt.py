"""hear21passt's model, as the reference for ours."""

import contextlib
import io
import warnings

import torch
from hear21passt.models.passt import PaSST


def reference_passt(num_classes=527, *, width=96, depth=4, heads=3):
    torch.manual_seed(0)
    model = PaSST(stride=10, num_classes=num_classes, embed_dim=width, depth=depth, num_heads=heads, distilled=True)
    # Fresh norms and biases are all ones and zeros, which would hide a tensor that is loaded to the wrong place.
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model.eval()


def reference_logits(model, mel):
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        return model(mel)[0]
