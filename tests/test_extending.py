"""A gate, a task and a method from outside the package, each with one registration. CONTRIBUTING.md shows the same."""

import copy
import pickle
from dataclasses import dataclass

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import congater_audio as ca
from congater_audio.gates import GATES, Gate
from congater_audio.methods.base import METHODS, Method
from congater_audio.tasks import TASKS, Task
from congater_audio.wrapper.wrapping import add_gate
from tests.evaluation.toys import WIDTH, Toy, clips, loader
from tests.gating.zoo import FAMILIES, bare, inputs_of, main_tensor

FRAMES = clips(4)["frames"]


@GATES.register("fade")
class Fade(Gate):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("faded", torch.ones(channels))

    def options(self):
        return {"channels": len(self.faded)}

    def forward(self, x, omega):
        return x * (1 - omega * self.faded)


@TASKS.register("vector")
class Vector(Task):
    metrics = {"mean_error": lambda outputs, targets: (outputs - targets).abs().mean()}  # noqa: RUF012

    def clip_losses(self, logits, targets):
        return (logits - targets).square().mean(1)


@METHODS.register("fade")
@dataclass(frozen=True, kw_only=True)
class FadeMethod(Method):
    channels: int = 2

    def fit(self, runner, task, clips, options):
        sample = clips.sample(runner, ["embedding"])
        for domain in clips.domains:
            (embeddings,), codes = sample.embeddings, sample.columns[domain]
            gap = (embeddings[codes == 0].mean(0) - embeddings[codes == 1].mean(0)).abs()
            gate = Fade(runner.width)
            gate.faded[gap.argsort()[: -self.channels]] = 0
            self.install(runner, domain, [("embedding", gate)])
        return []


def plain(classes=3):
    torch.manual_seed(0)
    return Toy(classes).eval()


def faded(place, classes=3):
    model, gate = ca.wrap_transformer(plain(classes), ["place"]), Fade(WIDTH)
    gate.faded[WIDTH // 2 :] = 0
    add_gate(model, "device", gate, place)
    return model


@pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")
@pytest.mark.parametrize("place", ["input", -1, "embedding"])
def test_a_new_gate_goes_through_omega_storage_sweep_and_onnx(place, tmp_path):
    model = faded(place)
    assert model.get_omega() == {"place": 0, "device": 0} and torch.equal(model(FRAMES), plain()(FRAMES))
    with model.use_omega(device=torch.tensor([0, 1, 0, 0.5])):
        mixed = model(FRAMES)
    model.set_omega(device=0.5)
    assert_close(mixed[[0, 3]], torch.stack([plain()(FRAMES)[0], model(FRAMES)[3]]))
    assert not torch.allclose(model(FRAMES), plain()(FRAMES), atol=1e-3)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(FRAMES), model(FRAMES))

    model.save_gates(tmp_path)
    for twin in (ca.load_gates(plain(), tmp_path), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(FRAMES), model(FRAMES))
        twin.set_omega(device=0)
        assert torch.equal(twin(FRAMES), plain()(FRAMES))

    ca.export_onnx(model, FRAMES, tmp_path / "model.onnx")
    feed = {
        "frames": FRAMES.numpy(),
        "omega_place": torch.tensor(0.0).numpy(),
        "omega_device": torch.tensor(0.5).numpy(),
    }
    (served,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    assert_close(torch.from_numpy(served), model(FRAMES), atol=1e-4, rtol=0)

    result = ca.sweep(model, loader(clips()), domains=["device"], omegas=[1], progress=False)
    assert result.removed("device") > 0.1
    assert ca.unwrap(model).state_dict().keys() == plain().state_dict().keys()
    assert torch.equal(model(FRAMES), plain()(FRAMES))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gate_at_the_embedding_acts_on_what_embed_gives(name):
    model = ca.wrap_transformer(bare(name), ["device"])
    before = ca.embed(model, **inputs_of(name))
    add_gate(model, "loudness", Fade(before[1].shape[1]), "embedding")
    with model.use_omega(loudness=0.25):
        output, embedding = ca.embed(model, **inputs_of(name))
    assert_close(embedding, 0.75 * before[1])
    assert not torch.equal(main_tensor(output), main_tensor(before[0]))


@pytest.mark.parametrize("new_head", [lambda old: nn.Linear(WIDTH, 5), lambda old: nn.Sequential(copy.deepcopy(old))])
def test_a_gate_at_the_embedding_acts_once_after_the_head_is_replaced(new_head):
    model = faded("embedding")
    model.set_omega(device=0.5)
    _, expected = ca.embed(model, FRAMES)
    model.head = new_head(model.head)
    logits, embedding = ca.embed(model, FRAMES)
    linear = next(module for module in model.head.modules() if isinstance(module, nn.Linear))
    assert torch.equal(embedding, expected)
    assert_close(logits, expected @ linear.weight.T + linear.bias)


def test_gates_of_a_kind_that_is_not_registered_are_refused(tmp_path, monkeypatch):
    faded("embedding").save_gates(tmp_path)
    monkeypatch.delitem(GATES, "fade")
    with pytest.raises(ca.InputError, match="Unknown kind of gate 'fade'"):
        ca.load_gates(plain(), tmp_path)


def test_a_new_task_is_trained_swept_and_tuned():
    columns = clips()
    batches = loader(columns | {"label": 3.0 * torch.eye(3)[columns["label"]] - 2})
    model, options = ca.wrap_transformer(plain(), ["device"]), {"task": "vector", "seed": 0}
    history = ca.fit_task(model, batches, epochs=20, lr=1e-2, progress=False, **options)
    assert history[-1]["mean_error"] < history[0]["mean_error"] / 2
    assert "mean_error" in ca.fit(model, batches, epochs=1, progress=False, **options)[0]
    table = ca.sweep(model, batches, omegas=[1], probe=None, progress=False, **options).table
    assert table["mean_error"][0] == pytest.approx(history[-1]["mean_error"], abs=0.05)
    assert ca.tune_omega(model, batches, omegas=[1], **options).metric == "mean_error"


def test_a_new_method_takes_its_settings_from_fit():
    model = ca.wrap_transformer(plain(), ["device"])
    ca.fit(model, loader(clips()), objective="fade", channels=2)
    assert model.congater_embedding.gate("device", "fade").faded.nonzero()[:, 0].tolist() == [3, 4]


@pytest.mark.parametrize("setting", [{"epochs": 2}, {"lr": 0.1}, {"backbone_lr": 0.1}], ids=str)
def test_another_methods_setting_gets_a_warning(setting):
    with pytest.warns(UserWarning, match=f"fade objective fits its gates without {min(setting)}"):
        ca.fit(ca.wrap_transformer(plain(), ["device"]), loader(clips()), objective="fade", **setting)


@pytest.mark.parametrize("classes", [3, 0])
def test_a_model_without_gates_is_measured_as_a_gated_one_is_at_zero(classes):
    ungated = ca.sweep(plain(classes), loader(clips()), domains=["device"], progress=False).table
    gated = ca.sweep(ca.wrap_transformer(plain(classes), ["device"]), loader(clips()), omegas=[0], progress=False).table
    assert ungated["leakage[device]"][0] > 0.9
    assert_close(ungated.to_dict(), gated.to_dict())
