"""A new recorder for a model without labels: the Wiener filters of a blind dial, and the equaliser of `adapt`."""

import pytest
import torch
from onnxruntime import InferenceSession
from torch import nn
from torch.testing import assert_close

import congater_audio as ca
from congater_audio.gates.spectrum import mean_spectrum

BANDS, CLASSES = 24, 8
_world = torch.Generator().manual_seed(0)
SOUNDS = 2 * torch.randn(CLASSES, BANDS, generator=_world)
COLOUR = 1.5 * torch.linspace(0, 9, BANDS).sin()


class Listener(nn.Module):
    """Tells sounds by their mean spectra, in spectrograms [batch, bands, frames]."""

    def __init__(self):
        super().__init__()
        self.block, self.head = nn.Identity(), nn.Linear(BANDS, CLASSES)
        self.head.load_state_dict({"weight": SOUNDS, "bias": -SOUNDS.square().sum(1) / 2})

    def forward(self, mel):
        return self.head(self.block(mel.transpose(1, 2)).mean(1))


def listener():
    return ca.wrap_transformer(Listener().eval(), ["device"], blocks=["block"], dim=BANDS)


def recorded(count, colour=0.0, classes=CLASSES, seed=0, spread=0.7):
    generator, label = torch.Generator().manual_seed(seed), torch.arange(count) % classes
    spectra = SOUNDS[label] + spread * torch.randn(count, BANDS, generator=generator) + colour
    mel = spectra[..., None] + 0.1 * torch.randn(count, BANDS, 5, generator=generator)
    return {"mel": mel, "label": label, "device": torch.zeros(count, dtype=torch.long)}


def adapted(new, model=None):
    model = model or listener()
    ca.adapt(model, [new], [recorded(400)], name="phone", target=None)
    return model


def curve(model):
    return model.congater_input.gate("phone", "band-shift").curve[:, 0]


@pytest.mark.filterwarnings("error")
def test_the_dial_starts_at_zero_and_undoes_the_colour_at_one():
    model, mel = adapted(recorded(80, COLOUR, seed=1)), recorded(8, seed=2)["mel"]
    assert model.get_omega() == {"device": 0, "phone": 0} and torch.equal(model(mel), Listener()(mel))
    with model.use_omega(phone=torch.tensor([1, 0.5]).repeat(4)):
        left = ca.embed(model, mel + COLOUR[:, None])[1] - mel.mean(2)
    assert left[::2].norm(dim=1).max() < 0.2 * COLOUR.norm()
    assert_close(left[1], (COLOUR + left[0]) / 2)


def test_another_mix_of_sounds_is_not_taken_for_another_recorder():
    two = recorded(80, classes=2, seed=1)
    with pytest.warns(UserWarning, match="about 2 classes, and the training data of 8"):
        model = adapted(two)
    assert curve(model).norm() < 0.15 * (two["mel"].mean((0, 2)) - SOUNDS.mean(0)).norm()


def test_few_clips_and_copies_of_few_are_warned_of():
    few = recorded(8, COLOUR)
    for clips in (few, {"mel": few["mel"].repeat(10, 1, 1)}):
        with pytest.warns(UserWarning, match="only about 8 different sounds"):
            adapted(clips)


def test_padding_is_neither_measured_nor_shifted():
    new = recorded(80, COLOUR)
    padded = nn.functional.pad(new["mel"], (0, 20), value=-1)
    model = ca.wrap_transformer(nn.Sequential(nn.Identity()), ["device"], blocks=["0"], dim=25)
    ca.adapt(model, [{"mel": padded}], [{"mel": recorded(400)["mel"]}], name="phone", frequency_axis=-2)
    assert (curve(model) + COLOUR).norm() < 0.4 * COLOUR.norm()
    model.set_omega(phone=1)
    assert torch.equal(model(padded)[..., 5:], padded[..., 5:])


def exported(model, x, folder):
    """Its output in ONNX, with every ω at 1."""
    ca.export_onnx(model, x, folder / "model.onnx", input_names=["x"])
    omega = {f"omega_{domain}": torch.ones(()).numpy() for domain in model.get_omega()}
    return torch.tensor(InferenceSession(folder / "model.onnx").run(None, {"x": x.numpy()} | omega)[0])


