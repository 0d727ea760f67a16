"""Progress on a terminal and in a log."""

import re
import sys

from congater_audio import progress


def work():
    with progress.working("Settings", 2, done=1) as settings:
        items = list(progress.counted("abc", "Clips", 3))
        progress.note("[red]A note")
        settings.advance()
    return items


def test_a_log_gets_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.showing(True):
        assert work() == ["a", "b", "c"]
    out, err = capsys.readouterr()
    assert re.search(r"Clips 3/3, [\d:]+ left\n", err) and "Settings 2/2" in err
    assert "[red]A note\n" in err and "\x1b" not in err and not out
    assert "\r" not in err and all(line == line.strip() for line in err.splitlines())


def test_quick_work_leaves_only_its_notes_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 3600)
    with progress.showing(True):
        work()
    assert capsys.readouterr().err == "[red]A note\n"


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.showing(True):
        work()
    assert re.search(r"Settings: +50%\|", capsys.readouterr().err)


def test_nothing_is_shown_unless_asked_for(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    assert work() == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")
