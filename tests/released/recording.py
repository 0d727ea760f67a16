"""What a release computes and accepts, as JSON. The tests beside this file hold later code to it.

Run once at a release, with a new folder's name: python -m tests.released.recording format-1
"""

import inspect
import json
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers
import typer

import congater_audio as ca
from congater_audio.cli.app import app

FIXTURES = Path(__file__).parents[1] / "fixtures"
_TIME = torch.arange(8000.0)
WAVEFORMS = torch.stack([torch.sin(_TIME**2 / 9000) / 2, torch.sin(_TIME / 7) * torch.cos(_TIME / 300) / 3])


def outputs_along_the_dial(model, inputs):
    first, last = list(ca.get_omega(model))[0], list(ca.get_omega(model))[-1]  # noqa: RUF015
    settings = {
        "stored": {},
        "off": {first: 0, last: 0},
        "low": {last: 0, first: 0.3},
        "high": {first: 0.9, last: 0.55},
        "full": {first: 1, last: 1},
        "per sample": {last: 0, first: torch.tensor([0.2, 1.0])},
    }
    found = {}
    for name, omega in settings.items():
        with torch.no_grad(), ca.use_omega(model, omega):
            output, embedding = ca.embed(model, inputs)
        found[name] = {"output": getattr(output, "logits", output).tolist(), "embedding": embedding.tolist()}
    return found


def stored_outputs(folder):
    """Of a run, or of gates that were saved for the model that `_bare_model` gives."""
    if (folder / "run.json").exists():
        return outputs_along_the_dial(ca.AudioClassifier.from_pretrained(folder), WAVEFORMS)
    model, inputs = _bare_model(folder)
    return outputs_along_the_dial(ca.load_gates(model, folder), inputs)


def _bare_model(folder):
    if (folder / "config.json").exists():
        return transformers.AutoModelForAudioClassification.from_pretrained(folder), WAVEFORMS
    model = ca.PaSST(3, width=8, depth=2, heads=2).eval()
    model.load_state_dict(safetensors.torch.load_file(folder.parent / "passt-run" / "model.safetensors"))
    return model, ca.PaSSTMel()(WAVEFORMS)


def interface():
    """Each public callable's parameters, with the positional ones first and in order, and each command's flags."""
    callables = {name: getattr(ca, name) for name in ca.__all__ if not name.endswith(("Error", "Warning"))}
    for name, owner in list(callables.items()):
        members = vars(owner) if inspect.isclass(owner) else {}
        public = [member for member in members if member[0] != "_" and inspect.isroutine(getattr(owner, member))]
        callables |= {f"{name}.{member}": getattr(owner, member) for member in public}
    found = {}
    for name, function in callables.items():
        parameters = [p for p in inspect.signature(function).parameters.values() if p.name[0] != "_"]
        found[name] = {
            "positional": [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD],
            "keywords": [p.name for p in parameters if p.kind == p.KEYWORD_ONLY],
            "required": [p.name for p in parameters if p.default is p.empty and p.kind not in (2, 4)],
        }
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for option in command.params for flag in (*option.opts, *option.secondary_opts)]
        found[f"congater-audio {name}"] = {"keywords": [flag for flag in flags if flag.startswith("--")]}
    return found


def _write_folders(root):
    from tests.backbones.tiny_models import AST, save_classifier, tiny_classifier, with_random_gates

    runs = {"ast-run": (f"fine-tuned {AST}", {}), "embedding-run": ("hubert", {"labels": None})}
    runs["tags-run"] = ("wav2vec2", {"multi_label": True})
    for name, (kind, options) in runs.items():
        with tempfile.TemporaryDirectory() as scratch:
            classifier = tiny_classifier(Path(scratch), kind, **options)
        classifier.set_omega(device=0.75)
        classifier.save_pretrained(root / name)
    model = with_random_gates(save_classifier(root / "transformers-gates", "wav2vec2"), rank=4, reads="input")
    model.classifier.bias.data += 1
    model.set_omega(place=0.5)
    model.save_gates(root / "transformers-gates")


if __name__ == "__main__":
    root = FIXTURES / sys.argv[1]
    _write_folders(root)
    outputs = {folder.name: stored_outputs(folder) for folder in sorted(root.iterdir()) if folder.is_dir()}
    for name, content in {"outputs": outputs, "interface": interface()}.items():
        rounded = json.loads(json.dumps(content), parse_float=lambda text: round(float(text), 5))
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items())
        (root / f"{name}.json").write_text("{\n" + lines + "\n}\n")
