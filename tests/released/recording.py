"""Recording what a release stores, with the outputs that it gives.

Run this once at each release, with the name of a new folder: python -m tests.released.recording version-0.4
"""

import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.torch
import soundfile
import torch
import transformers

import congater_audio as ca
from tests.backbones.tiny_models import save_classifier, tiny_config, tiny_extractor
from tests.cli.program import RATE, succeed, write_clips

FIXTURES = Path(__file__).parents[1] / "fixtures"
_TIME = torch.arange(8000.0)
WAVEFORMS = torch.stack([torch.sin(_TIME**2 / 9000) / 2, torch.sin(_TIME / 7) * torch.cos(_TIME / 300) / 3])


def bare_passt():
    """The model that all stored gates and state dicts are for, unless their folder holds another."""
    model = ca.PaSST(3, width=8, depth=2, heads=2).eval()
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "format-1" / "passt-run" / "model.safetensors"))
    return model


def stored_outputs(path):
    """Open a run, gates, a state dict or a pickled eraser, and give its outputs at several settings of the dials."""
    if path.suffix == ".pickle":
        return eraser_outputs(pickle.loads(path.read_bytes()))
    if path.suffix == ".pt":
        model = ca.wrap_transformer(bare_passt(), ["device", "place"])
        model.load_state_dict(torch.load(path, weights_only=True))
        return model_outputs(model)
    if (path / "run.json").exists():
        return run_outputs(ca.AudioClassifier.from_pretrained(path))
    return model_outputs(ca.load_gates(bare_passt(), path))


def dial_settings(domains):
    off = dict.fromkeys(domains, 0)
    alone = {f"{domain} alone": off | {domain: 0.45} for domain in domains}
    return {"stored": {}, "off": off, **alone, "full": dict.fromkeys(domains, 1)}


@torch.no_grad()
def run_outputs(classifier):
    clips = [WAVEFORMS[0, :2500], WAVEFORMS[1, :1900]]
    outputs = {}
    for name, omega in dial_settings(classifier.get_omega()).items():
        with classifier.use_omega(omega):
            predictions = classifier.predict(clips, sample_rate=RATE)
            outputs[name] = {
                "output": classifier(WAVEFORMS[:, :2500]).tolist(),
                "embed": classifier.embed(clips, sample_rate=RATE).tolist(),
            }
            if classifier.task == "regression":
                outputs[name]["values"] = [prediction.value for prediction in predictions]
                continue
            texts = [prediction.text or prediction.label for prediction in predictions]
            outputs[name]["letters"] = [list(map(ord, text)) for text in texts]  # numbers, for assert_close
            outputs[name]["scores"] = [list(prediction.scores.values()) for prediction in predictions]
            if classifier.on_frames:
                outputs[name]["frames"] = classifier.frames(clips[1], sample_rate=RATE)[0].tolist()
    return outputs


@torch.no_grad()
def model_outputs(model):
    spectrograms = ca.PaSSTMel()(WAVEFORMS)
    outputs = {}
    for name, omega in dial_settings(ca.get_omega(model)).items():
        with ca.use_omega(model, omega):
            logits, embeddings = ca.embed(model, spectrograms)
        outputs[name] = [logits.tolist(), embeddings.tolist()]
    return outputs


def eraser_outputs(eraser):
    embeddings = np.sin(np.arange(12.0) ** 2).reshape(2, 6)
    outputs = {}
    for name, omega in dial_settings(eraser.open_channels_).items():
        if omega:
            eraser.set_params(omega=omega)
        outputs[name] = eraser.transform(embeddings).tolist()
    return outputs