def test_a_model_that_reads_waveforms_gets_a_filter(tmp_path):
    torch.manual_seed(0)
    sounds = ca.RandomEqualizer(16_000, knots=40)(torch.randn(300, 2000))
    muffled = sounds[200:] + 0.8 * sounds[200:].roll(1, 1)
    muffled = muffled * sounds[200:].std(1, keepdim=True) / muffled.std(1, keepdim=True)
    model = ca.wrap_transformer(nn.Sequential(nn.Identity()), ["device"], blocks=["0"], dim=2000)
    ca.adapt(model, [{"x": muffled}], [{"x": sounds[:200]}], name="phone")
    model.set_omega(phone=1)
    before, after = (
        (mean_spectrum(x, None) - mean_spectrum(sounds[200:], None)).mean(0) for x in (muffled, model(muffled))
    )
    assert after.std() < 0.4 * before.std()
    assert_close(model(muffled).std(1), muffled.std(1), rtol=0.01, atol=0)
    model.set_omega(device=1)
    assert_close(exported(model, muffled[:2], tmp_path), model(muffled[:2]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "device"}, "already has a domain"),
        ({"name": " "}, "one or more names"),
        ({"frequency_axis": 1}, "-2 or -1"),
        ({"data": [{"mel": torch.zeros(4, BANDS, 5)}]}, "silent"),
        ({"forward": lambda model, batch: (None, batch["mel"].mean(2))}, "call the model itself"),
    ],
)
def test_what_cannot_work_is_refused_and_adds_no_dial(options, message):
    model = listener()
    with pytest.raises(ca.InputError, match=message):
        ca.adapt(
            model,
            **{"data": [recorded(40)], "train_loader": [recorded(80)], "name": "phone", "target": None} | options,
        )
    assert model.get_omega() == {"device": 0}


def blind(train, deviation=6):
    model, augment = listener(), {"device": ca.SpectrogramEqualizer(deviation, knots=5)}
    assert ca.fit(model, [train], augment=augment, target=None, seed=0) == []
    return model.cpu()


def test_a_blind_dial_restores_the_embedding():
    model, mel, tilt = blind(recorded(200)), recorded(40, seed=1)["mel"], torch.linspace(-9, 9, BANDS)[:, None]
    with model.use_omega(device=1):
        assert (ca.embed(model, mel + tilt)[1] - mel.mean(2)).norm() < 0.4 * tilt.norm() * 40**0.5


@pytest.mark.parametrize(("clips", "deviation"), [(200, 0), (3, 6)])
def test_a_blind_dial_that_cannot_help_does_nothing_and_says_so(clips, deviation, capsys):
    model, mel = blind(recorded(clips), deviation=deviation), recorded(8, COLOUR)["mel"]
    assert "does nothing" in capsys.readouterr().err
    with model.use_omega(device=1):
        assert torch.equal(model(mel), Listener()(mel))


def test_the_equaliser_acts_before_the_blind_filters_also_after_loading_and_in_onnx(tmp_path):
    model, later = adapted(recorded(80, COLOUR, seed=1), blind(recorded(200))), recorded(40, COLOUR, seed=2)["mel"]
    one = torch.tensor(1.0)
    mel = model.congater_input.gate("device", "band-shrinkage")(later + curve(model)[:, None], one)
    expected = Listener().head(model.congater_embedding.gate("device", "shrinkage")(mel.mean(2), one))
    model.set_omega(device=1, phone=1)
    model.save_gates(tmp_path)
    assert_close(ca.load_gates(Listener().eval(), tmp_path)(later), expected, atol=1e-3, rtol=0)
    assert_close(exported(model, later, tmp_path), expected, atol=1e-3, rtol=0)


def test_gates_without_statistics_ask_for_the_training_data():
    with pytest.raises(ca.InputError, match="train="):
        ca.adapt(blind(recorded(50)), [recorded(40, COLOUR)], name="phone")
