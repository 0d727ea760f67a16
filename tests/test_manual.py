"""The manual's examples run as they are printed, on tiny stand-ins for the models and on few clips."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from contextlib import chdir
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
import transformers
import typer

import congater_audio
from congater_audio import AudioClassifier, get_omega, read_manifest, write_demo_corpus
from congater_audio.cli.app import app
from congater_audio.measures.probes import PROBES
from tests.backbones.tiny_models import save_pretrained_model, tiny_config, tiny_extractor
from tests.cli.program import succeed
from tests.haste import rough_reports

pytestmark = pytest.mark.filterwarnings(
    "ignore::congater_audio.SweepWarning", "ignore:from_pretrained will restore", "error:.*never trained"
)

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOCS = ROOT / "docs"
GUIDES = ["data", "training", "measuring", "new-recorder", "embeddings", "speech", "wrapping", "deployment"]
FEW_CLIPS = 120


def blocks_of(page):
    """List a page's examples as pairs of language and code."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def follow(page):
    """Run a page's Python and commands in order. Return its variables, and what each command printed."""
    variables = {}
    printed = defaultdict(str)
    with (
        rough_reports(),
        mock.patch.dict(PROBES, all={"linear": PROBES["all"]["linear"]}),
        mock.patch.object(congater_audio, "write_demo_corpus", partial(write_demo_corpus, clips=FEW_CLIPS)),
        mock.patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
    ):
        for language, code in blocks_of(page):
            if language == "python":
                exec(compile(code, page.name, "exec"), variables)
            elif language == "sh":
                for line in code.splitlines():
                    program, command, *words = shlex.split(line, comments=True)
                    if program == "congater-audio" and command != "demo":  # the demo has a test of its own
                        printed[command] += succeed(command, *words).out
    return SimpleNamespace(**variables), printed


def save_recogniser(folder):
    symbols = ["<pad>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    model = transformers.Wav2Vec2ForCTC(tiny_config("wav2vec2", vocab_size=len(symbols), num_hidden_layers=7))
    model.save_pretrained(folder)
    vocabulary = Path(folder, "vocab.json")
    vocabulary.write_text(json.dumps({symbol: number for number, symbol in enumerate(symbols)}))
    transformers.Wav2Vec2CTCTokenizer(vocabulary).save_pretrained(folder)
    tiny_extractor("wav2vec2").save_pretrained(folder)


def write_files_of_guides():
    """Write the files that the README and the guides take for the reader's own."""
    clips = pd.read_csv("recordings/manifest.csv")
    clips["path"] = "recordings/" + clips["path"]
    clips[["path", "label", "device"]].to_csv("clips.csv", index=False)

    speech = clips.assign(speaker=clips["device"], emotion=clips["label"], text=clips["label"])
    speech = speech.groupby("split").head(20)
    speech[["path", "speaker", "emotion", "text", "split"]].to_csv("speech.csv", index=False)

    phone_clips = clips[clips["device"] == "radio"]
    for clip in phone_clips.itertuples():
        folder = Path("new-phone", clip.label)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip.path, folder)
    shutil.copy(phone_clips["path"].iloc[0], "clip.wav")


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The tutorial's folder and variables. A local folder of the same name stands in for a model on the hub."""
    folder = tmp_path_factory.mktemp("tutorial")
    with chdir(folder):
        save_pretrained_model("openai/whisper-tiny", "whisper")
        variables, _ = follow(DOCS / "tutorial.md")
        write_files_of_guides()
    return SimpleNamespace(folder=folder, variables=variables)


@pytest.fixture
def after_tutorial(tutorial, tmp_path, monkeypatch):
    """Work in a copy of the folder that the tutorial left."""
    monkeypatch.chdir(shutil.copytree(tutorial.folder, tmp_path / "reader"))


def test_the_tutorials_pipeline_and_onnx_file_give_the_gated_answer(tutorial):
    page = tutorial.variables
    with torch.no_grad():
        gated = page.model(**page.features).logits[0]
        with page.model.use_omega(device=0):
            ungated = page.model(**page.features).logits[0]
    assert not torch.allclose(gated, ungated, atol=1e-3)
    assert page.answer["score"] == pytest.approx(gated.softmax(0).max().item(), abs=1e-4)
    assert page.logits[0] == pytest.approx(gated.numpy(), abs=1e-3)
    assert (tutorial.folder / "sweep/sweep.html").is_file()


