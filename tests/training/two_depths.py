"""A toy whose input tells the task on any recorder, and whose top block tells it on the training's only.

Half of the bands carry each sound faintly, and no recorder changes them. The other half carry it loudly, and a recorder
colours them. The block passes only the loud half on to the head.
"""

import torch
from torch import nn

import congater_audio as ca

BANDS, CLASSES = 32, 6
LOUD = torch.arange(BANDS) >= BANDS // 2
SOUNDS = torch.randn(CLASSES, BANDS, generator=torch.Generator().manual_seed(0)) * (0.5 + LOUD)


class KeepLoud(nn.Module):
    def forward(self, frames):
        return frames * LOUD


class TopListener(nn.Module):
    def __init__(self, outputs=CLASSES, norm=False):
        super().__init__()
        self.block = KeepLoud()
        linear = nn.Linear(BANDS, outputs)
        heard = (SOUNDS * LOUD)[:outputs]
        linear.load_state_dict({"weight": heard / 4, "bias": -heard.square().sum(1) / 8})
        self.head = nn.Sequential(nn.LayerNorm(BANDS), linear) if norm else linear

    def forward(self, mel):
        return self.head(self.block(mel.transpose(1, 2)).mean(1))


def wrapped(domains=("device",), **options):
    return ca.wrap_transformer(TopListener(**options).eval(), domains, blocks=["block"], dim=BANDS, head="head")


def colour(seed, size=4.0):
    return size * torch.randn(BANDS, generator=torch.Generator().manual_seed(100 + seed)) * LOUD


def recolour(mel):
    return mel + 4 * torch.randn(len(mel), BANDS, 1) * LOUD[:, None]


def heard(spectra, seed, spread=0.3):
    generator = torch.Generator().manual_seed(seed)
    spectra = spectra + spread * torch.randn(spectra.shape, generator=generator)
    return spectra[..., None] + 0.1 * torch.randn(*spectra.shape, 5, generator=generator)


def recorded(count, shift=0.0, classes=CLASSES, seed=0, device=0, spread=0.3):
    """`shift` is one colour for all clips, or one for each class."""
    label = torch.arange(count) % classes
    spectra = (SOUNDS + shift)[label]
    return {"mel": heard(spectra, seed, spread), "label": label, "device": torch.full((count,), device)}


def joined(*batches):
    return {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}


def accuracy(model, clips, **omega):
    with model.use_omega(**omega), torch.no_grad():
        return (model(clips["mel"]).argmax(1) == clips["label"]).float().mean().item()
