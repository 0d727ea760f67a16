"""The README's Python runs, and passes mypy, given the model, loaders and files that it speaks of."""

import re
import subprocess
import sys
from pathlib import Path

import soundfile
import torch

from congater_audio import AudioClassifier

ROOT = Path(__file__).parents[1]
CODE = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL))
SETTING = """
import copy
from typing import Any

import torch

from congater_audio import PaSST

torch.manual_seed(0)
bare_model = PaSST(3, width=8, depth=2, heads=2).eval()
model: Any = copy.deepcopy(bare_model)
codes = torch.arange(12)
loader = test_loader = [
    {"input_values": torch.randn(12, 1, 128, 16), "label": codes % 3, "device": codes % 2, "location": codes // 6}
]
"""


def test_the_code_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    classifier = AudioClassifier.from_pretrained(ROOT / "tests" / "fixtures" / "format-1" / "passt-run")
    classifier.save_pretrained("run")
    soundfile.write("clip.wav", torch.linspace(-1, 1, 8000).numpy(), 8000)
    monkeypatch.setattr("congater_audio.evaluation.probes._SHORTEST_ROUND", 2)  # 48 probes of noise would take a while
    names = {}
    exec(SETTING + CODE, names)
    assert names["model"].get_omega() == {"device": 0.9, "location": 0.0}
    assert capsys.readouterr().out.split()[-1] in classifier.labels


def test_the_code_passes_mypy():
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "-c", SETTING + CODE], cwd=ROOT, capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
