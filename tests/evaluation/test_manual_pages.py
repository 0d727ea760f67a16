"""The code and the commands of the manual's pages on training, choosing ω and comparing."""

import re
import shlex
from pathlib import Path

import pytest
import typer
from torch import nn

from congater_audio import wrap_transformer
from congater_audio.cli.app import app
from congater_audio.evaluation.report import Report
from congater_audio.measures.probes import PROBES
from tests.evaluation.toys import WIDTH, OnlyFeatures, Toy, clips, loader

DOCS = Path(__file__).parents[2] / "docs"
TEXT = "".join((DOCS / name).read_text("utf-8") for name in ("training.md", "omega.md", "compare.md"))


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


@pytest.mark.filterwarnings("ignore::congater_audio.SweepWarning")
def test_the_python_runs_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(PROBES, "all", {"linear": PROBES["all"]["linear"]})
    monkeypatch.setattr(Report, "_images", lambda report, *_: {f"{stem}.png": b"" for stem in report.figures})
    names = {name: loader(clips(32)) for name in ("train_loader", "valid_loader", "new_device_loader")}
    names |= {"model": Toy(), "encoder": wrap_transformer(OnlyFeatures(), ["device"]), "head": nn.Linear(WIDTH, 3)}
    columns = clips(48)
    names |= {"X": columns["frames"].mean(1), "labels": columns["label"], "speakers": columns["device"]}
    for block in blocks("python"):
        exec(block, names)
    assert (tmp_path / "sweep-valid" / "sweep.csv").exists() and (tmp_path / "comparison" / "compare.csv").exists()
    assert names["model"].get_omega() == names["tuning"].omega


def test_every_flag_exists():
    commands = typer.main.get_command(app).commands
    flags = {
        name: {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        for name, command in commands.items()
    }
    for line in "".join(blocks("sh")).replace("\\\n", "").splitlines():
        _, name, *words = shlex.split(re.sub("torchrun .* -m ", "", line))
        assert {word for word in words if word.startswith("--")} <= flags[name]
    assert set(re.findall(r"`(--[a-z-]+)", TEXT)) <= set().union(*flags.values())
