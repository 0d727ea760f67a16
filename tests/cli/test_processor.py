"""`--processor`."""

import os
from unittest import mock

import pytest
import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState

from tests.cli.program import refusal, succeed


def test_a_processor_that_is_not_there_is_refused(site, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    commands = [[name, site.run, site.manifest] for name in ("sweep", "tune", "predict")]
    for command in (*commands, site.train(tmp_path), ["demo", "--out", tmp_path]):
        assert "no mps processor here. Give --processor cpu or xpu" in refusal(*command, "--processor", "mps")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def unusable_gpu(monkeypatch):
    monkeypatch.setattr(PartialState, "default_device", property(lambda _: torch.device("meta")))
    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_the_cpu_is_used_beside_a_gpu_when_asked(site, tmp_path, unusable_gpu):
    succeed(*site.train(tmp_path, "--processor", "cpu"))
    assert (tmp_path / "run.json").exists()
