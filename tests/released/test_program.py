"""A program written against version 0.1.0, with every public name and every flag. It is never edited to pass."""

import json
import re
from pathlib import Path

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import congater_audio as ca
from congater_audio.data import audio, checks, dataset, manifest, synthetic, tau
from tests.backbones.tiny_models import save_classifier
from tests.cli.program import succeed, write_clips
from tests.released.recording import FIXTURES, interface

RELEASED = json.loads((FIXTURES / "format-1" / "interface.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    table = write_clips(folder)
    table.to_csv(folder / "manifest.csv", index=False)
    table.rename(columns={"path": "file", "split": "part", "label": "sound"}).to_csv(folder / "own.csv", index=False)
    save_classifier(folder / "model", "wav2vec2")
    return folder


def small_passt():
    torch.manual_seed(0)
    return ca.PaSST(3, width=8, depth=2, heads=2).eval()


def test_no_name_argument_or_flag_is_gone_or_newly_required():
    today = interface()
    for name, released in RELEASED.items():
        positional = released.get("positional", [])
        assert today[name].get("positional", [])[: len(positional)] == positional, name
        assert set(released["keywords"]) <= set(today[name]["keywords"]), name
        assert set(today[name].get("required", [])) <= set(released.get("required", [])), name


def test_this_program_uses_every_name_and_flag():
    words = set(re.findall(r"--[a-z-]+|\w+", Path(__file__).read_text(encoding="utf-8")))
    assert {name for name in RELEASED if name.isidentifier()} <= words
    assert {flag for name, found in RELEASED.items() if " " in name for flag in found["keywords"]} <= words


def test_layers():
    assert ca.TSigmoid()(torch.zeros(1), 1.0) == 0.5
    layer = ca.ConGaterLayer(4, ["device"], rank=2, init_bias=0, normalize=True)
    assert torch.equal(layer(torch.ones(2, 3, 4), {"device": 1.0}), torch.full((2, 3, 4), 0.5))
    assert sorted(layer.state_dict()) == [f"gates.for_device.{name}" for name in ("bias", "down", "weight")]
    head = ca.GRLHead(4, 2, heads=2, strength=0.5, hidden=3)
    assert head(torch.ones(5, 4)).shape == (2, 5, 2) and head.strength == 0.5
    assert head.loss(torch.ones(2, 4), torch.tensor([1, -1])) > 0


def test_wrapping_the_dial_storage_and_export(tmp_path):
    mel = ca.PaSSTMel(15_500)(torch.randn(2, 8000))
    options = {"blocks": [-1], "head": "head", "rank": 2, "init_bias": 0, "normalize": True, "reads": "output"}
    model = ca.wrap_transformer(small_passt(), ["device", "place"], dim=8, **options)
    assert "blocks.1.congater.gates.for_place.bias" in model.state_dict()
    assert isinstance(model.blocks[1].congater, ca.ConGaterLayer)
    assert len(ca.gate_parameters(model)) == 2 * len(model.gate_parameters("device")) == 6
    for weight in ca.gate_parameters(model):
        torch.nn.init.normal_(weight)
    ca.set_omega(model, {"device": 1}, place=0.5)
    with ca.use_omega(model, device=0, place=torch.zeros(2)):
        assert torch.equal(model(mel), small_passt()(mel))
    logits, embedding = ca.embed(model, mel)
    assert torch.equal(model.head(embedding), logits) and not torch.equal(logits, small_passt()(mel))
    ca.save_gates(model, tmp_path, head=True)
    loaded = ca.load_gates(small_passt(), tmp_path, revision=None, check_backbone=True)
    assert ca.get_omega(loaded) == model.get_omega() == {"device": 1, "place": 0.5}
    assert torch.equal(loaded(mel), logits)
    signature = ca.export_onnx(model, mel, tmp_path / "m.onnx", metadata={"by": "us"}, input_names=["x"])
    feed = {signature.omega_inputs[name]: torch.tensor(value).numpy() for name, value in model.get_omega().items()}
    (served,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["logits"], {"x": mel.numpy(), **feed})
    torch.testing.assert_close(torch.from_numpy(served), logits, atol=1e-4, rtol=0)
    assert ca.unwrap(model).state_dict().keys() == small_passt().state_dict().keys()


def test_data(corpus, tmp_path):
    columns = {"label": "sound", "group": "patient", "path_column": "file", "split_column": "part"}
    read = ca.read_manifest(corpus / "own.csv", ["device"], multi_label=False, seed=1, **columns)
    assert isinstance(read, ca.Manifest) and len(read.select("test", {"device": "phone"}).table) == 6
    assert read.counts()["clips"].sum() == 96 and ca.check_manifest(read, for_training=True).max() == 0.15
    read.save(tmp_path / "saved.csv")
    assert len(ca.read_manifest(tmp_path / "saved.csv")) == 48
    clip = corpus / "audio" / "0.wav"
    assert [len(window) for window in audio.iter_windows(clip, 16_000, 1000)] == [1000, 600]
    assert len(ca.read_audio(clip, 8000)) == len(audio.as_waveform(torch.zeros(2, 1600), 16_000, 8000)) == 800
    assert (manifest.read_manifest, checks.check_manifest) == (ca.read_manifest, ca.check_manifest)
    assert (dataset.Vocabulary, dataset.clip_loader, tau.read_tau) == (ca.Vocabulary, ca.clip_loader, ca.read_tau)
    assert synthetic.write_demo_corpus(tmp_path / "demo", clips=20).is_file()
    with pytest.raises(ca.InputError):
        ca.read_tau(tmp_path)
    assert all(issubclass(error, ca.CongaterError) for error in (ca.InputError, ca.TrainingError, ca.MissingExtraError))
    assert issubclass(ca.SweepWarning, UserWarning)


def test_augmentations(corpus):
    waveforms, mel = torch.randn(8, 800), torch.randn(8, 1, 16, 10)
    for augment, clean in [
        (ca.RandomEqualizer(16_000, decibels=6, knots=5, p=1), waveforms),
        (ca.ImpulseResponses(corpus / "audio", 16_000, p=1), waveforms),
        (ca.SpectrogramEqualizer(0.5, frequency_axis=-2, knots=5, p=1), mel),
        (ca.FreqMixStyle(p=1, alpha=0.4, time_axis=-1), mel),
    ]:
        assert augment(clean).shape == clean.shape and not torch.equal(augment(clean), clean)


def test_training_sweeping_tuning_and_serving(corpus, tmp_path):
    read = ca.read_manifest(corpus / "manifest.csv", ["device", "place"], group="patient")
    vocabulary = ca.Vocabulary.of(read, labels=None)
    train, test = (
        ca.clip_loader(read.select(split), vocabulary, 32_000, seconds=0.2, batch_size=12, shuffle=True, cache=True)
        for split in ("train", "test")
    )
    backbone = ca.load_backbone("passt-mini", vocabulary.labels, multi_label=False)
    assert isinstance(backbone, ca.Backbone) and not (backbone.pretrained or backbone.head_is_trained)
    assert ca.load_passt(None, 3, size="mini", patchout_freq=1, patchout_time=0).num_classes == 3
    model = ca.wrap_transformer(small_passt(), ["device", "place"])
    classifier = ca.AudioClassifier(
        backbone.frontend, model, backbone.labels, multi_label=False, window_seconds=0.2, metadata={"by": "us"}
    )
    shared = {"target": "label", "multi_label": False, "metric": "balanced_accuracy", "seed": 0}
    shared |= {"mixed_precision": "no", "accelerator": ca.make_accelerator(cpu=not torch.cuda.is_available())}
    shared |= {"forward": lambda model, batch: ca.embed(model, batch["waveforms"], batch["lengths"])}
    training = shared | {"epochs": 1, "lr": 1e-3, "transform": dict, "compile": False, "progress": False}

    (epoch,) = ca.fit_task(classifier, train, class_weights="balanced", checkpoint=tmp_path / "task", **training)
    assert {"epoch", "loss", "balanced_accuracy"} <= epoch.keys()
    robust = {"augment": {"device": ca.RandomEqualizer(32_000)}, "conditional": ["device"], "open_channels": 4}
    for method in (
        {"mode": "frozen", "objective": "robust", "backbone_lr": 1e-5, "checkpoint": tmp_path / "gates", **robust},
        {"objective": "paper", "augment": None, "conditional": (), "open_channels": None},
        {"mode": "joint", "backbone_lr": 1e-4, "loss": F.cross_entropy},
    ):
        (epoch,) = ca.fit(classifier, train, domains=["device"], strength=0.5, **method, **training)
        assert {"epoch", "loss", "balanced_accuracy", "adversary[device]", "chance[device]"} <= epoch.keys()

    swept = {"domains": ["device", "place"], "omegas": [1], "names": vocabulary.domains, "progress": False}
    result = ca.sweep(classifier, test, train, grid=True, probe="paper", per_class=True, **swept, **shared)
    assert isinstance(result, ca.SweepResult) and len(result.table) == 4 and len(result.line("device")) == 2
    columns = {"omega[place]", "balanced_accuracy_low", "balanced_accuracy[device=phone]", "recall[0]", "fidelity"}
    assert columns | {"leakage[device]", "chance[device]", "balanced_accuracy[device seen]"} <= set(result.table)
    assert isinstance(result.removed("device"), float) and isinstance(result.notes + result.warnings, list)
    result.show()
    assert {"sweep.csv", "sweep.png", "grid.png"} <= {path.name for path in result.save(tmp_path)}
    within = ca.sweep(classifier, test, domains=["device"], omegas=[0], probe_within=True, progress=False)
    assert {"leakage_linear[device]", "leakage_two_layer[device]"} <= set(within.table)

    tuning = ca.tune_omega(classifier, test, domains=["device"], omegas=[0.5, 1], apply=True, **shared)
    assert isinstance(tuning, ca.Tuning) and tuning.omega in (tuning.current, tuning.best)
    assert tuning.interval[0] <= tuning.gain <= tuning.interval[1] and tuning.score_before * tuning.score_after >= 0
    assert tuning.changed == (classifier.get_omega() != {"device": 0, "place": 0})

    classifier.set_omega(device=0.5)
    classifier.cpu().save_pretrained(tmp_path / "run")
    loaded = ca.AudioClassifier.from_pretrained(tmp_path / "run", revision=None)
    (prediction,) = loaded.predict([corpus / "audio" / "0.wav"])
    assert isinstance(prediction, ca.Prediction) and prediction.label in prediction.scores and prediction.tags == []
    assert prediction == classifier.predict(corpus / "audio" / "0.wav")[0]


def test_commands(corpus, tmp_path):
    run, table, clip = tmp_path / "run", corpus / "own.csv", corpus / "audio" / "0.wav"
    columns = ["--label", "sound", "--group", "patient", "--path-column", "file", "--split-column", "part"]
    assert succeed("--version").out.strip() == ca.__version__
    train = ["train", table, "--domain", "device", "--backbone", corpus / "model", "--out", run, "--epochs", 1]
    train += [*columns, "--overwrite"]
    succeed(*train, "--no-labels")
    assert ca.AudioClassifier.from_pretrained(run).task == "embedding"
    succeed(*train, "--multi-label", "--mode", "joint")
    assert ca.AudioClassifier.from_pretrained(run).task == "multi_label"
    more = "--domain place --single-label --seed 3 --task-epochs 1 --batch-size 8 --lr 0.001 --seconds 0.1 --rank 4"
    more += " --objective robust --last-blocks 1 --open-channels 6 --augment eq --augment mixstyle --class-weights"
    more += " --augment-domain place --conditional device --mixed-precision no --workers 0"
    succeed(*train, *more.split(), "--impulse-responses", corpus / "audio")

    more = "--split valid --domain device --domain place --step 1 --grid --probe paper --probe-within --balanced"
    succeed("sweep", run, table, *more.split(), "--per-class", "--workers", 0, "--out", tmp_path / "swept", *columns)
    assert (tmp_path / "swept" / "sweep.csv").read_text().count("\n") == 5
    more = "--where device=phone --split test --domain device --step 0.5 --store"
    assert "Tuned on 6 test clips" in succeed("tune", run, table, *more.split(), *columns).out
    (row,) = json.loads(succeed("predict", run, clip, "--omega", "device=0.9", "--json").out)
    assert row["path"] == str(clip) and row["label"] == max(row["scores"], key=row["scores"].get)
    succeed("export", run, tmp_path / "model.onnx")
    inputs = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()
    assert [given.name for given in inputs] == ["waveforms", "omega_device", "omega_place"]
    assert "--overwrite" in succeed("demo", "--help").out  # tests/cli/test_demo.py runs it
