"""The short examples run, and show what they claim."""

import re
import runpy
from pathlib import Path

import pytest

from tests.haste import rough_reports

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("error:.*never trained")


@pytest.fixture
def output_of(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")

    def run(name):
        with rough_reports():
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def table_rows(shown):
    """The numbers of the sweep's rows for ω = 0 and ω = 1."""
    return [[float(cell) for cell in row.split()] for row in re.findall(r"^ *[01] [ \d.-]+$", shown, re.MULTILINE)]


def test_own_loop_draws_the_devices_together(output_of):
    pairs = re.findall(r"accuracy (\S+),.* (\S+)", output_of("own_loop.py"))
    (accuracy_before, gap_before), (accuracy_after, gap_after) = (map(float, pair) for pair in pairs)
    assert min(accuracy_before, accuracy_after) > 0.9 and gap_after < gap_before


def test_lightning_reloads_the_trained_gates(output_of):
    shown = output_of("lightning_gates.py")
    assert float(re.search(r"accuracy at omega 1: (\S+)", shown)[1]) > 0.9
    assert "reloaded logits are the same: True" in shown


def test_tagging_keeps_its_precision(output_of):
    shown = output_of("tagging.py")
    assert "mean average precision" in shown and "siren" in shown
    (_, before, leakage_before, *_), (_, after, leakage, *_) = table_rows(shown)
    assert min(before, after) > 90 and leakage < 65 < leakage_before


def test_speaker_free_embeddings_keep_the_words(output_of):
    (_, _, leakage_before, *_), (_, words, leakage, *_, fidelity) = table_rows(output_of("speaker_free_embeddings.py"))
    assert leakage < 45 < leakage_before and words > 90 and fidelity > 0.6
