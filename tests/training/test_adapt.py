"""`adapt` on a model with labels: dials that recognise their own recorder's clips."""

import copy

import pytest
import torch
from onnxruntime import InferenceSession
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

import congater_audio as ca
from tests.training.two_depths import (
    BANDS,
    CLASSES,
    LOUD,
    SOUNDS,
    TopListener,
    accuracy,
    colour,
    heard,
    joined,
    recolour,
    recorded,
    wrapped,
)


def confusing(turn):
    """A recorder that colours each sound in its own way, which no equaliser undoes."""
    colours = 2 * torch.randn(1 + CLASSES, BANDS, generator=torch.Generator().manual_seed(turn))
    return colours[0] + colours[1:] - 0.7 * SOUNDS


RECORDERS = {"phone": confusing(1), "tablet": confusing(2), "watch": confusing(3)}
LATER = {name: recorded(120, shift, seed=9) for name, shift in RECORDERS.items()}
KNOWN = recorded(240, seed=8)


@pytest.fixture(scope="module")
def fitted():
    model = wrapped()
    ca.fit(model, [recorded(240)], augment={"device": lambda mel: mel + 0.3 * torch.randn_like(mel)}, seed=0)
    return model.cpu()


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


def adapted(model, names=RECORDERS):
    for name in names:
        ca.adapt(model, [recorded(CLASSES, RECORDERS[name], seed=1)], name=name)
    return model.cpu()


def test_one_labelled_clip_a_class_serves_a_mixed_stream(model):
    assert all(accuracy(model, clips) < 0.5 for clips in LATER.values())
    adapted(model)
    assert model.get_omega() == {"device": 0, "phone": 1, "tablet": 1, "watch": 1}
    assert all(accuracy(model, clips) > 0.95 for clips in LATER.values())
    assert_close(model(KNOWN["mel"]), TopListener()(KNOWN["mel"]), atol=0.05, rtol=0)


def test_a_dial_acts_on_its_own_clips_only_and_in_proportion(model):
    adapted(model)
    mel = torch.cat([LATER["phone"]["mel"][:4], LATER["tablet"]["mel"][:4]])
    plain, full = TopListener()(mel), model(mel)
    with model.use_omega(phone=0.5, tablet=0):
        logits = model(mel)
    assert_close(logits[:4], (plain[:4] + full[:4]) / 2, atol=0.01, rtol=0)
    assert_close(logits[4:], plain[4:], atol=0.01, rtol=0)
    with model.use_omega(phone=0, tablet=0, watch=0):
        assert torch.equal(model(mel), plain)


def test_the_order_of_adapting_does_not_matter(model):
    backwards = adapted(copy.deepcopy(model), reversed(RECORDERS))
    mel = joined(KNOWN, *LATER.values())["mel"]
    assert_close(adapted(model)(mel), backwards(mel), atol=1e-3, rtol=0)


def test_without_labels_a_shift_of_all_clips_is_undone(model):
    shift = 0.45 * (SOUNDS[0] - SOUNDS[1]) + 0.45 * (SOUNDS[0] - SOUNDS[2]) + 1.0
    later = recorded(240, shift, seed=2)
    before = accuracy(model, later)
    ca.adapt(model, [{"mel": recorded(60, shift, seed=1)["mel"]}], name="phone")
    assert before < 0.8 and accuracy(model.cpu(), later) > 0.95


@pytest.mark.parametrize("labelled", [True, False])
def test_clips_of_a_third_of_the_classes_cost_the_others_nothing(model, labelled):
    few = recorded(40, 0.5, classes=2, seed=1)
    ca.adapt(model, [few], name="phone", target="label" if labelled else None)
    assert accuracy(model.cpu(), recorded(240, 0.5, seed=2)) == accuracy(model, KNOWN) == 1


