"""The README's Python runs, and passes mypy, given the run and the clip that its commands speak of."""

import re
import subprocess
import sys
from pathlib import Path

import soundfile
import torch

from congater_audio import AudioClassifier

ROOT = Path(__file__).parents[1]
CODE = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL))


def test_the_code_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    classifier = AudioClassifier.from_pretrained(ROOT / "tests" / "fixtures" / "format-1" / "passt-run")
    classifier.save_pretrained("run")
    soundfile.write("clip.wav", torch.linspace(-1, 1, 8000).numpy(), 8000)
    names = {}
    exec(CODE, names)
    assert names["model"].get_omega() == {"device": 0.9}
    gaps = [names[name].view(-1, 4, 64).mean(0).std(0).mean() for name in ("cleaned", "X")]
    assert gaps[0] < 0.1 * gaps[1] and not torch.allclose(names["halfway"], names["cleaned"])
    printed = capsys.readouterr().out
    assert float(re.search(r"removed ([\d.]+)", printed)[1]) > 50 and printed.split()[-1] in classifier.labels


def test_the_code_passes_mypy():
    checked = subprocess.run([sys.executable, "-m", "mypy", "-c", CODE], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
