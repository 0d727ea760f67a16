"""A tiny transformer on made-up frames, and a model whose outputs the test dictates."""

import torch
from torch import nn
from torch.utils.data import DataLoader, StackDataset

from congater_audio import get_omega, wrap_transformer
from congater_audio.wrapper.controller import Purpose
from congater_audio.wrapper.controls import controller_of

WIDTH = 16


class Toy(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0.0, batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, classes) if classes else nn.Identity()

    def forward(self, frames, attention_mask=None):
        keep = torch.ones(frames.shape[:2], dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        states = self.encoder(frames, src_key_padding_mask=~keep) * keep[..., None]
        return self.head(states.sum(1) / keep.sum(1, keepdim=True))


class OnlyFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = Toy().encoder.layers

    def extract_features(self, source):
        return self.layers[0](source), None


def toy(domains=("device",), classes=3):
    torch.manual_seed(0)
    return wrap_transformer(Toy(classes).eval(), domains)


def with_adapted_dials(count):
    """The dial `device`, and the dials "phone 0" and so on, which are marked as adapted and stand at 0.75."""
    phones = [f"phone {number}" for number in range(count)]
    model = toy(["device", *phones])
    controller_of(model).purposes.update(dict.fromkeys(phones, Purpose("adapted")))
    model.set_omega(dict.fromkeys(phones, 0.75))
    return model


def clips(count=96, seed=0, **values):
    """Columns of clips whose label and domains each raise features of their own. `device=2` asks for two devices."""
    generator = torch.Generator().manual_seed(seed)
    columns = {"frames": 0.5 * torch.randn(count, 4, WIDTH, generator=generator)}
    start = 0
    for name, size in {"label": 3, **(values or {"device": 2})}.items():
        columns[name] = torch.randint(size, (count,), generator=generator)
        columns["frames"][torch.arange(count), :, (start + columns[name]) % WIDTH] += 2
        start += size
    return columns


def loader(columns, size=32, **options):
    return DataLoader(StackDataset(**columns), size, **options)


def dictated(model, batch):
    """A `forward=` that blends each `x` of the batch into its `x_turned`, if there is one, as the ω of device rises."""
    omega = get_omega(model)["device"]
    logits, embedding = (batch[key].lerp(batch.get(f"{key}_turned", batch[key]), omega) for key in ("logits", "z"))
    return logits, embedding


def sure_of(classes, width=2):
    return 4.0 * nn.functional.one_hot(torch.as_tensor(classes), width)