def write_corpus(folder):
    """Write clips with transcripts, the same through a muffled recorder, a classifier and a speech recogniser."""
    table = write_clips(folder)
    table.assign(words=["ab a", "b", "a ba"] * 16).to_csv(folder / "manifest.csv", index=False)
    (folder / "phone").mkdir()
    for path in (folder / "audio").iterdir():
        muffled = np.convolve(soundfile.read(path)[0], [0.3, 0.4, 0.3])
        soundfile.write(folder / "phone" / path.name, muffled, RATE)
    save_classifier(folder / "model", "wav2vec2", classifier_proj_size=16)
    symbols = ["<pad>", "|", "A", "B", "'"]
    (folder / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(symbols)}))
    recogniser = transformers.Wav2Vec2ForCTC(tiny_config("wav2vec2", vocab_size=len(symbols)))
    for part in (recogniser, transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json"), tiny_extractor("wav2vec2")):
        part.save_pretrained(folder / "recogniser")
    return folder


def record_runs(corpus, fixtures):
    """One run makes its own split and is adapted with labels. Another predicts a number and has a domain in bins.

    The third gets a new head on an encoder's depths.
    """
    table = pd.read_csv(write_corpus(corpus) / "manifest.csv")
    table.drop(columns="split").to_csv(corpus / "unsplit.csv", index=False)
    muffled = table.assign(path=table["path"].str.replace("audio/", "phone/"))
    muffled[["path", "label"]].to_csv(corpus / "phone.csv", index=False)
    table.assign(pitch=table.index % 3 + 0.5, age=[23, 37, 41, 68] * 12).to_csv(corpus / "numbers.csv", index=False)

    adapted = corpus / "labelled-adaptation-run"
    regression = corpus / "regression-run"
    backbone = ["--backbone", corpus / "model"]
    succeed("train", corpus / "unsplit.csv", *backbone, "--domain", "device", "--group", "patient", "--out", adapted)
    succeed("adapt", adapted, corpus / "phone.csv", "--name", "phone")
    numbers = ["--label", "pitch", "--regression", "--domain", "age", "--bins", "age=3"]
    succeed("train", corpus / "numbers.csv", *backbone, *numbers, "--out", regression)
    transformers.Wav2Vec2Model(tiny_config("wav2vec2")).save_pretrained(corpus / "encoder")
    tiny_extractor("wav2vec2").save_pretrained(corpus / "encoder")
    depths = corpus / "depth-head-run"
    succeed("train", corpus / "manifest.csv", "--backbone", corpus / "encoder", "--domain", "device", "--out", depths)
    for run in (adapted, regression, depths):
        shutil.copytree(run, fixtures / run.name, ignore=shutil.ignore_patterns(".*"))


def record_state_dict(fixtures):
    torch.manual_seed(0)
    numbers = torch.arange(48)
    batch = {"label": numbers % 3, "device": numbers % 2, "place": numbers // 6 % 2}
    waveforms = 0.1 * torch.randn(48, 8000) * (1 + batch["device"][:, None])
    batch["x"] = ca.PaSSTMel()(waveforms)
    model = ca.wrap_transformer(bare_passt(), ["device", "place"])
    ca.fit(model, [batch], epochs=4, seed=0, progress=False, forward=lambda model, batch: ca.embed(model, batch["x"]))
    torch.save(model.state_dict(), fixtures / "state.pt")


def record_eraser(fixtures):
    numbers = np.arange(60)
    labels = numbers % 3
    domains = {"device": numbers % 2, "place": numbers // 30}
    embeddings = np.random.default_rng(0).normal(size=(60, 6))
    embeddings[:, :3] += 3 * np.stack([labels, *domains.values()], axis=1)
    eraser = ca.DomainEraser(omega=0.8).fit(embeddings, labels, domain=domains)
    (fixtures / "eraser.pickle").write_bytes(pickle.dumps(eraser))


def record(fixtures):
    fixtures.mkdir()
    with tempfile.TemporaryDirectory() as corpus:
        record_runs(Path(corpus), fixtures)
    record_state_dict(fixtures)
    record_eraser(fixtures)
    lines = []
    for path in sorted(fixtures.iterdir()):
        rounded = json.loads(json.dumps(stored_outputs(path)), parse_float=lambda text: round(float(text), 5))
        lines.append(f"{json.dumps(path.name)}: {json.dumps(rounded)}")
    (fixtures / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(FIXTURES / sys.argv[1])
