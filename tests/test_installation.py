"""What works without the extras, and what --help loads."""

import subprocess
import sys

import congater_audio

EXTRAS = [
    "accelerate",
    "transformers",
    "soundfile",
    "soxr",
    "pandas",
    "sklearn",
    "scipy",
    "matplotlib",
    "typer",
    "onnx",
]
BASE_INSTALL = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))  # None makes an import fail as if the package were absent

import torch
from congater_audio import AudioClassifier, MissingExtraError, PaSSTMel, load_passt, wrap_transformer

model = wrap_transformer(load_passt(None, 2, size="mini"), ["device"])
AudioClassifier(PaSSTMel(), model, ["a", "b"]).save_pretrained(sys.argv[1])
print(list(AudioClassifier.from_pretrained(sys.argv[1])(torch.zeros(1, 8000)).shape))
try:
    from congater_audio import fit
except MissingExtraError as error:
    print(error)
"""


def test_the_base_install_wraps_and_stores_a_model_and_names_the_missing_extra(tmp_path):
    run = subprocess.run([sys.executable, "-c", BASE_INSTALL, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("[1, 2]")
    assert "congater-audio[train]" in run.stdout


def test_every_public_name_loads():
    assert all(getattr(congater_audio, name).__name__ == name for name in congater_audio.__all__)


def test_help_loads_no_torch():
    code = "import sys; sys.modules['torch'] = None; from congater_audio.__main__ import main; main()"
    run = subprocess.run([sys.executable, "-c", code, "train", "--help"], capture_output=True, text=True)
    assert run.returncode == 0 and "--backbone" in run.stdout, run.stderr
