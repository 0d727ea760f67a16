"""The command line run in this process, and a small corpus and backbone for it."""

import io
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pandas as pd
import soundfile

from congater_audio.__main__ import main
from tests.backbones.tiny_models import LABELS

RATE = 16_000
DIALS_OFF = ("--omega", "device=0", "--omega", "place=0")


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def invoke(*words):
    """An error that would show a traceback passes through, and so fails the test."""
    out = io.StringIO()
    err = io.StringIO()
    status = 0
    with (
        mock.patch.object(sys, "argv", ["congater-audio", *map(str, words)]),
        mock.patch.dict("os.environ", COLUMNS="120"),
        mock.patch.object(warnings, "formatwarning", warnings.formatwarning),
        warnings.catch_warnings(),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        warnings.showwarning = lambda *warning: err.write(warnings.formatwarning(*warning[:4]))
        try:
            main()
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):  # as the interpreter ends on sys.exit(text)
        return Outcome(1, out.getvalue(), err.getvalue() + status + "\n")
    return Outcome(status, out.getvalue(), err.getvalue())


def succeed(*words):
    outcome = invoke(*words)
    assert outcome.status == 0, outcome.err
    return outcome


def refusal(*words):
    """The one message of a command that fails."""
    outcome = invoke(*words)
    assert outcome.status != 0
    assert outcome.err.count("Error: ") == 1 and "Traceback" not in outcome.err
    return outcome.err


def write_clips(folder, count=48, seed=0):
    """Tones of three lengths, whose pitch is the label and whose noise is the device. Returns their table."""
    rng = np.random.default_rng(seed)
    rows = []
    (folder / "audio").mkdir(parents=True)
    for number in range(count):
        time = np.arange((1600, 2000, 2400)[number // 6 % 3]) / RATE
        detuning = 0.3 * number + 20 * seed  # so that no clip is a copy of another
        sound = 0.4 * np.sin(2 * np.pi * (400 * 2 ** (number % 3) + detuning) * time)
        soundfile.write(folder / f"audio/{number}.wav", rng.normal(sound, (0.01, 0.1)[number % 2]), RATE)
        rows.append(
            {
                "path": f"audio/{number}.wav",
                "label": LABELS[number % 3],
                "device": ("phone", "tablet")[number % 2],
                "place": ("in", "out")[number // 6 % 2],
                "patient": f"p{number // 2}",
                "split": ("train", "train", "valid", "test")[number // 12],
            }
        )
    return pd.DataFrame(rows)


def saved(table, path):
    table.to_csv(path, index=False)
    return path
