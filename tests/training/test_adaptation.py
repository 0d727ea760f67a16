"""A new recorder: the blind dial from one recorder, and `adapt`."""

import warnings

import pytest
import torch
from onnxruntime import InferenceSession
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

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
    ca.adapt(model, [{"mel": new["mel"]}], [recorded(400)], name="phone")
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
        ({"loader": [{"mel": torch.zeros(4, BANDS, 5)}]}, "silent"),
        ({"forward": lambda model, batch: (None, batch["mel"].mean(2))}, "call the model itself"),
    ],
)
def test_what_cannot_work_is_refused_and_adds_no_dial(options, message):
    model = listener()
    with pytest.raises(ca.InputError, match=message):
        ca.adapt(model, **{"loader": [recorded(40)], "train_loader": [recorded(80)], "name": "phone"} | options)
    assert model.get_omega() == {"device": 0}


def accuracy(model, clips, **omega):
    with model.use_omega(**omega):
        return (model(clips["mel"]).argmax(1) == clips["label"]).float().mean()


def blind(train, model=None, deviation=6, **options):
    model, augment = model or listener(), {"device": ca.SpectrogramEqualizer(deviation, knots=5)}
    assert ca.fit(model, [train], objective="blind", augment=augment, seed=0, **options) == []
    return model.cpu()


@pytest.mark.parametrize("others", [0, 30])
def test_one_recorder_gives_a_dial_that_wins_accuracy_back(others, capsys):
    train = recorded(600)
    train["device"][:others], train["label"][:others] = 1, -1  # a few unlabelled clips of a second one
    model, tilted = listener(), recorded(400, torch.linspace(-9, 9, BANDS), seed=1)
    ca.fit(model, [train], augment={"device": ca.SpectrogramEqualizer(6, knots=5)}, seed=0)
    assert f"On {600 - others} training clips, each held out" in capsys.readouterr().err
    result = ca.sweep(model, [{"mel": tilted["mel"], "label": tilted["label"]}], omegas=[0.5, 1], progress=False)
    assert result.table["accuracy"].is_monotonic_increasing and result.table["accuracy"].iloc[-1] > 0.95
    assert result.table["accuracy"][0] < 0.75 and not result.warnings and not model.gate_parameters()


def test_a_blind_dial_changes_in_the_embedding_only_what_the_head_reads():
    model, mel = listener(), recorded(40, COLOUR, seed=1)["mel"]
    colour = nn.Sequential(ca.SpectrogramEqualizer(6, knots=5))  # which names no bands, so the input gets no gate
    ca.fit(model, [recorded(200)], augment={"device": colour}, seed=0)
    with model.cpu().use_omega(device=1):
        moved = ca.embed(model, mel)[1] - mel.mean(2)
    unread = moved - moved @ SOUNDS.pinverse() @ SOUNDS
    assert moved.norm() > 3 and unread.norm() < 0.01 * moved.norm()


def test_fewer_clips_than_dimensions_do_not_cost_accuracy():
    model, new = blind(recorded(16)), recorded(800, spread=2, seed=1)
    assert accuracy(model, new, device=1) > accuracy(model, new, device=0) - 0.05


@pytest.mark.parametrize(("clips", "deviation", "why"), [(200, 0.01, "no setting helped"), (3, 6, "too few to tell")])
def test_a_blind_dial_that_cannot_help_does_nothing_and_says_so(clips, deviation, why, capsys):
    model, mel = blind(recorded(clips), deviation=deviation), recorded(8, COLOUR)["mel"]
    assert f"{why}, so ω does nothing" in capsys.readouterr().err
    with model.use_omega(device=1):
        assert torch.equal(model(mel), Listener()(mel))


def test_without_labels_a_blind_dial_restores_the_embedding():
    train, mel = recorded(200), recorded(40, seed=1)["mel"]
    model, tilt = blind(train, target=None), torch.linspace(-9, 9, BANDS)[:, None]
    with model.use_omega(device=1):
        assert (ca.embed(model, mel + tilt)[1] - mel.mean(2)).norm() < 0.4 * tilt.norm() * 40**0.5


def elsewhere(count, seed):
    """A recorder that colours each sound in its own way, which no equaliser undoes."""
    return recorded(count, 0.7 * (SOUNDS.roll(1, 0) - SOUNDS)[torch.arange(count) % CLASSES], seed=seed)


