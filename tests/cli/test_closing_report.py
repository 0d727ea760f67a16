"""What a user sees when a command ends."""

import re
from types import SimpleNamespace

import pytest

from congater_audio import AudioClassifier
from congater_audio.cli import output
from tests.cli.program import succeed


@pytest.mark.parametrize(("system", "quoted"), [("linux", "'my run'"), ("win32", '"my run"')])
def test_a_suggested_command_has_the_quotes_of_its_shell(monkeypatch, capsys, system, quoted):
    monkeypatch.setattr(output, "sys", SimpleNamespace(platform=system))
    output.suggest("sweep", "my run")
    assert capsys.readouterr().out == f"Next: congater-audio sweep {quoted}\n"


def test_train_ends_with_a_table_that_the_run_keeps(site):
    classifier = AudioClassifier.from_pretrained(site.run)
    columns = classifier.metadata["measured_curve"]["columns"]
    assert columns["omega[device]"][:3] == [0, 0.5, 1] and "Measured on 12 clips" in site.shown
    assert re.search(rf"0.5 +{100 * columns['accuracy'][1]:.1f} +{100 * columns['leakage[device]'][1]:.1f}", site.shown)
    assert any("12 clips" in note for note in classifier.metadata["measured_curve"]["notes"])
    assert classifier.metadata["backbone"] == {"name": "model", "revision": None}


@pytest.mark.parametrize("devices", [[f"d{number}" for number in range(48)], None], ids=["one clip a value", "8 clips"])
def test_train_says_when_it_could_not_measure_removal(site, tmp_path, devices):
    table = site.table.assign(device=devices) if devices else site.table.iloc[[0, 1, 2, 3, 4, 5, 24, 25]]
    shown = succeed(*site.train(tmp_path / "run", "--objective", "linear", manifest=site.variant(table, tmp_path))).out
    assert re.search("(?i)removal.* (could not be|was not) measured", shown), shown
