"""The tutorials' Python prints what they say, and their commands use flags that exist."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import typer

from congater_audio.cli.app import app
from tests.evaluation.toys import Toy, clips, loader

pytestmark = pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")
DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)


@pytest.fixture
def tutorial(site, run, monkeypatch, capsys, quick):
    """Runs a page's Python on toy clips whose device is plain to see, and gives its variables and what it printed."""

    def follow(page):
        monkeypatch.chdir(run.parent)
        shutil.copy(site.folder / "audio/0.wav", "clip.wav")
        torch.manual_seed(0)
        columns = clips(96, device=6)
        names = {"model": Toy().eval(), "loader": loader(columns), "X": columns["frames"].mean(1).numpy()}
        names |= {"labels": columns["label"].numpy(), "speakers": columns["device"].numpy()}
        exec(blocks(page, "python")[0], names)
        return names, capsys.readouterr().out

    return follow


def test_the_audit_prints_the_leakage_and_advises_gates(tutorial):
    names, printed = tutorial("audit")
    leakage = names["result"].table["leakage"].iloc[-1]
    assert leakage > 0.9 and f"{leakage:.6f}".rstrip("0") in printed and names["result"].advice[0][:20] in printed
    assert "device" in Path("audit.html").read_text("utf-8")


def test_the_embeddings_are_the_gated_ones(tutorial):
    names, _ = tutorial("results-out")
    names["classifier"].set_omega(device=0)
    assert not torch.allclose(names["embeddings"], names["classifier"].embed(["clip.wav"]), atol=1e-3)


def test_the_sweep_of_frames_prints_that_most_leakage_is_gone(tutorial):
    _, printed = tutorial("speech")
    assert float(re.search(r"removed ([\d.]+)", printed)[1]) > 50 and "in deviations" in printed


def test_the_comparison_prints_the_dial_beside_its_baselines(tutorial):
    names, printed = tutorial("compare")
    assert all(method in printed for method in names["result"].table["method"]) and "LEACE" in printed
    assert Path("comparison/compare.csv").is_file()


def test_every_flag_exists():
    commands = typer.main.get_command(app).commands
    shell = "".join(block for page in DOCS.glob("*.md") for block in blocks(page.stem, "sh"))
    for line in re.findall("^congater-audio .*", shell.replace("\\\n", ""), re.MULTILINE):
        _, name, *words = shlex.split(line, comments=True)
        known = {flag for option in commands[name].params for flag in (*option.opts, *option.secondary_opts)}
        assert {word for word in words if word.startswith("--")} <= known