@pytest.mark.filterwarnings("ignore:These .* clips may not do")
@pytest.mark.parametrize(("labelled", "said"), [(8, "two clips a class"), (32, "On 32 clips whose labels")])
def test_a_label_a_class_wins_back_what_an_equaliser_cannot(labelled, said, capsys):
    new, later, model = elsewhere(40, 1), elsewhere(400, 2), listener()
    assert accuracy(adapted(new), later, phone=1) < 0.3 and "could not be measured" in capsys.readouterr().err
    new["label"][labelled:] = -1
    ca.adapt(model, [new], [recorded(400)], name="phone")
    assert accuracy(model, later, phone=1) > 0.95 and said in capsys.readouterr().err


def test_labels_that_do_not_help_on_held_out_clips_are_not_learnt(capsys):
    new, model = recorded(24, spread=5, seed=1), listener()  # the same recorder, and clips that mislead
    with warnings.catch_warnings(action="ignore"):
        ca.adapt(model, [new], [recorded(400)], name="phone")
    assert "did not help" in capsys.readouterr().err and accuracy(model, recorded(400, seed=2), phone=1) == 1


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_tags_and_numbers_are_adapted_as_what_they_are(task, capsys):
    def clips(count, gain, seed):
        generator = torch.Generator().manual_seed(seed)
        amounts = torch.rand(count, CLASSES, generator=generator)
        label = (amounts > 0.6).float() if task == "multi_label" else amounts
        noise = 0.1 * torch.randn(count, BANDS, 5, generator=generator)
        return {"mel": (label @ (SOUNDS + gain * SOUNDS.roll(1, 0)))[..., None] + noise, "label": label}

    model, later = listener(), clips(200, 1.5, 2)
    scale, middle = (12, 0.5) if task == "multi_label" else (1, 0)
    model.head.load_state_dict({"weight": scale * SOUNDS.pinverse().T, "bias": torch.full((8,), -scale * middle)})
    ca.adapt(model, [clips(60, 1.5, 1)], [clips(400, 0, 0)], name="phone", task=task)
    assert {"multi_label": "mean average precision", "regression": "r squared"}[task] in capsys.readouterr().err
    with model.use_omega(phone=1):
        assert (model(later["mel"]) / scale + middle - later["label"]).abs().mean() < 0.1

    # Clips that each have many tags are no other recorder. A softmax could not tell how many they have.
    many = clips(2000, 0, 3)
    many = many["mel"][many["label"].sum(1).argsort()[-80:]]
    with warnings.catch_warnings(action="ignore"):
        ca.adapt(model, [{"mel": many}], [clips(400, 0, 0)], name="phone", task=task)
    assert curve(model).norm() < 0.2 * (many.mean((0, 2)) - clips(400, 0, 0)["mel"].mean((0, 2))).norm()


def test_targets_that_cannot_be_read_are_left_out_with_a_word_unless_asked_for(capsys):
    new = recorded(80, COLOUR, seed=1) | {"label": torch.full((80,), CLASSES)}
    ca.adapt(listener(), [new], [recorded(400)], name="phone")
    assert "labels were not used" in capsys.readouterr().err
    with pytest.raises(ca.InputError, match="holds class 8"):
        ca.adapt(listener(), [new], [recorded(400)], name="phone", target="label")


def test_streamed_clips_give_the_same_dial():
    class Stream(IterableDataset):
        def __init__(self, batch):
            self.batch = batch

        def __iter__(self):
            return (dict(zip(self.batch, row, strict=True)) for row in zip(*self.batch.values(), strict=True))

    batches, listed, streamed = (recorded(64, COLOUR, seed=1), recorded(160)), listener(), listener()
    ca.adapt(listed, *([batch] for batch in batches), name="phone")
    ca.adapt(streamed, *(DataLoader(Stream(batch), 16) for batch in batches), name="phone")
    with listed.use_omega(phone=1), streamed.use_omega(phone=1):
        assert_close(streamed(batches[0]["mel"]), listed(batches[0]["mel"]), atol=1e-2, rtol=0)


def test_an_adapted_dials_gates_enclose_the_blind_ones_also_after_loading_and_in_onnx(tmp_path):
    model, later = blind(recorded(200)), elsewhere(40, 2)
    ca.adapt(model, [elsewhere(40, 1)], [recorded(400)], name="phone")
    gates, one = model.congater_embedding, torch.tensor(1.0)
    mel = model.congater_input.gate("device", "band-shrinkage")(later["mel"] + curve(model)[:, None], one)
    filtered = gates.gate("device", "shrinkage")(mel.mean(2), one)
    expected = Listener().head(gates.gate("phone", "realignment")(filtered, one))
    model.set_omega(device=1, phone=1)
    model.save_gates(tmp_path)
    with warnings.catch_warnings(action="error"):
        assert_close(ca.load_gates(Listener().eval(), tmp_path)(later["mel"]), expected, atol=1e-3, rtol=0)
    assert_close(exported(model, later["mel"], tmp_path), expected, atol=1e-3, rtol=0)
