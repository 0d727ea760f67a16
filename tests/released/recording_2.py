"""What version 0.2.0 stored and computed. It was run once, with that version: python -m tests.released.recording_2"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import soundfile
import torch
import transformers

import congater_audio as ca
from tests.backbones.tiny_models import AST, save_classifier, tiny_config, tiny_extractor
from tests.cli.program import RATE, succeed, write_clips
from tests.released.recording import FIXTURES, WAVEFORMS, interface

VERSION_2 = FIXTURES / "format-2"
MEL = ca.PaSSTMel()(WAVEFORMS)


def dial_settings(model):
    domains = list(ca.get_omega(model))
    off = dict.fromkeys(domains, 0)
    alone = {f"{domain} alone": off | {domain: 0.45} for domain in domains}
    return {"stored": {}, "off": off, **alone, "full": dict.fromkeys(domains, 1)}


def run_outputs(folder):
    classifier, found = ca.AudioClassifier.from_pretrained(folder), {}
    clips = [WAVEFORMS[0, :2500], WAVEFORMS[1, :1900]]
    for name, omega in dial_settings(classifier).items():
        with torch.no_grad(), classifier.use_omega(omega):
            predictions = classifier.predict(clips, sample_rate=RATE)
            found[name] = {
                "output": classifier(WAVEFORMS[:, :2500]).tolist(),
                "scores": [list(one.scores.values()) for one in predictions],
                "letters": [list(map(ord, one.text or one.label)) for one in predictions],
                "embed": classifier.embed(clips, sample_rate=RATE).tolist(),
            }
            if classifier.on_frames:
                found[name]["frames"] = classifier.frames(clips[1], sample_rate=RATE)[0].tolist()
    return found


def model_outputs(model):
    found = {}
    for name, omega in dial_settings(model).items():
        with torch.no_grad(), ca.use_omega(model, omega):
            found[name] = [part.tolist() for part in ca.embed(model, MEL)]
    return found


def bare_passt():
    model = ca.PaSST(3, width=8, depth=2, heads=2).eval()
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "format-1" / "passt-run" / "model.safetensors"))
    return model


def stored_outputs(path):
    """Of a run, of gates for `bare_passt`, or of that model's state dict."""
    if path.suffix == ".pt":
        model = ca.wrap_transformer(bare_passt(), ["device", "place"], normalize=True)
        model.load_state_dict(torch.load(path, weights_only=True))
        return model_outputs(model)
    return run_outputs(path) if (path / "run.json").exists() else model_outputs(ca.load_gates(bare_passt(), path))


def write_corpus(folder):
    """Clips with transcripts, the same through a muffled recorder, a classifier and a speech recogniser."""
    table = write_clips(folder)
    table.assign(words=["ab a", "b", "a ba"] * 16).to_csv(folder / "manifest.csv", index=False)
    (folder / "phone").mkdir()
    for path in (folder / "audio").iterdir():
        soundfile.write(folder / "phone" / path.name, np.convolve(soundfile.read(path)[0], [0.3, 0.4, 0.3]), RATE)
    save_classifier(folder / "model", "wav2vec2", classifier_proj_size=16)
    symbols = ["<pad>", "|", "A", "B", "'"]
    (folder / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(symbols)}))
    recogniser = transformers.Wav2Vec2ForCTC(tiny_config("wav2vec2", vocab_size=len(symbols)))
    for part in (recogniser, transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json"), tiny_extractor("wav2vec2")):
        part.save_pretrained(folder / "recogniser")
    return folder


def _write_runs(corpus):
    save_classifier(corpus / "ast", AST)
    for name, backbone, options in [
        ("two-domains-run", "model", "--domain device --domain place"),
        ("blind-run", "ast", "--domain recorder --augment-domain recorder --one-recorder"),
        ("layer-run", "model", "--domain device --layer 1"),
        ("ctc-run", "recogniser", "--domain device --text words"),
    ]:
        run = corpus / name
        train = ["train", corpus / "manifest.csv", "--backbone", corpus / backbone, "--out", run, "--epochs", 2]
        succeed(*train, *options.split())
        if name in ("two-domains-run", "blind-run"):
            succeed("adapt", run, corpus / "phone", "--name", "phone")
        classifier = ca.AudioClassifier.from_pretrained(run)
        classifier.set_omega({next(iter(classifier.get_omega())): 0.75})
        classifier.save_pretrained(VERSION_2 / name)


def _write_gates():
    torch.manual_seed(0)
    numbers, waveforms = torch.arange(48), 0.1 * torch.randn(48, 8000)
    batch = {"label": numbers % 3, "device": numbers % 2, "place": numbers // 6 % 2}
    batch["x"] = ca.PaSSTMel()(waveforms * (1 + batch["device"][:, None]))
    model = ca.wrap_transformer(bare_passt(), ["device", "place"])
    ca.fit(model, [batch], epochs=4, seed=0, progress=False, forward=lambda model, batch: ca.embed(model, batch["x"]))
    torch.save(model.state_dict(), VERSION_2 / "state.pt")
    model.set_omega(place=0.5)
    model.save_gates(VERSION_2 / "gates")


if __name__ == "__main__":
    shutil.rmtree(VERSION_2, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        _write_runs(write_corpus(Path(scratch)))
    _write_gates()
    outputs = {path.name: stored_outputs(path) for path in sorted(VERSION_2.iterdir())}
    for name, content in {"outputs": outputs, "interface": interface()}.items():
        rounded = json.loads(json.dumps(content), parse_float=lambda text: round(float(text), 5))
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
        (VERSION_2 / f"{name}.json").write_text("{\n" + lines + "\n}\n")
