"""The tutorials' Python runs, and their commands use flags that exist."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

from congater_audio.cli.app import app
from tests.evaluation.toys import Toy, clips, loader

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")
@pytest.mark.parametrize("page", ["audit", "results-out", "speech"])
def test_the_python_runs(site, run, monkeypatch, quick, page):
    monkeypatch.chdir(run.parent)
    shutil.copy(site.folder / "audio/0.wav", "clip.wav")
    (code,) = blocks(page, "python")
    exec(code, {"model": Toy().eval(), "loader": loader(clips(32))})


@pytest.mark.parametrize("page", ["audit", "results-out", "speech", "sharing", "getting-started"])
def test_every_flag_exists(page):
    commands = typer.main.get_command(app).commands
    for line in filter(str.strip, "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()):
        _, name, *words = shlex.split(line)
        known = {flag for option in commands[name].params for flag in option.opts}
        assert {word for word in words if word.startswith("--")} <= known
