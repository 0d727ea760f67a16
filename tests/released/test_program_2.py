"""A program written against version 0.2.0, with every name and flag that it added. It is never edited to pass."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import congater_audio as ca
from congater_audio.data import folders, sources
from congater_audio.gates import GATES, Gate
from congater_audio.methods.base import METHODS, Method
from congater_audio.tasks import TASKS, Task
from congater_audio.wrapper.wrapping import add_gate
from tests.cli.program import RATE, refusal, succeed
from tests.released.recording import FIXTURES, interface
from tests.released.recording_2 import MEL, VERSION_2, bare_passt, write_corpus

EARLIER, RELEASED = (json.loads((FIXTURES / f"format-{n}" / "interface.json").read_text()) for n in (1, 2))
QUIETLY = {"seed": 0, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))


def batches(gain=0.0):
    numbers, noise = torch.arange(48), torch.randn(48, 1, 128, 26, generator=torch.Generator().manual_seed(0))
    device = numbers % 2
    colour = (gain + device[:, None, None, None]) * torch.linspace(-1, 1, 128)[:, None]
    return [{"mel": noise + colour, "label": numbers % 3, "device": device}]


def test_no_name_argument_or_flag_is_gone_or_newly_required():
    today = interface()
    for name, released in RELEASED.items():
        positional = released.get("positional", [])
        assert today[name].get("positional", [])[: len(positional)] == positional, name
        assert set(released["keywords"]) <= set(today[name]["keywords"]), name
        assert set(today[name].get("required", [])) <= set(released.get("required", [])), name


def test_this_program_uses_every_new_name_and_flag():
    words = set(re.findall(r"--[a-z-]+|\w+", Path(__file__).read_text(encoding="utf-8")))
    assert {name for name in RELEASED.keys() - EARLIER.keys() if name.isidentifier()} <= words
    for name, found in RELEASED.items():
        if " " in name:
            assert set(found["keywords"]) - set(EARLIER.get(name, {}).get("keywords", [])) <= words, name


def test_a_linear_dial_is_fitted_audited_pushed_and_merged(tmp_path):
    model = ca.wrap_transformer(bare_passt(), ["device"], head="head.1")
    assert ca.fit(model, batches(), objective="linear", open_channels=4, task=None, epochs=3, **QUIETLY) == []
    model.set_omega(device=1)
    logits = model(MEL)
    assert not torch.allclose(logits, bare_passt()(MEL), atol=1e-3)

    names = {"device": ["phone", "tablet"]}
    result = ca.audit(model, batches(), ["device"], probe="linear", names=names, target="label", **QUIETLY)
    assert isinstance(result, ca.AuditResult) and result.table["layer"].tolist() == [1, 2, 3]
    assert {"place", "domain", "leakage", "leakage_low", "leakage_high", "chance"} <= set(result.table)
    assert {"domain", "value", "clips", "score"} <= set(result.scores) and not result.ties["device"].is_clear
    assert len(result.advice) == 1 and isinstance(result.notes, list) and result.save(tmp_path / "a.html").is_file()
    result.show()

    def upload(*, folder_path, **_):
        shutil.copytree(folder_path, tmp_path / "hub", dirs_exist_ok=True)
        return mock.Mock(oid="abc")

    with mock.patch.object(huggingface_hub, "HfApi") as api:
        api.return_value.upload_folder.side_effect = upload
        pushed = {"sweep": None, "private": False, "token": None}
        assert ca.push_gates(model, "a/b", backbone="lab/passt", backbone_revision="1", **pushed) == "abc"
        assert model.push_gates("a/b") == "abc" and torch.equal(
            ca.load_gates(bare_passt(), tmp_path / "hub")(MEL), logits
        )
        assert ca.AudioClassifier(ca.PaSSTMel(), model, ["a", "b", "c"]).push_to_hub("a/b", **pushed) == "abc"
    assert (tmp_path / "hub" / "run.json").is_file()

    torch.testing.assert_close(ca.merge(model)(MEL), logits, atol=1e-4, rtol=0)
    assert model.state_dict().keys() == bare_passt().state_dict().keys()


def test_a_dial_on_frames_and_one_for_a_new_recorder():
    model = ca.wrap_transformer(bare_passt(), ["device"], blocks=[0])
    ca.fit(model, batches(), objective="linear", on_frames=True, **QUIETLY)
    table = ca.sweep(model, batches(), omegas=[1], probe="linear", on_frames=True, **QUIETLY).table
    assert {"kept", "leakage[device]", "deviation_leakage[device]"} <= set(table)
    ca.adapt(model, batches(gain=2), batches(), name="phone", frequency_axis=-2, forward=None, accelerator=None)
    assert model.get_omega() == {"device": 0, "phone": 0}
    with model.use_omega(phone=1):
        assert not torch.allclose(model(MEL), bare_passt()(MEL), atol=1e-3)


@mock.patch.dict(GATES)
@mock.patch.dict(TASKS)
@mock.patch.dict(METHODS)
def test_the_parts_that_contributing_adds(tmp_path):
    @GATES.register("fade")
    class Fade(Gate):
        def options(self):
            return {}

        def forward(self, x, omega):
            return x * (1 - omega)

    @TASKS.register("regression")
    class Regression(Task):
        metrics = {"mean_error": lambda outputs, targets: (outputs - targets).abs().mean()}  # noqa: RUF012

        def clip_losses(self, logits, targets):
            return (logits - targets).square().mean(1)

    @METHODS.register("fade")
    @dataclass(frozen=True, kw_only=True)
    class FadeMethod(Method):
        def fit(self, runner, task, clips, options):
            for domain in clips.domains:
                add_gate(runner.model, domain, Fade(), "embedding")
            return []

    model = ca.wrap_transformer(bare_passt(), ["device"], init_bias=50)
    assert ca.fit(model, batches(), objective="fade") == []
    for place in ("input", 0):
        add_gate(model, "loudness", Fade(), place)
    model.set_omega(device=0.25)
    model.save_gates(tmp_path)
    loaded = ca.load_gates(bare_passt(), tmp_path)
    with loaded.use_omega(device=0):
        plain = ca.embed(loaded, MEL)[1]
    torch.testing.assert_close(ca.embed(loaded, MEL)[1], 0.75 * plain)

    numbers = [batch | {"label": torch.eye(3)[batch["label"]] - 2, "loudness": batch["device"]} for batch in batches()]
    assert "mean_error" in ca.fit_task(model, numbers, task="regression", epochs=1, **QUIETLY)[0]
    assert "mean_error" in ca.sweep(model, numbers, task="regression", omegas=[1], probe=None, **QUIETLY).table
    assert ca.tune_omega(model, numbers, task="regression", omegas=[1]).metric == "mean_error"


def test_data_and_speech(corpus):
    table = corpus / "manifest.csv"
    read = ca.read_manifest(table, ["device", "take"], label=None, text="words", pattern="{take}.wav")
    assert len(read.table) == len(ca.check_manifest(read)) == len(folders.find_audio([corpus / "audio"])) == 48
    assert len(ca.read_manifest(pd.read_csv(table).assign(path=lambda rows: f"{corpus}/" + rows["path"]))) == 48
    source = sources.read_source(table, pattern=None)
    assert source.folder == corpus and source.cells["device"].tolist()[:2] == ["phone", "tablet"]
    waveforms = torch.randn(8, 800)
    assert not torch.equal(ca.Recolouring(RATE)(waveforms), waveforms)

    backbone = ca.load_backbone(str(corpus / "recogniser"), None, revision=None, ctc=True)
    assert (backbone.name, backbone.revision) == ("recogniser", None)
    model = ca.wrap_transformer(backbone.model, ["device"], blocks=[0])
    classifier = ca.AudioClassifier(backbone.frontend, model, None, alphabet=backbone.alphabet, on_frames=True)
    clip = corpus / "audio" / "0.wav"
    assert set(classifier.predict([clip])[0].text) <= set("AB' ") and classifier.task == "transcript"
    torch.testing.assert_close(classifier.frames([clip])[0].mean(0), classifier.embed([clip])[0])
    classifier.adapt([corpus / "phone"], name="phone", train=table)
    assert classifier.get_omega() == {"device": 0, "phone": 0}


def test_commands(corpus, tmp_path):
    table, run, cpu = corpus / "manifest.csv", tmp_path / "run", ["--processor", "cpu"]
    columns = ["--text", "words", "--pattern", "{take}.wav", *cpu]
    train = ["train", table, "--domain", "device", "--objective", "linear", "--overwrite", "--out", run]
    succeed(*train, "--backbone", corpus / "recogniser", "--layer", 1, *columns)
    succeed("sweep", run, table, "--step", 1, "--probe", "linear", "--probe-on-train", "--out", tmp_path, *columns)
    assert {"word_error_rate", "leakage[device]", "kept"} <= set(pd.read_csv(tmp_path / "sweep.csv"))
    assert "word error rate" in succeed("tune", run, table, "--step", 1, *columns).out
    embed = ["embed", run, table, "--omega", "device=1", "--path-column", "path", "--pattern", "{take}.wav", *cpu]
    succeed(*embed, "--frames", "--out", tmp_path / "e.npz")
    assert {"embeddings", "path", "frames", "lengths"} <= set(np.load(tmp_path / "e.npz"))
    succeed(*embed, "--out", tmp_path / "e.parquet")
    assert {"embeddings", "path", "device"} <= set(pd.read_parquet(tmp_path / "e.parquet"))
    audit = ["audit", table, "--domain", "device", "--probe", "linear", "--out", tmp_path / "audit.html", "--json"]
    rows = json.loads(succeed(*audit, "--run", run, "--omega", "device=1", "--split", "train", *columns).out)
    assert {"layer", "domain", "leakage", "chance"} <= rows[0].keys() and (tmp_path / "audit.html").is_file()
    more = "--label label --group patient --path-column path --split-column split --workers 0"
    for labels in ("--single-label", "--multi-label"):
        assert len(json.loads(succeed(*audit, "--backbone", corpus / "model", labels, *more.split()).out)) == 3
    for command in (train, audit):
        assert "has revisions" in refusal(*command, "--backbone", corpus / "model", "--revision", "main")

    succeed(*train, "--backbone", corpus / "model", "--one-recorder")
    succeed("adapt", run, corpus / "phone", "--name", "phone", "--train", table, "--overwrite", *cpu)
    succeed("predict", run, table, "--path-column", "path", "--omega", "phone=1", "--out", tmp_path / "p.csv", *cpu)
    assert list(pd.read_csv(tmp_path / "p.csv")) == ["path", "label", "score[dog]", "score[rain]", "score[bell]"]
    succeed("export", run, tmp_path / "model.onnx", "--merge", "--omega", "device=1")
    assert [given.name for given in onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()] == ["waveforms"]
    assert "--processor" in succeed("demo", "--help").out


@pytest.mark.parametrize("name", ["two-domains-run", "blind-run"])
def test_a_stored_run_is_adapted_and_tuned_without_its_training_data(name, corpus, tmp_path):
    run = shutil.copytree(VERSION_2 / name, tmp_path / "run")
    assert "phone=" in succeed("tune", run, corpus / "phone", "--step", 0.5).out
    succeed("adapt", run, corpus / "phone", "--name", "other")
    assert list(ca.AudioClassifier.from_pretrained(run).get_omega())[-2:] == ["phone", "other"]