@pytest.mark.parametrize(("labelled", "said"), [(6, "two labelled clips a class"), (24, "to 100.0%"), (0, "no labels")])
def test_the_gain_is_measured_where_labels_can_be_held_out(model, labelled, said, capsys):
    clips = recorded(30, RECORDERS["phone"], seed=1)
    clips["label"][labelled:] = -1
    ca.adapt(model, [clips], name="phone")
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("task", ["multi_label", "regression"])
def test_tags_and_numbers_are_adapted_as_what_they_are(task):
    def clips(count, gain, seed):
        amounts = torch.rand(count, CLASSES, generator=torch.Generator().manual_seed(seed))
        label = (amounts > 0.6).float() if task == "multi_label" else amounts
        return {"mel": heard(label @ (SOUNDS + gain * SOUNDS.roll(1, 0)) + gain, seed, 0.05), "label": label}

    model, later = wrapped(), clips(200, 1.5, 2)
    scale, middle = (12, 0.5) if task == "multi_label" else (1, 0)
    weight = scale * (SOUNDS * LOUD).pinverse().T
    model.head.load_state_dict({"weight": weight, "bias": torch.full((CLASSES,), -scale * middle)})

    def error():
        outputs = model.cpu()(later["mel"])
        return ((outputs.sigmoid() if task == "multi_label" else outputs) - later["label"]).abs().mean()

    before = error()
    ca.adapt(model, [clips(60, 1.5, 1)], [clips(400, 0, 0)], name="phone", task=task)
    assert error() < before / 3


def test_streamed_clips_give_the_same_dial(model):
    class Stream(IterableDataset):
        def __iter__(self):
            return (dict(zip(clips, row, strict=True)) for row in zip(*clips.values(), strict=True))

    clips, streamed = recorded(24, RECORDERS["phone"], seed=1), copy.deepcopy(model)
    ca.adapt(model, [clips], name="phone")
    ca.adapt(streamed, DataLoader(Stream(), 5), name="phone")
    assert_close(streamed.cpu()(LATER["phone"]["mel"]), model.cpu()(LATER["phone"]["mel"]), atol=1e-2, rtol=0)


def test_stored_gates_adapt_without_training_data_and_one_onnx_file_serves_all(model, tmp_path):
    adapted(model, ["phone"]).save_gates(tmp_path)
    loaded = adapted(ca.load_gates(TopListener().eval(), tmp_path), ["tablet"])
    mel = joined(KNOWN, *LATER.values())["mel"][::20]
    expected = adapted(model, ["tablet"])(mel)
    assert_close(loaded(mel), expected, atol=1e-3, rtol=0)
    ca.export_onnx(loaded, mel, tmp_path / "model.onnx", input_names=["x"])
    omega = {f"omega_{name}": torch.tensor(value).numpy() for name, value in loaded.get_omega().items()}
    exported = InferenceSession(tmp_path / "model.onnx").run(None, {"x": mel.numpy()} | omega)[0]
    assert_close(torch.tensor(exported), expected, atol=1e-3, rtol=0)


def test_a_single_clip_changes_no_answer_on_the_known_recorder(model):
    ca.adapt(model, [recorded(1, RECORDERS["phone"])], name="phone")
    assert accuracy(model.cpu(), KNOWN) == 1


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [({"label": torch.full((6,), CLASSES)}, {}, "class 6"), ({}, {"target": "kind"}, "no target 'kind'")],
)
def test_labels_that_cannot_be_used_are_refused_and_add_no_dial(model, change, options, message):
    with pytest.raises(ca.InputError, match=message):
        ca.adapt(model, [recorded(6) | change], name="phone", **options)
    assert model.get_omega() == {"device": 0}


def test_recorders_from_before_and_after_a_refit_keep_their_own_clips(model):
    adapted(model, ["phone"])
    earlier_depths = model.congater_embedding.gate("phone", "recorder").depths
    ca.fit(model, [recorded(120)], augment={"device": recolour}, seed=0)
    adapted(model, ["tablet"])
    assert model.congater_embedding.gate("device", "depth").depths != earlier_depths
    assert accuracy(model, LATER["phone"]) > 0.95 and accuracy(model, LATER["tablet"]) > 0.95


def test_a_refit_without_copies_replaces_the_statistics_of_fewer_classes():
    model = wrapped()
    ca.fit(model, [recorded(120, classes=3)], augment={"device": recolour}, seed=0)
    ca.fit(model, [recorded(60, colour(seed, 1.5), seed=seed, device=seed) for seed in range(4)], objective="linear")
    assert accuracy(adapted(model, ["phone"]), LATER["phone"]) > 0.95


def test_labels_that_the_fit_never_met_are_named_as_not_adapted():
    model = wrapped()
    ca.fit(model, [recorded(120, classes=4)], augment={"device": lambda mel: mel + torch.randn_like(mel)}, seed=0)
    with pytest.warns(UserWarning, match="2 of these clips' labels"):
        ca.adapt(model, [recorded(CLASSES, RECORDERS["phone"])], name="phone")