@pytest.mark.usefixtures("after_tutorial")
class TestGuides:
    def test_readme(self):
        shutil.rmtree("run")
        page, _ = follow(README)
        assert get_omega(page.model) == {"device": 1}
        assert len(pd.read_csv("run/sweep-test/sweep.csv")) == 11

    def test_data(self):
        page, _ = follow(DOCS / "data.md")
        assert len(page.manifest) == len(list(Path("recordings/audio").iterdir()))
        assert page.batch["waveforms"].shape == (8, 8000)
        assert "device" in Path("audit.html").read_text("utf-8")

        (segments,) = [code for language, code in blocks_of(DOCS / "data.md") if language == "csv"]
        Path("segments.csv").write_text(segments)
        last = read_manifest("segments.csv", ["speaker"], seed=None).recordings()[-1]
        assert (last.start, last.end, last.channel) == (4.2, 9.75, 1)

    def test_training(self):
        page, _ = follow(DOCS / "training.md")
        assert AudioClassifier.from_pretrained("whisper-run").get_omega() == {"device": 1}
        assert AudioClassifier.from_pretrained("speaker-run").task == "embedding"
        assert any(weight.grad.any() for weight in page.model.gate_parameters("device"))

    def test_measuring(self):
        _, printed = follow(DOCS / "measuring.md")
        assert "leakage" in printed["audit"].lower()
        assert re.search(r"\b5 (valid )?clips", printed["tune"])  # only the headset's
        assert list(pd.read_csv("run/sweep-valid/sweep.csv")["omega[device]"]) == [0, 0.5, 1]

    def test_new_recorder(self):
        _, printed = follow(DOCS / "new-recorder.md")
        assert AudioClassifier.from_pretrained("run").get_omega() == {"device": 1, "phone": 1}
        assert "phone" in printed["predict"]
        dials = json.loads(Path("one-run/gates.json").read_text("utf-8"))["dials"]
        assert dials["device"]["role"] == "compensating"

    def test_embeddings(self):
        page, _ = follow(DOCS / "embeddings.md")

        def gap_between_devices(embeddings):
            return pd.DataFrame(embeddings).groupby(page.table["device"]).mean().var().sum()

        assert gap_between_devices(page.erased) < gap_between_devices(page.X) / 2
        assert np.isfinite(page.search.best_score_)
        assert "LEACE" in set(pd.read_csv("comparison/compare.csv")["method"])

    def test_speech(self):
        save_recogniser("facebook/wav2vec2-base-960h")
        follow(DOCS / "speech.md")
        assert "deviation_leakage[speaker]" in pd.read_csv("speech-run/sweep-test/sweep.csv")
        with np.load("frames.npz") as archive:
            assert archive["lengths"].sum() == len(archive["frames"])

    def test_wrapping(self):
        page, _ = follow(DOCS / "wrapping.md")
        bare_logits = page.model(page.features).logits
        assert torch.allclose(page.output.logits[0], bare_logits[0], atol=1e-5)
        assert not torch.allclose(page.output.logits[1], bare_logits[1], atol=1e-3)
        assert Path("gates/gates.json").is_file()

    def test_deployment(self):
        with mock.patch.object(huggingface_hub, "HfApi", autospec=True) as hub:
            hub.return_value.create_repo.side_effect = lambda name, **_: SimpleNamespace(repo_id=name)
            page, _ = follow(DOCS / "deployment.md")
        assert [call.kwargs["private"] for call in hub.return_value.create_repo.call_args_list] == [True, True]
        assert page.prediction.label in set(pd.read_csv("labels.csv")["label"])
        inputs = onnxruntime.InferenceSession("run.onnx").get_inputs()
        assert [one.name for one in inputs] == ["waveforms", "omega_device"]


def test_every_flag_in_the_prose_exists():
    flags = {"--help", "--nproc-per-node"}  # the second is torchrun's
    for command in typer.main.get_command(app).commands.values():
        for option in command.params:
            flags.update(option.opts, option.secondary_opts)
    for name in ["index", "limits", *GUIDES]:
        text = (DOCS / f"{name}.md").read_text("utf-8")
        assert set(re.findall(r"--[a-z][a-z-]+", text)) <= flags, name


def test_the_readmes_python_passes_mypy():
    code = "".join(code for language, code in blocks_of(README) if language == "python")
    checked = subprocess.run([sys.executable, "-m", "mypy", "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_links_lead_somewhere():
    for page in (README, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *DOCS.glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
